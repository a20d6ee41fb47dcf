"""A TCP relay in front of the registry, which can stall or break a download halfway."""

import contextlib
import socket
import threading

# More than any manifest, and less than the modules that are pulled through a fault.
CUT_AFTER = 100_000


class Relay:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.host = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.halfway = threading.Event()
        self._armed = self._down = False
        self._released = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self):
        """The next large answer stalls, and sets `halfway`."""
        self.halfway.clear()
        self._released.clear()
        self._armed = True

    def drop(self):
        """End the stalled answer, and each new connection."""
        self._down = True
        self._released.set()

    def restore(self):
        self._armed = self._down = False
        self._released.set()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._down:
                client.close()
            else:
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(("127.0.0.1", self._port)) as registry:
            asking = threading.Thread(target=self._copy, args=[client, registry], daemon=True)
            asking.start()
            self._copy(registry, client)
            asking.join()

    def _copy(self, source, target):
        sent = 0
        with contextlib.suppress(OSError):
            while data := source.recv(16384):
                if self._armed and sent > CUT_AFTER:
                    self.halfway.set()
                    self._released.wait()
                    break
                target.sendall(data)
                sent += len(data)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
