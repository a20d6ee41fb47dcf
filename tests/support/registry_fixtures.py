"""Registries that a whole test session shares. Give each image a name of its own."""

import pytest

from tests.support.registry import Registry


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """Plain HTTP, open to all."""
    server = Registry(tmp_path_factory.mktemp("registry"))
    yield server
    server.stop()


@pytest.fixture(scope="session")
def private_registry(tmp_path_factory):
    """TLS from a private CA (`.ca`), and a password (`.login`)."""
    server = Registry(tmp_path_factory.mktemp("private-registry"), login=("robot", "s3cret:pässword"))
    yield server
    server.stop()
