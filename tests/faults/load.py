"""Requests to the pods that must stay, one client each, for as long as the soak lasts."""

import http.client
import threading
import time

from tests.faults.manifests import PORT, answers_rightly
from tests.support.node import request


def ask(pod, ip=None, port=PORT):
    """What is wrong with the pod's answer, or the empty string."""
    try:
        answer = request(ip or pod["status"]["podIP"], port, timeout=10)
    except (OSError, http.client.HTTPException) as error:
        return repr(error)
    right = answer.status == 200 and answers_rightly(pod, answer.text)
    return "" if right else f"{answer.status} {answer.text[:200]!r}"


class Load:
    def __init__(self, pods, passing):
        """`passing()` gives the pods that come and go. They get requests too, which may fail."""
        self._over = threading.Event()
        self.reset()
        self._threads = [threading.Thread(target=self._client, args=[pod], daemon=True) for pod in pods]
        self._threads.append(threading.Thread(target=self._visitor, args=[passing], daemon=True))
        for thread in self._threads:
            thread.start()

    def reset(self):
        self._since, self._outcomes = time.monotonic(), []

    def tally(self):
        """Since `reset`: the count of requests, the failures, and the longest that one pod gave no answer."""
        outcomes, last, silence = list(self._outcomes), {}, 0
        for name, at, problem in outcomes:
            if not problem:
                silence, last[name] = max(silence, at - last.get(name, self._since)), at
        return len(outcomes), [f"{name}: {problem}" for name, _, problem in outcomes if problem], silence

    def stop(self):
        self._over.set()
        for thread in self._threads:
            thread.join()

    def _client(self, pod):
        while not self._over.wait(0.03):
            outcomes = self._outcomes  # A request belongs to the time in which it began.
            problem = ask(pod)
            outcomes.append((pod["metadata"]["name"], time.monotonic(), problem))

    def _visitor(self, passing):
        while not self._over.wait(0.1):
            for pod in passing():
                ask(pod)
