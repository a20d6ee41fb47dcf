"""Pods, and a handle on agent.py."""

import json
import subprocess
import sys
from pathlib import Path

AGENT = Path(__file__).with_name("agent.py")


def pod(name, *ports, status=None, **spec):
    """A Pod whose UID is its name. A port is a number or an entry of `ports`."""
    entries = [port if isinstance(port, dict) else {"containerPort": port} for port in ports]
    return {
        "metadata": {"name": name, "namespace": "default", "uid": name},
        "spec": {"containers": [{"name": "app", "ports": entries}], **spec},
        "status": status or {},
    }


class Failed(Exception):
    """A call raised WagidError or OSError in the agent."""


class Agent:
    """Call the agent's methods on this object."""

    def __init__(self, host, settings, prefix=()):
        self.host, self.settings, self.prefix = host, settings, prefix
        self.start()

    def start(self):
        command = [*self.host.prefix, *self.prefix, sys.executable, AGENT, json.dumps(self.settings)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._answer()

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def crash(self):
        """Start again with nothing but the data directory, as after a reboot."""
        self.kill()
        self.start()

    def restart(self, **changes):
        """Start again with every descriptor."""
        self.settings = {**self.settings, **changes}
        self.reexec(self.settings)

    def __getattr__(self, name):
        def call(*arguments):
            print(json.dumps([name, *arguments]), file=self.process.stdin, flush=True)
            return self._answer()

        return call

    def _answer(self):
        answer = json.loads(self.process.stdout.readline() or '{"error": "the agent died"}')
        if "error" in answer:
            raise Failed(answer["error"])
        return answer["value"]
