"""A real daemon, with the fake as AWS."""

import json

from tests.fargate.fake import Fake
from tests.fargate.support import FargateNode, app, environment
from tests.support.node import Node, is_ready, pod
from tests.support.ports import free_port
from tests.support.waiting import until
from tests.support.workloads import event, in_phase, status_of, waiting_for


def test_labels_are_harmless_and_deletion_waits_for_the_task(scratch, cluster, namespace, fake):
    path = f"/api/v1/namespaces/{namespace}/pods"

    def rounds():
        before = len(fake.requests("DescribeTasks"))
        until(lambda: len(fake.requests("DescribeTasks")) > before + 10, "polling")

    with FargateNode(scratch, fake.url, cluster) as node:
        fake.hold = {"PROVISIONING"}
        for name in ("now", "later", "forced"):
            node.apply(pod(name, app()), namespace)
        until(lambda: len(fake.tasks) == 3, node.log)
        assert node.wait("now", namespace, waiting_for("ContainerCreating"))["status"]["phase"] == "Pending"
        cluster.patch(
            f"{path}/now", {"metadata": {"labels": {"tier": "web"}, "annotations": {"note": "new"}}}
        )
        rounds()
        fake.hold = {"STOPPING"}
        pods = {name: node.wait(name, namespace) for name in ("now", "later", "forced")}
        assert (len(fake.tasks), status_of(pods["now"])["restartCount"]) == (3, 0)
        now, later, forced = (fake.tasks_of(each["metadata"]["uid"])[0] for each in pods.values())

        cluster.delete(f"{path}/now")
        until(lambda: now.status == "STOPPING", node.log)
        node.kill()
        cluster.delete(f"{path}/later")
        cluster.delete(f"{path}/forced", {"gracePeriodSeconds": 0})
        node.start()
        until(lambda: later.status == forced.status == "STOPPING", node.log)
        rounds()
        assert sorted(each["metadata"]["name"] for each in cluster.get(path)["items"]) == ["later", "now"]
        fake.hold = set()
        until(lambda: not cluster.get(path)["items"], node.log)
        assert (now.status, later.status, len(fake.tasks)) == ("STOPPED", "STOPPED", 3)

        node.apply(pod("unpulled", {"name": "main", "image": "missing:1"}, restartPolicy="Never"), namespace)
        failed = node.wait("unpulled", namespace, in_phase("Failed"))
        assert status_of(failed)["state"]["terminated"]["reason"] == "StartError"
        assert "CannotPullContainerError" in event(cluster, namespace, "TaskFailedToStart")
    assert "Traceback" not in node.log()


def test_unreachable_aws_at_start_is_a_node_condition(scratch, cluster):
    port = free_port()
    node = FargateNode(scratch, f"http://127.0.0.1:{port}", cluster, ["--heartbeat-interval", "300ms"])

    def conditions():
        found = cluster.get(f"/api/v1/nodes/{node.name}")
        return {each["type"]: each for each in found["status"]["conditions"]} if found else {}

    try:
        node.start(wait=False)
        ready = until(conditions, node.log)["Ready"]
        assert (ready["status"], ready["reason"]) == ("False", "AWSUnavailable")
        assert f"127.0.0.1:{port}" in ready["message"]
        node.apply(pod("early", app()))
        until(lambda: " is ready: " in node.log(), node.log)
        node.wait("early", condition=waiting_for("CreateContainerError"))
        with Fake(port) as fake:
            until(lambda: conditions()["Ready"]["status"] == "True", node.log)
            assert is_ready(node.wait("early"))
            assert len(fake.tasks) == 1
    finally:
        node.close()


def test_a_log_group_without_a_role_stops_the_start(scratch, fake):
    node = FargateNode(scratch, fake.url, ExecutionRoleArn=None).start(wait=False)
    try:
        assert node.process.wait(90) != 0
    finally:
        node.close()
    assert f"{node.settings}: ExecutionRoleArn is required when CloudWatchLogGroupName is set" in node.log()
    assert "Traceback" not in node.log()
    assert fake.calls == []


def test_a_node_of_another_runtime_refuses_the_handler(scratch, cluster, namespace, fake):
    handler = {"metadata": {"name": namespace}, "handler": "fargate"}
    cluster.create("/apis/node.k8s.io/v1/runtimeclasses", handler)
    with Node(scratch, cluster, env=environment(fake.url)) as node:
        node.apply(pod("stray", app(), runtimeClassName=namespace), namespace)
        status = node.wait("stray", namespace, in_phase("Failed"))["status"]
    assert status["reason"] == "RuntimeNotConfigured", json.dumps(status)
    assert "--runtime-config" in status["message"]
    assert fake.calls == []
