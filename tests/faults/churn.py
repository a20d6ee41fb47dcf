"""The workload: three pods that stay, and a seeded stream of handlers and Jobs that come and go."""

import contextlib
import http.client
import itertools
import random
import threading
from collections import Counter

from tests.faults import jobs
from tests.faults.manifests import FEATURES, Manifests
from tests.support.node import is_ready
from tests.support.waiting import until

STEADY = {
    "files": ("configMap", "secret", "emptyDir", "memory"),
    "device": ("device", "csi", "secret"),
    "claim": ("claim", "pvc", "secret"),
}
HOST_PORT = 7000  # Of the first steady pod. Those of the stream count up from it.
MOST_HANDLERS, MOST_JOBS = 4, 3
PAUSE = 0.4
BATCH = "apis/batch/v1"


class Churn:
    def __init__(self, rig, seed):
        self.ledger = jobs.Ledger(rig.directory / "ledger")
        self.created = Counter()
        self.passing = []  # Handlers of the stream that were Ready at the last look.
        self.paused = threading.RLock()
        self._rig, self._random = rig, random.Random(seed)
        self._manifests = Manifests(rig, self.ledger.directory)
        self._images = [rig.push(f"passing-{number}") for number in range(3)]
        self._numbers = itertools.count(1)
        self._handlers, self._jobs = [], []
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self):
        rig = self._rig
        for name, features in STEADY.items():
            port = HOST_PORT if name == "files" else None
            rig.cluster.create(
                rig.path("pods"), self._manifests.handler(name, rig.push(name), features, port)
            )
        self.steady = [rig.node.wait(name, rig.namespace) for name in STEADY]
        self._thread.start()

    def stop(self):
        self._over.set()
        self._thread.join()

    def burst(self):
        """Replace all handlers of the stream at once, by ones that use everything."""
        for name in self._handlers:
            self.delete(name, force=self._random.random() < 0.5)
        self._handlers = [self.add_handler(self._random.choice(self._images), FEATURES) for _ in range(3)]

    def add_handler(self, image, features=FEATURES[:-1], *, host_port=False):
        number = next(self._numbers)
        name, port = f"handler-{number}", HOST_PORT + number if host_port else None
        self._rig.cluster.create(self._rig.path("pods"), self._manifests.handler(name, image, features, port))
        self.created["handlers"] += 1
        return name

    def ready_handler(self):
        """A serving pod outside the stream, for a fault to delete."""
        name = self.add_handler(self._images[0])
        self._rig.node.wait(name, self._rig.namespace)
        return name

    def delete(self, name, *, force=False):
        self._rig.cluster.delete(self._rig.path("pods", name), {"gracePeriodSeconds": 0} if force else None)

    def held_job(self):
        """A Job's pod that runs until `finish` is called.

        It has no Job object, since the Job controller can take a minute to get over an API outage.
        """
        name = f"job-{next(self._numbers)}"
        work = ["await", f"/ledger/{name}.go"]
        pod = self._manifests.job(name, self._images[0], ["emptyDir"], "OnFailure", work)["spec"]["template"]
        pod["metadata"] = {"name": name, "labels": {"job-name": name}}
        pod["spec"]["automountServiceAccountToken"] = False  # So that it could run with no API server.
        self._rig.cluster.create(self._rig.path("pods"), pod)
        self._started(name)
        until(lambda: self.ledger.runs(name), f"{name} to start")
        return name

    def finish(self, name):
        """Returns once the node has said that the Job's pod succeeded."""
        (self.ledger.directory / f"{name}.go").touch()
        until(lambda: name in self.look(), f"{name} to finish")
        self._jobs.append(name)

    def look(self):
        """Note which Jobs have finished, by the API server's word if it is there."""
        if self._rig.api_up:
            pods = self._rig.pods()
            self.passing = [
                pod for pod in pods if pod["metadata"]["name"] in self._handlers and is_ready(pod)
            ]
        else:
            pods = [pod for pod in self._rig.local_pods() if pod["status"]["phase"] == "Succeeded"]
        self.ledger.reported |= jobs.finished(pods)
        return self.ledger.reported

    def _started(self, name):
        self.ledger.started.append(name)
        self.created["jobs"] += 1

    def _run(self):
        while not self._over.wait(PAUSE):
            with self.paused, contextlib.suppress(OSError, http.client.HTTPException):
                if self._rig.api_up:
                    self._step()

    def _step(self):
        draw, done = self._random, self.look()
        features = [feature for feature in FEATURES if draw.random() < 0.4]
        image, coin, serves = draw.choice(self._images), draw.random() < 0.5, draw.random() < 0.6
        if serves and len(self._handlers) >= MOST_HANDLERS:
            self.delete(self._handlers.pop(draw.randrange(len(self._handlers))), force=coin)
        elif not serves and (old := next((name for name in self._jobs if name in done), None)):
            self._rig.cluster.delete(self._rig.path("jobs", old, BATCH), {"propagationPolicy": "Background"})
            self.delete(old)  # If it was a held one.
            self._jobs.remove(old)
        # While the node is away, deleted pods pile up, and their devices are not free yet.
        if len(self._rig.pods()) >= len(STEADY) + MOST_HANDLERS + MOST_JOBS + 2:
            return
        if serves:
            self._handlers.append(self.add_handler(image, features, host_port=coin))
        elif len(self._jobs) < MOST_JOBS:
            name, work = f"job-{next(self._numbers)}", ["sleep", str(draw.randrange(2))]
            job = self._manifests.job(name, image, features, "OnFailure" if coin else "Never", work)
            self._rig.cluster.create(self._rig.path("jobs", group=BATCH), job)
            self._started(name)
            self._jobs.append(name)
