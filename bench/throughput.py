"""A pod, the baseline and the no-guest ceiling, each on one core with wrk on another."""

import contextlib
import sys
from pathlib import Path

from bench import load
from tests.support.cluster import spawn
from tests.support.guests import EXAMPLES, c_guest, go_guest
from tests.support.node import request
from tests.support.ports import free_port, is_open
from tests.support.tools import ROOT
from tests.support.waiting import until

HELLO = EXAMPLES / "hello-c" / "hello.c"
# How to build the module, and the requests it gets. wagid reuses what it made of a connection's last header
# block, so in one case a value changes with each request, and in another the names change too.
CASES = {
    "c-hello": (lambda: c_guest(HELLO), "plain"),
    "c-hello-new-headers": (lambda: c_guest(HELLO), "varied"),
    "c-hello-other-headers": (lambda: c_guest(HELLO), "reshaped"),
    "c-hello-16mib-stack": (lambda: c_guest(HELLO, stack=16 << 20), "plain"),
    "go-hello": (lambda: go_guest(EXAMPLES / "hello-go"), "plain"),
    "echo-64kib": (lambda: c_guest(Path(__file__).with_name("echo.c")), "echo"),
}
TARGET = 8


@contextlib.contextmanager
def reference(scratch, *module):
    port, log = free_port(), scratch / "reference.log"
    process = spawn(
        [*load.ON_SERVER_CORE, sys.executable, "-m", "bench.reference", port, *module], log, cwd=ROOT
    )
    try:
        until(lambda: is_open(port), log.read_text, timeout=300)
        yield "127.0.0.1", port
    finally:
        process.kill()
        process.wait()


def run(options, scratch):
    if unknown := set(options.case or ()) - set(CASES):
        sys.exit(f"no such case: {', '.join(unknown)}; there are {', '.join(CASES)}")
    results = {}
    with load.pinned_node(scratch) as node, reference(scratch) as ceiling:
        for name in options.case or CASES:
            build, mode = CASES[name]
            module = build()
            pod = node.ip, load.start_pod(node, name, module)
            with reference(scratch, module) as baseline:
                servers = {"wagid": pod, "baseline": baseline, "ceiling": ceiling}
                body = b"x" * 65536 if mode == "echo" else None
                for server, address in servers.items():
                    if request(*address, body=body).body != (body or b"Hello, world!\n"):
                        raise RuntimeError(f"{server} gave a wrong answer in {name}")
                urls = {server: f"http://{host}:{port}/" for server, (host, port) in servers.items()}
                figures = load.alternate(urls, options, mode=mode)
            ratio = figures["wagid"]["rate"] / figures["baseline"]["rate"]
            print(f"{name}: {ratio:.1f} times the baseline")
            for server, its in figures.items():
                print(load.line(f"  {server}", its))
            results[name] = figures | {"ratio": ratio}
    if "c-hello" in results:
        results["checks"] = {f"C hello at {TARGET} times the baseline": results["c-hello"]["ratio"] >= TARGET}
    return results
