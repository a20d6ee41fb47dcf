"""Looking at pods, and putting load on them."""

import contextlib
import http.client
import threading
import time
from collections import Counter

from tests.support.waiting import until


def in_phase(phase):
    return lambda pod: pod["status"]["phase"] == phase


def status_of(pod, name="main"):
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"]["containerStatuses"]
    return {status["name"]: status for status in statuses}[name]


def waiting_for(*reasons, name="main"):
    return lambda pod: status_of(pod, name)["state"]["waiting"]["reason"] in reasons


def events(cluster, namespace, name=None):
    """Reason and message of each Event, as many times as it happened."""
    found = cluster.get(f"/api/v1/namespaces/{namespace}/events")["items"]
    return [
        (event["reason"], event["message"])
        for event in found
        if event["involvedObject"]["kind"] == "Pod" and name in (None, event["involvedObject"]["name"])
        for _ in range(event.get("count") or 1)
    ]


def event(cluster, namespace, reason, name=None):
    """The message of the first Event with that reason, once there is one."""
    return until(lambda: [text for why, text in events(cluster, namespace, name) if why == reason], reason)[0]


def template(node, label, spec):
    return {"metadata": {"labels": {"app": label}}, "spec": node.place(spec)}


def controller(kind, name, node, spec, **fields):
    """A Deployment, StatefulSet, DaemonSet or Job whose pods go to the node."""
    selector = {} if kind == "Job" else {"selector": {"matchLabels": {"app": name}}}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {**selector, "template": template(node, name, spec), **fields},
    }


@contextlib.contextmanager
def load(ask, clients=2, seconds=120):
    """Call `ask` over and over during the block. Counts the bodies of 200s, and everything else."""
    outcomes, over, deadline = [], threading.Event(), time.monotonic() + seconds
    tally = Counter()

    def client():
        while not over.wait(0.002) and time.monotonic() < deadline:
            try:
                answer = ask()
                outcomes.append(answer.text if answer.status == 200 else answer.status)
            except (OSError, http.client.HTTPException) as error:
                outcomes.append(type(error))

    threads = [threading.Thread(target=client) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        until(lambda: outcomes, "the first request")
        yield tally
        before = len(outcomes)
        until(lambda: len(outcomes) > before + clients, "more requests")
    finally:
        over.set()
        for thread in threads:
            thread.join()
        tally.update(outcomes)
