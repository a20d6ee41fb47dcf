"""A booted system with the .deb installed, shared by the tests of one module."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.common import HELLO, MODULE, add_pod, serves
from tests.support import container_packages, guests
from tests.support.container import Container


@pytest.fixture(scope="module")
def system():
    with ThreadPoolExecutor() as background:  # One waits for the network while the other compiles.
        building = background.submit(container_packages.packages)
        container_packages.debian_root()
    (deb,) = building.result().glob("*.deb")
    with Container() as booted:
        booted.write("/root/wagid.deb", deb)
        booted.write(MODULE, guests.c_guest(guests.GUESTS / "steps.c"))
        booted.run("dpkg --install /root/wagid.deb")  # With no network, nothing can be downloaded.
        booted.state_after_install = booted.show("ActiveState"), booted.show("UnitFileState")
        booted.run("systemctl enable --now wagid")
        add_pod(booted, "hello", HELLO)
        with booted.network():
            serves(HELLO)
        yield booted


@pytest.fixture
def box(system):
    """That system, with the test inside its network."""
    since = system.run("date +@%s.%N")
    with system.network():
        yield system
    print(system.run(f"journalctl --since={since} --lines=80"))  # Shown if the test fails.
