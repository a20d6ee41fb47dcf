"""The kubelet's public sockets: all that these plugins know of it, be it wagid or a real one."""

import asyncio
import contextlib
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wagid.devices import names
from wagid.host import inotify
from wagid.plugins.layout import Layout
from wagid.plugins.waiting import Signal
from wagid.protos import transport

_PREFIX = "wagid-"


def identity(path: Path) -> tuple[int, int] | None:
    """Tells a socket from an earlier one at the same path."""
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK((status := path.stat()).st_mode):
            return status.st_ino, status.st_mtime_ns
    return None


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
    if task:
        task.cancel()
        await asyncio.wait([task])
