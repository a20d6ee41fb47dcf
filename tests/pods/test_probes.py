"""Probes and readiness on a real control plane."""

import pytest

from tests.support import workloads
from tests.support.node import container, is_ready, pod
from tests.support.waiting import until
from tests.support.workloads import status_of

QUICK = {"periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": 1}


def checking(kind, path, **more):
    actions = {
        "http": {"httpGet": {"port": "web", "path": f"/?cat&{path}"}},
        "exec": {"exec": {"command": ["cat", path]}},
    }
    return {**actions[kind], **QUICK, **more}


def probed(image, port, mounts, **probes):
    return container(image, ports=[{"name": "web", "containerPort": port}], volumeMounts=mounts, **probes)


@pytest.mark.parametrize(("kind", "port"), [("http", 8001), ("exec", 8002)])
def test_a_failing_readiness_probe_clears_ready(cluster, namespace, node, steps_image, shared, kind, port):
    directory, volumes, mounts = shared
    main = probed(steps_image, port, mounts, readinessProbe=checking(kind, "/shared/ready"))
    node.apply(pod("ready", main, volumes=volumes), namespace)
    assert workloads.event(cluster, namespace, "Unhealthy").startswith("Readiness probe failed: ")
    assert not is_ready(node.pod("ready", namespace))
    (directory / "ready").touch()
    node.wait("ready", namespace)
    (directory / "ready").unlink()
    found = node.wait("ready", namespace, lambda pod: not is_ready(pod))
    assert (status_of(found)["ready"], status_of(found)["restartCount"]) == (False, 0)
    cluster.delete(f"/api/v1/namespaces/{namespace}/pods/ready")


def test_liveness_waits_for_startup_and_then_restarts(cluster, namespace, node, steps_image, shared):
    directory, volumes, mounts = shared
    probes = {
        "startupProbe": checking("http", "/shared/started", failureThreshold=600),
        "livenessProbe": checking("http", "/shared/alive"),
        "readinessProbe": {"tcpSocket": {"port": 8003}, **QUICK},
    }
    node.apply(pod("live", probed(steps_image, 8003, mounts, **probes), volumes=volumes), namespace)
    assert workloads.event(cluster, namespace, "Unhealthy").startswith("Startup probe failed: ")
    found = node.wait("live", namespace, lambda pod: "running" in status_of(pod)["state"])
    assert (status_of(found)["started"], status_of(found)["restartCount"]) == (False, 0)
    (directory / "started").touch()
    assert "failed liveness probe" in workloads.event(cluster, namespace, "Killing")
    (directory / "alive").touch()
    node.wait("live", namespace, lambda pod: status_of(pod)["restartCount"] and is_ready(pod))
    until(lambda: node.request(8003).status == 200)  # A probe from before the touch may restart it again.
    cluster.delete(f"/api/v1/namespaces/{namespace}/pods/live")


def test_a_readiness_gate_and_a_status_that_someone_else_changed(cluster, namespace, node, steps_image):
    def set_condition(kind, value):
        body = {"status": {"conditions": [{"type": kind, "status": value}]}}
        cluster.patch(f"/api/v1/namespaces/{namespace}/pods/gated/status", body, kind="strategic")

    node.apply(
        pod("gated", container(steps_image, 8004), readinessGates=[{"conditionType": "a.b/c"}]), namespace
    )
    assert not is_ready(node.wait("gated", namespace, lambda pod: status_of(pod)["ready"]))
    set_condition("a.b/c", "True")
    node.wait("gated", namespace)
    set_condition("Ready", "False")  # As the node controller does when a node falls silent.
    node.wait("gated", namespace)
