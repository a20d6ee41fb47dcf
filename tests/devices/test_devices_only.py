"""`--devices-only` as a service account, with a second wagid in the kubelet's place."""

import signal

from tests.devices.support import DeviceNode, configuration, create, grant, instances, user
from tests.support.cluster_admin import unique
from tests.support.node import container, pod
from tests.support.waiting import until


def test_it_serves_another_kubelet_through_the_public_sockets(akri, namespace, scratch, probe):
    grant(akri, namespace, {"kind": "ServiceAccount", "name": "wagid-devices", "namespace": "akri"})
    token = akri.kubectl("-n", "akri", "create", "token", "wagid-devices").strip()
    kubeconfig = akri.write_kubeconfig(scratch / "kubeconfig", {"token": token})
    create(
        akri, namespace, configuration("zero", "udev", {"udevRules": ['SUBSYSTEM=="mem", KERNEL=="zero"']})
    )
    create(akri, namespace, configuration("claimed", dra=True))
    kubelet, own_name = DeviceNode(scratch, akri), unique("agent")
    flags = {
        "node-name": kubelet.name,
        "kubeconfig": kubeconfig,
        "kubelet-dir": kubelet.kubelet_dir,
        "cdi-dir": kubelet.cdi_dir,
        "device-namespaces": namespace,
    }
    words = ["--devices-only", *(f"--{name}={value}" for name, value in flags.items())]
    with DeviceNode(scratch, flags=words, name=own_name) as agent:
        assert "no kubelet has made" in agent.problem("akri.sh/zero is not registered")
        assert akri.get(f"/api/v1/nodes/{kubelet.name}") is None
        with kubelet:
            steps = "open", "/dev/zero", "r", "read", "1"
            assert "read: 1" in kubelet.run(user("first", probe, "zero", *steps), namespace)

            request = {"name": "r", "exactly": {"deviceClassName": "devices.wagid"}}
            claim = {"metadata": {"name": "any"}, "spec": {"devices": {"requests": [request]}}}
            akri.create(f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims", claim)
            main = container(probe, command=["probe", "env"], resources={"claims": [{"name": "c"}]})
            claims = [{"name": "c", "resourceClaimName": "any"}]
            kubelet.stop(signal.SIGUSR2)
            kubelet.start()
            claimant = pod("claimant", main, resourceClaims=claims, restartPolicy="Never")
            assert "DEBUG_ECHO_DESCRIPTION=foo0\n" in kubelet.run(claimant, namespace)
            assert "read: 1" in kubelet.run(user("second", probe, "zero", *steps), namespace)
            until(lambda: not agent.problems(), agent.problems)
            assert "akri.sh/zero" in agent.wagid("devices").stdout
            assert 'method="Allocate",result="ok"} 2.0' in agent.local("/metrics")

            assert agent.stop() == 0
            assert kubelet.sockets("") == []
            assert instances(akri, namespace, "zero")
    assert "Traceback" not in agent.log()
