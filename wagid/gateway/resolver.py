"""Finds the addresses that a guest's outbound request may use."""

import asyncio
import contextlib
import encodings.idna  # noqa: F401  (Loaded on first use otherwise, when a worker no longer can.)
import errno
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from wagid.gateway import policy

# The addresses of a host name. Raises OSError.
Lookup = Callable[[str], Awaitable[list[str]]]


class Forbidden(Exception):
    """Every address of the host is closed to this guest."""


async def system_lookup(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def resolve(host: str, lookup: Lookup, node: policy.NodePolicy | None) -> list[str]:
    """The host's addresses that the policy, if any, allows. Raises Forbidden or OSError."""
    try:
        policy.address(host)
    except ValueError:
        addresses = await lookup(host)
    else:
        addresses = [host]
    if node is None:
        return addresses
    objections = {text: _objection(node, policy.address(text)) for text in addresses}
    if all(objections.values()):
        raise Forbidden(f"{addresses[0]} is {objections[addresses[0]]}; see the node's outboundNetworks")
    return [text for text in addresses if not objections[text]]


def _objection(node: policy.NodePolicy, target: policy.Address) -> str | None:
    if node.opens(target):
        return None
    return node.objection(target) or ("an address of this node" if is_local(target) else None)


def is_local(target: policy.Address) -> bool:
    """Whether any interface of this host has the address now. Asks the kernel; sends nothing."""
    family = socket.AF_INET if target.version == 4 else socket.AF_INET6
    binds_anything = False
    with contextlib.suppress(OSError):
        binds_anything = Path(f"/proc/sys/net/ipv{target.version}/ip_nonlocal_bind").read_bytes()[:1] == b"1"
    try:
        probe = socket.socket(family, socket.SOCK_DGRAM)
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT:
            return False
        raise
    with probe, contextlib.suppress(OSError):
        if binds_anything:  # The route to a local address starts from that address.
            probe.connect((str(target), 9))
            return policy.address(probe.getsockname()[0]) == target
        probe.bind((str(target), 0))
        return True
    return False
