"""`make cluster`: a throwaway Kubernetes and registry on loopback, with wagid joined, until Ctrl-C."""

import contextlib
import json
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from tests.support.cluster import ControlPlane, spawn_in
from tests.support.node import WAGID, Node, container, pod
from tests.support.ports import free_port, is_open
from tests.support.tools import ROOT, tool
from tests.support.waiting import until

INSTRUCTIONS = """
The cluster is ready. In another terminal:

    export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH"
    wagid push --plain-http {module} {image}
    kubectl apply -f {manifest}
    kubectl wait --for=condition=Ready --timeout=2m pod/hello
    curl http://127.0.0.1:{port}/

The API server does not proxy to loopback addresses, so ask the node itself for its metrics:

    kubectl --server https://127.0.0.1:{node_port} get --raw /metrics

The node's log is {log}.
Ctrl-C removes everything.
"""


def start(stack):
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wagid-")))
    directory.chmod(0o755)  # Under root, the workers are another user.
    cluster = stack.enter_context(ControlPlane(directory / "cluster"))
    cluster.kubectl("apply", "-f", ROOT / "etc/runtimeclass.yaml")

    registry_port = free_port()
    host = f"127.0.0.1:{registry_port}"
    spawn_in(stack, [tool("crane"), "registry", "serve", "--address", host], directory / "registry.log")
    until(lambda: is_open(registry_port), "the registry")

    node = Node(directory, name="wagid", ip="127.0.0.1", flags=["--insecure-registries", host])
    joined = node.wagid("join", *cluster.join_arguments())
    assert joined.returncode == 0, joined.stderr
    node.cluster = cluster
    stack.callback(node.close)
    node.start()
    cluster.decide(*until(lambda: cluster.pending_requests(node.name), node.log))
    until(lambda: "the node API has a certificate" in node.log(), node.log)

    # Only these two go on the PATH: the test tools would hide the user's own Go, among others.
    programs = directory / "bin"
    programs.mkdir()
    (programs / "kubectl").symlink_to(tool("kubectl"))
    (programs / "wagid").write_text(f'#!/bin/sh\nexec {shlex.join(WAGID)} "$@"\n')
    (programs / "wagid").chmod(0o755)
    image, port, manifest = f"{host}/hello:v1", free_port(), directory / "hello.json"
    manifest.write_text(json.dumps(pod("hello", container(image, port), runtimeClassName="wagi"), indent=2))
    values = {
        "kubeconfig": cluster.kubeconfig,
        "programs": programs,
        "manifest": manifest,
        "log": node.log_file,
        "node_port": node.port,
    }
    values |= {"module": ROOT / "examples/hello-wat/hello.wat", "image": image, "port": port}
    print(
        INSTRUCTIONS.format_map({key: shlex.quote(str(value)) for key, value in values.items()}), flush=True
    )
    return node


def main():
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def end(*_):
        for number in endings:  # A second Ctrl-C must not interrupt the cleaning up.
            signal.signal(number, signal.SIG_IGN)
        sys.exit(0)

    for number in endings:
        signal.signal(number, end)
    print("Starting etcd, the Kubernetes control plane, a registry and wagid...", flush=True)
    with contextlib.ExitStack() as stack:
        node = start(stack)
        node.process.wait()
        sys.exit(f"wagid ended:\n{node.log()[-4000:]}")


if __name__ == "__main__":
    main()
