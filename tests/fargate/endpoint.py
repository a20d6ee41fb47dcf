"""An AWS endpoint on loopback that records calls, and lets a test step in before or after one."""

import contextlib
import http.client
import json
import re
import threading
from collections import defaultdict, deque
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
from botocore.validate import ParamValidator


class Fault(Exception):
    """An error reply."""

    def __init__(self, code, message="", status=400, **members):
        self.status, self.body = status, {"__type": code, "message": message, **members}


class Hangup(Exception):
    """No reply at all."""


@cache
def service_model(name):
    return botocore.session.get_session().get_service_model(name)


def violations(value, shape, path=""):
    """Where a request or reply departs from botocore's model of the service."""
    report = ParamValidator().validate(value, shape)
    return [report.generate_report()] if report.has_errors() else list(_unchecked(value, shape, path))


def _unchecked(value, shape, path):
    """botocore leaves enumerations, maximums and patterns to the server."""
    rules = shape.metadata
    size = value if shape.type_name in ("integer", "long") else None
    if shape.type_name in ("string", "list", "map"):
        size = len(value)
    if (
        value not in rules.get("enum", [value])
        or ("max" in rules and size > rules["max"])
        or ("pattern" in rules and r"\p" not in rules["pattern"] and not re.search(rules["pattern"], value))
    ):
        yield f"{path}: {value!r} breaks {rules}"
    if shape.type_name == "structure":
        for key, member in value.items():
            yield from _unchecked(member, shape.members[key], f"{path}.{key}")
    elif shape.type_name == "list":
        for member in value:
            yield from _unchecked(member, shape.member, path)


class Endpoint:
    """`before[operation]` and `after[operation]` are queues of exceptions to raise or functions to call,
    one for each request. `always[operation]` is raised until it is removed; "*" is every operation.
    """

    def __init__(self, port=0):
        self.calls, self.violations = [], []
        self.before, self.after, self.always = defaultdict(deque), defaultdict(deque), {}
        endpoint = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                with contextlib.suppress(Hangup, ConnectionError):
                    status, reply = endpoint._handle(self.headers, json.loads(body))
                    data = json.dumps(reply).encode()
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(data)))
                    self.end_headers()
                    self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        assert not self.violations, self.violations

    def requests(self, operation):
        return [request for name, request in list(self.calls) if name == operation]

    def answer(self, operation, request, headers):
        raise NotImplementedError

    def _handle(self, headers, request):
        prefix, _, operation = headers["X-Amz-Target"].partition(".")
        model = service_model("logs" if prefix.startswith("Logs") else "ecs").operation_model(operation)
        self.violations += violations(request, model.input_shape, operation)
        self.calls.append((operation, request))
        try:
            if fault := self.always.get(operation) or self.always.get("*"):
                raise fault
            reply = _step(self.before[operation])
            if reply is None:
                reply = self.answer(operation, request, headers)
            self.check_reply(reply, model.output_shape, operation)
            _step(self.after[operation])
        except Fault as fault:
            for shape in model.error_shapes:
                if shape.name == fault.body["__type"]:
                    # The protocol gives every error a type and a message, whatever its shape says.
                    members = {key: fault.body[key] for key in fault.body.keys() - {"__type", "message"}}
                    self.check_reply(members, shape, operation)
            return fault.status, fault.body
        return 200, reply

    def check_reply(self, reply, shape, operation):
        self.violations += violations(reply, shape, operation)


def _step(queue):
    try:
        step = queue.popleft()
    except IndexError:
        return None
    if isinstance(step, Exception):
        raise step
    return step()


class Relay(Endpoint):
    """Passes every call on to moto's server."""

    def __init__(self, port):
        super().__init__()
        self._port = port

    def answer(self, operation, request, headers):
        passed = {
            key: value for key, value in headers.items() if key.lower() not in ("content-length", "host")
        }
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        ) as connection:
            connection.request("POST", "/", json.dumps(request), passed)
            response = connection.getresponse()
            status, reply = response.status, json.loads(response.read() or "{}")
        if status != 200:
            raise Fault(reply["__type"], reply.get("message", ""), status)
        return reply

    def check_reply(self, reply, shape, operation):
        """moto's replies are not ours to judge."""
