import pytest

from tests.wasm.hosting import Host


@pytest.fixture(scope="session")
def modules_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("modules")


@pytest.fixture
async def make_host(modules_dir):
    hosts = []

    def make(**options):
        hosts.append(Host(modules_dir, **options))
        return hosts[-1]

    yield make
    for host in hosts:
        host.runner.close()


@pytest.fixture
async def host(make_host):
    return make_host()
