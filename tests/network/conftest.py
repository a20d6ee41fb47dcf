import pytest

from tests.network.support import Agent
from tests.support.netns import Lan


@pytest.fixture
def lan():
    with Lan() as made:
        yield made


@pytest.fixture
def host(lan):
    """The node's namespace. `lan.switch` is another machine on its link."""
    made = lan.host()
    made.forward()
    return made


@pytest.fixture
def start(host, tmp_path):
    """Starts an agent on `host` with the given settings."""
    agents = []

    def start(data="data", prefix=(), **settings):
        defaults = {"dataDir": str(tmp_path / data), "nodeIp": [host.ip4, host.ip6]}
        agents.append(Agent(host, defaults | settings, prefix))
        return agents[-1]

    yield start
    for agent in agents:
        agent.kill()
