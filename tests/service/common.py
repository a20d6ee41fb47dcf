"""Pods for the booted system, and clients of them."""

import contextlib
import http.client
import json
import threading

from tests.support.container import ADDRESS
from tests.support.node import Answer, container, pod, request
from tests.support.waiting import until

MODULE = "/srv/steps.wasm"
HELLO = 8080


def manifest(name, port, mount=None, **spec):
    """A handler that does what its query says. `mount` is a volume's source, seen at /data."""
    main = container(f"file:{MODULE}", port, volumeMounts=[{"name": "data", "mountPath": "/data"}])
    return pod(name, main, volumes=[{"name": "data", **(mount or {"emptyDir": {}})}], **spec)


def add_pod(box, name, port, mount=None, home="/etc/wagid"):
    box.write(f"{home}/manifests/{name}.json", manifest(name, port, mount))


def pods(box, flags=""):
    return {
        item["metadata"]["name"]: item for item in json.loads(box.run(f"wagid pods -o json {flags}"))["items"]
    }


def ask(port, steps="say&hello", host=ADDRESS):
    return request(host, port, f"/?{steps}")


def serves(port, host=ADDRESS):
    def answers():
        with contextlib.suppress(OSError):
            return ask(port, host=host).text == "hello\n"

    until(answers, f"an answer from {host}:{port}")


def keep_alive(port):
    """An `ask` that reuses each thread's connection for as long as the server allows, and never retries."""
    local = threading.local()

    def ask_again():
        if not hasattr(local, "connection"):
            local.connection = http.client.HTTPConnection(ADDRESS, port, timeout=60)
        try:
            local.connection.request("POST", "/?say&hello", b"body")
            response = local.connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        except (OSError, http.client.HTTPException):
            local.connection.close()
            raise

    return ask_again


@contextlib.contextmanager
def temporarily(box, name, content, then="true"):
    """A file's content for the length of the block. `then` runs after each change."""
    before = box.path(name).read_text() if box.path(name).exists() else None
    box.write(name, content)
    try:
        box.run(then)
        yield
    finally:
        box.path(name).unlink() if before is None else box.write(name, before)
        box.run(then)
