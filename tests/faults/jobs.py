"""Counts the runs of Jobs, from what their guests write in a directory of the host."""

from collections import Counter


def finished(pods):
    """The Jobs whose container is shown as having ended well."""
    return {
        pod["metadata"]["labels"]["job-name"]
        for pod in pods
        for status in pod["status"].get("containerStatuses", [])
        if "job-name" in pod["metadata"]["labels"]
        and status["state"].get("terminated", {}).get("exitCode") == 0
    }


class Ledger:
    """A kill between a guest's last step and the report of its end costs one more run, as on any node."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        directory.chmod(0o777)
        self.started, self.reported = [], set()
        self._excused = Counter()

    def runs(self, name):
        path = self.directory / name
        return path.read_text() if path.exists() else ""

    def after_kill(self):
        for name in set(self.started) - self.reported:
            self._excused[name] = self.runs(name).count("f")

    def repeated(self):
        """The Jobs that started again after a finish that counts."""
        runs = {name: self.runs(name) for name in self.started}
        return {
            name: text for name, text in runs.items() if "".join(text.split("f")[1 + self._excused[name] :])
        }
