"""Telling the service manager how the daemon is. Without one, nothing here has any effect."""

import concurrent.futures
import functools
import logging
import os
import time
from collections.abc import Mapping

import sdnotify

log = logging.getLogger(__name__)

_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
# Longer than a daemon-reload on a slow board, during which systemd reads no messages.
SEND_TIMEOUT = 30


def watchdog_interval(environ: Mapping[str, str], pid: int) -> float | None:
    """Seconds between pings: a third of the time after which systemd would kill process `pid`."""
    limit = environ.get("WATCHDOG_USEC", "")
    if not limit.isdecimal() or not int(limit) or environ.get("WATCHDOG_PID", str(pid)) != str(pid):
        return None
    return int(limit) / 3e6


class Manager:
    """The service manager. Messages leave in order from a thread, so a busy systemd blocks no caller."""

    def __init__(self) -> None:
        self._notifier = None
        if address := os.environ.get("NOTIFY_SOCKET"):
            try:
                self._notifier = sdnotify.SystemdNotifier(debug=True)
                self._notifier.socket.settimeout(SEND_TIMEOUT)
            except OSError as error:
                log.warning("cannot reach the service manager at %s: %s", address, error)
        self.address = address if self._notifier else None
        # Taken out of the environment, so that no child can speak for the daemon.
        self.variables = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
        self.watchdog_interval = watchdog_interval(self.variables, os.getpid()) if self.address else None
        self._sender = concurrent.futures.ThreadPoolExecutor(1, "sd-notify")

    def ready(self, status: str | None = None) -> None:
        """Start-up, or a reload, is complete."""
        self._send("READY=1", status)

    def status(self, text: str) -> None:
        """Set the line that `systemctl status` shows."""
        self._send("", text)

    def reloading(self, status: str | None = None) -> None:
        """A reload has begun. `ready` must follow, even if the reload fails."""
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}", status)

    def stopping(self, status: str | None = None) -> None:
        self._send("STOPPING=1", status)

    def watchdog(self) -> None:
        """Say that the caller's event loop is alive. Call it every `watchdog_interval` seconds."""
        self._send("WATCHDOG=1")

    def extend_timeout(self, seconds: float) -> None:
        """Ask for this much more time to start or to stop."""
        self._send(f"EXTEND_TIMEOUT_USEC={int(seconds * 1e6)}")

    def flush(self) -> None:
        """Block until every message has been sent. An ordinary exit does this by itself."""
        self._sender.submit(lambda: None).result()

    def _send(self, state: str, status: str | None = None) -> None:
        if self._notifier is None:
            return
        if status is not None:
            # A line break would start another assignment, and systemd drops messages over 4 KiB.
            line = "".join(letter if letter.isprintable() else " " for letter in status[:500])
            state = f"{state}\nSTATUS={line}".lstrip("\n")
        self._sender.submit(_deliver, self._notifier, state)


def _deliver(notifier: sdnotify.SystemdNotifier, state: str) -> None:
    try:
        notifier.notify(state.encode().decode("latin-1"))  # sdnotify sends Latin-1; systemd reads UTF-8.
    except OSError as error:
        log.warning("cannot notify the service manager: %s", error)


@functools.cache
def manager() -> Manager:
    """This process's service manager. Call it before starting any child."""
    return Manager()
