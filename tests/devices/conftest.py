import tempfile

import pytest

from tests.devices.support import DeviceNode, install, new_namespace
from tests.support import guests


@pytest.fixture(scope="session")
def probe():
    return guests.c_guest(guests.GUESTS / "probe.c")


@pytest.fixture(scope="session")
def akri(cluster):
    """The cluster, with what etc/ ships for devices."""
    install(cluster)
    return cluster


@pytest.fixture(scope="module")
def home(akri):
    """A namespace whose Configurations nodes may read."""
    name = new_namespace(akri)
    yield name
    akri.delete(f"/apis/apps/v1/namespaces/{name}/deployments")
    akri.delete(f"/api/v1/namespaces/{name}/pods", {"gracePeriodSeconds": 0})


@pytest.fixture(scope="module")
def node(akri, home):
    """One node in the cluster for a module's tests, which must leave it running."""
    with tempfile.TemporaryDirectory(prefix="wagid-") as scratch:
        with DeviceNode(scratch, akri, ["--device-namespaces", home]) as started:
            yield started
        assert "Traceback" not in started.log()
