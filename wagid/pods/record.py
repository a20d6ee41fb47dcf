"""What the node knows about a pod. This is what is checkpointed, and all that its status is made from."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from wagid import units
from wagid.model import Json, Pod

Kind = Literal["init", "sidecar", "app"]
WHOLE_POD = ""  # The key of a unit that holds all containers.
MAX_MESSAGE = 4096  # Characters. A status that is too big for the API server could never be written.


def kind_of(pod: Pod, spec: Json) -> Kind:
    if all(spec["name"] != init["name"] for init in pod.init_containers):
        return "app"
    return "sidecar" if spec.get("restartPolicy") == "Always" else "init"


def spec_of(pod: Pod, name: str) -> Json:
    return next(spec for spec in pod.all_containers if spec["name"] == name)


def terms(pod: Pod) -> tuple[object, ...]:
    """What a pod's owner can change after admission, and admission may care about."""
    return pod.labels, pod.annotations, pod.spec


@dataclass(slots=True)
class ContainerRecord:
    state: Json = field(default_factory=dict)  # A ContainerState; empty before anything has happened.
    last_state: Json = field(default_factory=dict)
    restart_count: int = 0
    container_id: str = ""
    started: bool = False
    ready: bool = False
    image: str = ""  # The reference that the last launch used; the spec may have moved on.
    image_id: str = ""
    digest: str = ""
    env: dict[str, str] | None = None  # As resolved for the last launch, without secrets.
    secret_env: list[str] = field(default_factory=list)

    @property
    def running(self) -> bool:
        return "running" in self.state

    @property
    def exit_code(self) -> int | None:
        code: int | None = self.state.get("terminated", {}).get("exitCode")
        return code

    @property
    def has_run(self) -> bool:
        return self.running or self.exit_code is not None or bool(self.last_state)

    def wait(self, reason: str, message: str = "") -> None:
        if self.exit_code is not None:
            self.last_state = self.state
        self.state = {"waiting": {"reason": reason, **_told(message)}}
        self.started = self.ready = False

    def run(self, at: float) -> None:
        if self.exit_code is not None:
            self.last_state = self.state
        self.state = {"running": {"startedAt": units.timestamp(at)}}

    def exit(self, code: int, reason: str, message: str, at: float) -> None:
        finished = units.timestamp(at)
        self.state = {
            "terminated": {
                "exitCode": code,
                "reason": reason or ("Error" if code else "Completed"),
                "startedAt": self.state.get("running", {}).get("startedAt", finished),
                "finishedAt": finished,
                **_told(message),
                **({"containerID": self.container_id} if self.container_id else {}),
            }
        }
        self.started = self.ready = False


@dataclass(slots=True)
class UnitRecord:
    attempt: int = -1  # Of the last launch.
    live: bool = False  # That launch is under way.
    done: bool = False  # It never runs again.
    again: bool = False  # That launch was stopped in order to run again, whatever its exit code.
    crashes: int = 0  # In a row.
    saved: Json = field(default_factory=dict)
    previous_saved: Json = field(default_factory=dict)


@dataclass(slots=True)
class PodRecord:
    pod: Pod
    start_time: float = field(default_factory=time.time)
    runtime: str = ""  # Set once the pod is admitted.
    admitted: Pod | None = None  # The last version that was let in. Containers start from this one.
    ips: list[str] = field(default_factory=list)
    set_up: bool = False
    reason: str = ""  # Why the pod is held, or why it failed.
    message: str = ""
    failed: bool = False  # It ends as Failed, whatever its containers do.
    phase: str = ""  # Succeeded or Failed, once it has stopped.
    released: bool = False
    gone: bool = False  # Its source no longer has it.
    containers: dict[str, ContainerRecord] = field(default_factory=dict)
    units: dict[str, UnitRecord] = field(default_factory=dict)
    # Each condition's status, and when that last changed.
    transitions: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def first_seen(cls, pod: Pod) -> "PodRecord":
        """A record for a pod without a checkpoint. If it has a past, the API server's status tells it."""
        status = pod.raw.get("status") or {}
        record = cls(pod, containers={spec["name"]: ContainerRecord() for spec in pod.all_containers})
        if status.get("startTime"):
            record.start_time = units.epoch(status["startTime"])
        if status.get("phase") in ("Succeeded", "Failed"):
            record.phase, record.reason = status["phase"], status.get("reason", "")
            record.message = status.get("message", "")
        for condition in status.get("conditions", []):
            if since := condition.get("lastTransitionTime"):
                record.transitions[condition["type"]] = [condition["status"], since]
        images = {spec["name"]: spec.get("image", "") for spec in pod.all_containers}
        for known in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
            record.containers[known["name"]] = ContainerRecord(
                state=known.get("state", {}),
                last_state=known.get("lastState", {}),
                restart_count=known.get("restartCount", 0),
                container_id=known.get("containerID", ""),
                image=images[known["name"]],
                image_id=known.get("imageID", ""),
            )
        return record

    def unit(self, key: str) -> UnitRecord:
        """The unit's record, worked out from its containers if there is none yet."""
        if key not in self.units:
            members = list(self.containers.values()) if key == WHOLE_POD else [self.containers[key]]
            launched = [member for member in members if member.container_id or member.has_run]
            self.units[key] = UnitRecord(
                attempt=max((member.restart_count for member in launched), default=-1),
                live=any(member.running for member in members),
            )
        return self.units[key]

    def move_to(self, ips: Sequence[str]) -> None:
        """Take these addresses. Nothing listens on new ones yet, and an environment may name the old."""
        if self.ips and self.ips != list(ips):
            for container in self.containers.values():
                container.env, container.ready = None, False
        self.ips = list(ips)

    def to_json(self) -> Json:
        admitted = self.admitted or self.pod
        return {
            **_shallow(self),
            "admitted": None if terms(admitted) == terms(self.pod) else admitted.raw,
            "pod": self.pod.raw,
            "static": self.pod.static,
            "containers": {name: _shallow(container) for name, container in self.containers.items()},
            "units": {key: _shallow(unit) for key, unit in self.units.items()},
        }

    @classmethod
    def from_json(cls, data: Json) -> "PodRecord":
        values = dict(data)
        static = values.pop("static")
        values["pod"] = Pod(data["pod"], static)
        values["admitted"] = Pod(data["admitted"] or data["pod"], static)
        values["containers"] = {name: ContainerRecord(**item) for name, item in data["containers"].items()}
        values["units"] = {key: UnitRecord(**item) for key, item in data["units"].items()}
        return cls(**values)


def _told(message: str) -> Json:
    return {"message": message[:MAX_MESSAGE]} if message else {}


def _shallow(record: Any) -> Json:
    return {item.name: getattr(record, item.name) for item in fields(record)}
