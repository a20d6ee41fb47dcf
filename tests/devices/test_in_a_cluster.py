"""Configurations in the real control plane, served by a node that has only the rights in etc/."""

import base64

import pytest

from tests.devices.support import LISTED, DeviceNode, configuration, create, grant, instances, put, user
from tests.support import workloads
from tests.support.node import container, is_ready, pod
from tests.support.waiting import until
from wagid.devices import names

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
FOREVER = ("sleep", "1000000")


def holders(cluster, home, name):
    return [by for spec in instances(cluster, home, name).values() for by in spec["deviceUsage"].values()]


def test_debug_echo_from_configuration_to_pod_and_back(akri, home, node, probe):
    details = {"descriptions": ["foo0", "foo1"]}
    create(akri, home, configuration("echo", details=details, capacity=5, brokerProperties={"RATE": "9"}))
    hashes = {text: names.device_hash(text, node.name, False) for text in details["descriptions"]}
    first = f"echo-{hashes['foo0']}"
    until(lambda: (node.allocatable("echo"), node.allocatable(first)) == (2, 5), node.log)
    assert instances(akri, home, "echo")[first] == {
        "configurationName": "echo",
        "cdiName": f"akri.sh/echo={hashes['foo0']}",
        "capacity": 5,
        "shared": False,
        "nodes": [node.name],
        "deviceUsage": {},
        "brokerProperties": {"RATE": "9", "DEBUG_ECHO_DESCRIPTION": "foo0"},
    }
    assert len(node.sockets("echo")) == 3

    both = node.run(user("both", probe, "echo", "env", count=2), home).splitlines()
    assert {"RATE=9", *(f"DEBUG_ECHO_DESCRIPTION_{hashes[text].upper()}={text}" for text in hashes)} <= set(
        both
    )
    assert "DEBUG_ECHO_DESCRIPTION=foo0" in node.run(user("one", probe, first, "env"), home).splitlines()
    until(lambda: not holders(akri, home, "echo"), "the slots to be freed")

    akri.delete(f"{names.collection(home, 'configurations')}/echo")
    until(lambda: not (node.sockets("echo") or instances(akri, home, "echo") or node.allocatable("echo")))


def test_a_udev_rule_gives_a_pod_a_real_device(akri, home, node, probe):
    create(akri, home, configuration("zero", "udev", {"udevRules": ['SUBSYSTEM=="mem", KERNEL=="zero"']}))
    output = node.run(user("reader", probe, "zero", "open", "/dev/zero", "r", "read", "4", "env"), home)
    assert output.startswith("open: 0\nread: 4\n\0\0\0\0")
    assert "UDEV_DEVPATH=/devices/virtual/mem/zero\n" in output


def test_replacing_a_pod_on_a_device_with_one_slot_fails_none(akri, home, node, probe):
    create(akri, home, configuration("single"))
    spec = user("", probe, "single", *FOREVER, restartPolicy="Always")["spec"]
    path, pods = f"/apis/apps/v1/namespaces/{home}/deployments", f"/api/v1/namespaces/{home}/pods"
    akri.create(path, workloads.controller("Deployment", "single", node, spec, strategy={"type": "Recreate"}))
    for round in map(str, range(11)):
        akri.patch(f"{path}/single", {"spec": {"template": {"metadata": {"labels": {"round": round}}}}})
        until(lambda: any(map(is_ready, akri.get(pods, labelSelector=f"round={round}")["items"])))  # noqa: B023
    assert akri.get(pods, fieldSelector="status.phase=Failed", labelSelector="round=10")["items"] == []
    assert "UnexpectedAdmissionError" not in dict(workloads.events(akri, home))
    akri.delete(f"{path}/single")


def test_claims_outlive_a_restart_only_with_their_pods(akri, home, node, probe):
    for name in ("ended", "alive"):
        create(akri, home, configuration(name))
        node.apply(user(name, probe, name, *FOREVER, restartPolicy="Always"), home)
        node.wait(name, home)
    (before,) = holders(akri, home, "alive")
    node.kill()
    akri.delete(f"/api/v1/namespaces/{home}/pods/ended", {"gracePeriodSeconds": 0})
    node.start()
    # By its own resource, which stays unhealthy for as long as the pool holds the slot.
    (instance,) = instances(akri, home, "ended")
    assert node.run(user("next", probe, instance, "echo", "mine"), home) == "mine\n"
    assert holders(akri, home, "alive") == [before]
    assert len(node.sockets("alive")) == 2


def test_an_init_container_keeps_its_slot(akri, home, node, probe):
    for name in ("early", "clock"):
        create(akri, home, configuration(name))
    slow = user("early", probe, "early", *FOREVER)
    slow["spec"] |= {
        "initContainers": slow["spec"]["containers"],
        "containers": [container(probe, name="app")],
    }
    node.apply(slow, home)
    until(lambda: holders(akri, home, "early"))
    for name in ("tick", "tock"):  # Each is claimed later, and is freed.
        node.run(user(name, probe, "clock", "sleep", "1100"), home)
        until(lambda: not holders(akri, home, "clock"))
    assert holders(akri, home, "early")
    akri.delete(f"/api/v1/namespaces/{home}/pods/early")
    until(lambda: not holders(akri, home, "early"))


def test_a_claim_with_a_selector_is_scheduled_prepared_and_seen(akri, home, node, probe):
    put(node.hooks / "listed.py", LISTED)
    listing = put(node.directory / "things.json", {"a": {"BAUD": 9600}, "b": {"BAUD": 115200, "FAST": True}})
    create(akri, home, configuration("things", "listed", listing, dra=True))

    def published():
        found = akri.get(SLICES, fieldSelector=f"spec.nodeName={node.name}")["items"]
        return {each["attributes"]["id"]["string"] for item in found for each in item["spec"]["devices"]}

    until(lambda: published() == {"a", "b"}, node.log)
    assert node.sockets("things") == []
    mine = 'device.attributes["devices.wagid"].BAUD > 9600 && device.attributes["devices.wagid"].id == "b"'
    request = {"deviceClassName": "devices.wagid", "selectors": [{"cel": {"expression": mine}}]}
    opaque = {"driver": "devices.wagid", "parameters": {"env": {"PARITY": "even"}}}
    devices = {"requests": [{"name": "port", "exactly": request}], "config": [{"opaque": opaque}]}
    claim = {"metadata": {"name": "fast"}, "spec": {"devices": devices}}
    uid = akri.create(f"/apis/resource.k8s.io/v1/namespaces/{home}/resourceclaims", claim)["metadata"]["uid"]
    steps = ["env", "open", "/dev/thing", "r", "read", "1", *FOREVER]
    main = container(probe, command=["probe", *steps], resources={"claims": [{"name": "port"}]})
    claims = [{"name": "port", "resourceClaimName": "fast"}]
    node.apply(pod("claimant", main, resourceClaims=claims, terminationGracePeriodSeconds=0), home)
    node.wait("claimant", home)
    until(lambda: "read: 1" in node.output("claimant", namespace=home))
    assert {"BAUD=115200", "FAST=true", "PARITY=even"} <= set(node.output("claimant", namespace=home).split())
    assert [path.name for path in node.cdi_dir.iterdir()] == [f"devices.wagid-claim-{uid}.json"]
    assert holders(akri, home, "things") == [node.name]
    assert node.wagid("devices").stdout.count(f"{node.name}/things/things-") == 2
    assert 'api="dra/v1",method="NodePrepareResources",result="ok"} 1.0' in node.local("/metrics")

    akri.delete(f"/api/v1/namespaces/{home}/pods/claimant")
    until(lambda: not list(node.cdi_dir.iterdir()) and not holders(akri, home, "things"))
    put(listing, {"b": {}})
    until(lambda: published() == {"b"})
    akri.delete(f"{SLICES}?fieldSelector=spec.nodeName={node.name}")  # As a kubelet does when it starts.
    until(lambda: published() == {"b"})
    akri.delete(f"{names.collection(home, 'configurations')}/things")
    until(lambda: not published() and not instances(akri, home, "things"))


def test_an_edit_takes_effect_and_a_bad_one_does_not(akri, home, node):
    path = f"{names.collection(home, 'configurations')}/edited"
    create(akri, home, configuration("edited"))
    (old,) = until(lambda: instances(akri, home, "edited"))
    akri.patch(path, configuration("edited", details={"descriptions": ["new"]}, capacity=3))
    new = f"edited-{names.device_hash('new', node.name, False)}"
    until(lambda: (node.allocatable(old), node.allocatable(new)) == (0, 3))
    until(lambda: list(instances(akri, home, "edited")) == [new] and not node.sockets(old))
    akri.patch(path, {"spec": {"capacity": 0}})
    assert "last good version" in node.problem("edited: spec.capacity")
    assert node.allocatable(new) == 3


def test_a_broker_is_reported_in_an_event(akri, home, node):
    create(akri, home, configuration("brokered", brokerSpec={"brokerPodSpec": {"containers": []}}))
    assert "needs Akri's controller" in node.problem("brokered: brokerSpec")
    path = f"/api/v1/namespaces/{home}/events"
    (event,) = until(lambda: akri.get(path, fieldSelector="involvedObject.name=brokered")["items"])
    assert "brokerSpec" in event["message"]
    until(lambda: node.allocatable("brokered") == 1)


def test_discovery_properties_come_only_from_listed_namespaces(akri, home, node):
    secret = {"metadata": {"name": "login"}, "data": {"word": base64.b64encode(b"sesame").decode()}}
    akri.create(f"/api/v1/namespaces/{home}/secrets", secret)
    texts = {"metadata": {"name": "login"}, "data": {"text": "é"}, "binaryData": {"bytes": "/w=="}}
    akri.create(f"/api/v1/namespaces/{home}/configmaps", texts)
    akri.kubectl("-n", home, "create", "role", "login", "--verb=get", "--resource=secrets,configmaps")
    akri.kubectl("-n", home, "create", "rolebinding", "login", "--role=login", "--group=system:nodes")
    backend = LISTED.replace('"listed"', '"login"').replace(
        "json.loads(pathlib.Path(query.details).read_text())", "{str(sorted(query.properties.items())): {}}"
    )
    put(node.hooks / "login.py", backend)
    for name, namespace in (("near", home), ("far", "kube-system")):
        document, reference = configuration(name, "login"), {"name": "login", "namespace": namespace}
        document["spec"]["discoveryHandler"]["discoveryProperties"] = [
            {"name": "A", "value": "plain"},
            {"name": "B", "valueFrom": {"secretKeyRef": {**reference, "key": "word"}}},
            {"name": "C", "valueFrom": {"secretKeyRef": {**reference, "key": "none", "optional": True}}},
            {"name": "D", "valueFrom": {"configMapKeyRef": {**reference, "key": "text"}}},
            {"name": "E", "valueFrom": {"configMapKeyRef": {**reference, "key": "bytes"}}},
        ]
        create(akri, home, document)
    values = [("A", b"plain"), ("B", b"sesame"), ("D", "é".encode()), ("E", b"\xff")]
    expected = names.device_hash(str(values), node.name, False)
    assert list(until(lambda: instances(akri, home, "near"), node.log)) == [f"near-{expected}"]
    assert "'kube-system' is not in deviceNamespaces" in node.problem("/far:")


@pytest.fixture
def second(akri, scratch):
    """Another node, which lists a namespace that it has no rights in."""
    closed = akri.new_namespace()
    with DeviceNode(scratch, akri, ["--device-namespaces", closed]) as started:
        yield started, closed


def test_only_listed_namespaces_count_and_rights_are_noticed(akri, home, node, second):
    other, closed = second
    create(akri, closed, configuration("late"))
    assert (other.problems(), other.sockets("")) == ([], [])
    grant(akri, closed)
    until(lambda: other.allocatable("late") == 1, other.log)
    assert "forbidden" not in other.log()
    create(akri, home, configuration("later"))
    until(lambda: node.allocatable("later") == 1)
    assert other.sockets("later") == []
    assert len(node.sockets("late")) == len(node.sockets("later"))
