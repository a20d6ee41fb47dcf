"""The kubelet's public sockets: all that these plugins know of it, be it wagid or a real one."""

import asyncio
import contextlib
import socket
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wagid.devices import names
from wagid.errors import WagidError
from wagid.host import inotify
from wagid.plugins.layout import Layout
from wagid.plugins.waiting import Signal
from wagid.protos import transport

_PREFIX = "wagid-"
_CANCEL_SECONDS = 3


def identity(path: Path) -> tuple[int, int] | None:
    """Tells a socket from an earlier one at the same path."""
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK((status := path.stat()).st_mode):
            return status.st_ino, status.st_mtime_ns
    return None


def refuse_if_served(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) == 0:
            raise WagidError(f"another agent listens on {path}")


@dataclass
class Kubelet:
    layout: Layout
    sockets_changed: Signal = field(default_factory=Signal)

    def plugin_socket(self, name: str) -> Path:
        """Always the same for one resource, so that it cannot have two."""
        path = self.layout.device_plugins / f"{_PREFIX}{name}.sock"
        fits = len(bytes(path)) <= transport.MAX_PATH_BYTES
        return path if fits else path.with_name(f"{_PREFIX}{names.digest(name)}.sock")

    def sweep(self) -> None:
        """Remove the sockets that a killed daemon left."""
        for path in self.layout.device_plugins.glob(f"{_PREFIX}*.sock"):
            with contextlib.suppress(OSError):
                path.unlink()

    async def watch(self, on_restart: Callable[[], object]) -> None:
        known = identity(self.layout.device_socket)
        async for _ in inotify.changes(self.layout.device_plugins):
            if known != (known := identity(self.layout.device_socket)):
                on_restart()
            self.sockets_changed.fire()


async def cancel(task: asyncio.Task[None] | None) -> None:
    """Again if need be: on Python 3.11, `asyncio.wait_for` can swallow a cancellation."""
    while task and task.cancel():
        await asyncio.wait([task], timeout=_CANCEL_SECONDS)
