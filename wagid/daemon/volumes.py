"""Wires up pod volumes."""

from collections.abc import Callable, Mapping

from wagid.daemon.cluster import Cluster
from wagid.daemon.context import Context
from wagid.model import Events
from wagid.volumes.csi import CsiVolumes
from wagid.volumes.manager import Volumes


async def start(
    context: Context,
    cluster: Cluster | None,
    events: Events,
    csi: CsiVolumes | None,
    allocatable: Callable[[], Mapping[str, str]],
) -> Volumes:
    api, objects = (cluster.api, cluster.objects) if cluster else (None, None)
    volumes = Volumes(context.config, api, objects, events, csi, allocatable)
    context.stack.push_async_callback(volumes.close)
    context.keep_running("volume checks", volumes.run)
    return volumes
