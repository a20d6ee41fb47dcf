"""The node's side of the runtime contract, for tests that need no daemon."""

import asyncio
import json
import uuid

from tests.support import node
from wagid.hookspecs import Container, Launch, Pod, Stop


def make_pod(*containers, static=False, **spec):
    raw = node.pod("app", *containers, **spec)
    raw["metadata"].update(namespace="default", uid=str(uuid.uuid4()))
    return Pod(raw, static)


def resolved(pod, **fields):
    def kind(spec):
        return "app" if spec in pod.containers else "sidecar" if spec.get("restartPolicy") else "init"

    return [
        Container(
            **{"command": tuple(spec.get("command", ())), "args": tuple(spec.get("args", ())), **fields},
            name=spec["name"],
            kind=kind(spec),
            spec=spec,
        )
        for spec in pod.all_containers
    ]


class Recorder(Launch):
    """`history[name]` lists a container's reports, such as ("running", ready) or ("exited", code, reason)."""

    def __init__(self, pod, attempt=0, *, resumed=False, saved=None, **fields):
        self.pod, self.attempt, self.resumed, self.saved = pod, attempt, resumed, saved or {}
        self.id, self.containers = f"{pod.uid}-p-{attempt}", resolved(pod, **fields)
        self.history = {container.name: [] for container in self.containers}
        self.events, self.ips, self.stop = [], [], asyncio.Event()
        self.disk_full = False

    def last(self, name="main"):
        return self.history[name][-1] if self.history[name] else None

    def warnings(self):
        return [(reason, message) for reason, message, warning in self.events if warning]

    def waiting(self, container, reason, message=""):
        self.history[container].append(("waiting", reason, message))

    def running(self, container, *, ready=True, at=None):
        self.history[container].append(("running", ready))

    def exited(self, container, code, reason="", message="", *, at=None):
        self.history[container].append(("exited", code, reason))

    def set_ips(self, ips):
        self.ips = list(ips)

    def event(self, reason, message, *, warning=False):
        self.events.append((reason, message, warning))

    def log(self, container, data, stream="stdout"):
        raise AssertionError("a task's output goes to CloudWatch")

    async def save(self, data):
        self.saved = json.loads(json.dumps(data))
        if self.disk_full:
            raise OSError("No space left on device")

    async def listen(self, port, host=None):
        raise AssertionError("a task has its own address")

    async def stop_requested(self):
        await self.stop.wait()
        return Stop(30)
