"""A node's volumes on their own, and guests that run on them."""

import uuid
from pathlib import Path

from tests.support.guests import c_guest, go_guest
from wagid.config import Config
from wagid.model import Pod
from wagid.volumes.manager import Volumes

SOURCES = Path(__file__).parents[1] / "volumes"


def files_guest():
    return c_guest(SOURCES / "files.c")


def go_files_guest():
    return go_guest(SOURCES / "files-go")


def manifest(volumes, mounts, name="pod", **container):
    """`volumes` by name; each mount is `(name, path)` or `(name, path, more fields)`."""
    mounts = [{"name": each[0], "mountPath": each[1], **dict(*each[2:])} for each in mounts]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "containers": [{"name": "app", "image": "none", "volumeMounts": mounts, **container}],
            "volumes": [{"name": name, **volume} for name, volume in volumes.items()],
        },
    }


def static_pod(volumes, mounts, labels=None, **container):
    raw = manifest(volumes, mounts, **container)
    raw["metadata"] |= {"namespace": "default", "uid": str(uuid.uuid4()), "labels": labels or {}}
    return Pod(raw, static=True)


def label_files(*paths):
    """A downwardAPI volume whose files hold the labels that are named like them."""
    items = [
        {"path": path, "fieldRef": {"fieldPath": f"metadata.labels['{path.rpartition('/')[2]}']"}}
        for path in paths
    ]
    return {"downwardAPI": {"items": items}}


class Told(list):
    """Collects Events."""

    def warning(self, pod, reason, message, container=None):
        self.append(f"{reason}: {message}")

    normal = warning


class Bench:
    def __init__(self, directory):
        self.config = Config(data_dir=directory / "data")
        self.events = Told()
        self.volumes = None
        self.evicted = []

    async def start(self, api=None, objects=None, csi=None):
        """Start, or start again as a new process would."""
        if self.volumes:
            await self.volumes.close()
        self.volumes = Volumes(self.config, api, objects, self.events, csi, lambda: {"cpu": "2"})
        self.volumes.on_exceeded = lambda *eviction: self.evicted.append(eviction)
        self.disk = self.config.data_dir / "disk-volumes"
        self.memory = (self.config.run_dir / "memory-volumes").resolve()

    async def mounts(self, pod, env=None, **options):
        await self.volumes.set_up(pod)
        return await self.volumes.mounts(pod, pod.containers[0], env or {}, **options)
