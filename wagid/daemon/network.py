"""Wires pod networking."""

from typing import TYPE_CHECKING

from wagid.config import Config
from wagid.daemon.context import Context
from wagid.host import fdstore
from wagid.network import manager
from wagid.network.ports import Policy

if TYPE_CHECKING:
    from wagid.daemon.cluster import Cluster


async def start(context: Context, cluster: "Cluster | None") -> manager.Network:
    config, store = context.config, fdstore.store()
    manager.forget_if_changed(store, " ".join((config.network, *context.node_ips)))
    network = manager.Network(context.node_ips, store, _policy(config))
    context.on_reload.append(lambda new: setattr(network, "policy", _policy(new)))
    return network


def _policy(config: Config) -> Policy:
    return Policy({config.port}, config.allow_low_ports)
