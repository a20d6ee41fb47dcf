import tempfile
from pathlib import Path

import pytest

from tests.support import guests
from tests.support.node import Node


@pytest.fixture(scope="session")
def steps():
    return guests.c_guest(guests.GUESTS / "steps.c")


@pytest.fixture(scope="session")
def steps_image(registry, steps):
    return registry.push(steps, "pods/steps")


@pytest.fixture(scope="module")
def node(cluster, registry):
    """One node for a module's tests, which must leave it running."""
    with tempfile.TemporaryDirectory(prefix="wagid-") as scratch:
        with Node(scratch, cluster, ["--insecure-registries", registry.host]) as started:
            yield started
        assert "Traceback" not in started.log()


@pytest.fixture
def shared(scratch):
    """A directory that the test and guests can both write, with the volume and the mount that give it."""
    directory = Path(scratch, "shared")
    directory.mkdir()
    directory.chmod(0o777)
    volume = {"name": "shared", "hostPath": {"path": str(directory)}}
    return directory, [volume], [{"name": "shared", "mountPath": "/shared"}]
