"""The signals that systemd sends only once, at moments when they are easy to lose."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import guests
from tests.support.node import Node, container, pod
from tests.support.ports import free_port
from tests.support.waiting import until


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_daemon_that_is_about_to_replace_itself_ends_when_told_to(scratch, number):
    kubeconfig, port = scratch / "kubeconfig", free_port()
    shared = scratch / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    mount = {"name": "data", "mountPath": "/data"}
    main = container(guests.c_guest(guests.GUESTS / "steps.c"), port, volumeMounts=[mount])
    cluster = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": f"https://127.0.0.1:{free_port()}"}}],
        "users": [{"name": "a", "user": {"token": "a"}}],
    }
    with Node(scratch, flags=["--kubeconfig", kubeconfig]) as node, ThreadPoolExecutor() as pool:
        node.apply(pod("slow", main, volumes=[{"name": "data", "hostPath": {"path": str(shared)}}]))
        node.wait("slow")
        slow = pool.submit(node.request, port, "/?write&/data/begun&x&await&/data/go&say&done")
        until((shared / "begun").exists)
        kubeconfig.write_text(json.dumps(cluster))
        until(lambda: "restarting as a node" in node.log(), node.log)
        node.process.send_signal(number)  # The request holds the old daemon back.
        (shared / "go").touch()
        assert slow.result().text == "done\n"
        until(lambda: node.process.poll() is not None or node.log().count(" is ready: ") > 1)
        assert node.process.poll() == 0
