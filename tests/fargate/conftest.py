import asyncio
from functools import cache

import botocore.session
import pytest

from tests.fargate import support
from tests.fargate.fake import Fake
from tests.support.ports import free_port
from tests.support.waiting import eventually
from wagid.builtin.fargate.runtime import FargateRuntime
from wagid.hookspecs import RuntimeContext

# Each session would otherwise parse megabytes of service models again.
_shared_loader = cache(botocore.session.create_loader)


def _point_at(monkeypatch, url):
    for name, value in support.environment(url).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def no_real_aws(monkeypatch):
    """Until a test names its own endpoint, AWS is a closed port on loopback."""
    _point_at(monkeypatch, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(botocore.session, "create_loader", _shared_loader)


@pytest.fixture
def fake(no_real_aws, monkeypatch):
    with Fake() as started:
        _point_at(monkeypatch, started.url)
        yield started


class Driver:
    """Opens runtimes and runs launches, as a daemon would."""

    def __init__(self, directory):
        self.directory, self.runtime, self.running = directory, None, {}

    async def start(self, name="node-a", **settings):
        """Also as a restart: what ran before is cancelled."""
        await self.close()
        file = support.write_settings(self.directory / "fargate.toml", **{"PollInterval": "10ms", **settings})
        self.runtime = FargateRuntime()
        await self.runtime.open(RuntimeContext(name, (), self.directory, file, None))
        return self.runtime

    def run(self, launch):
        self.running[launch] = asyncio.create_task(self.runtime.run(launch))
        return launch

    async def ready(self, launch):
        self.run(launch)
        await eventually(lambda: launch.last() == ("running", True), lambda: launch.history)
        return launch

    async def ended(self, launch):
        if launch not in self.running:
            self.run(launch)
        async with asyncio.timeout(60):
            await self.running.pop(launch)
        return launch

    async def close(self):
        for task in self.running.values():
            task.cancel()
        results = await asyncio.gather(*self.running.values(), return_exceptions=True)
        if self.runtime:
            await self.runtime.close()
        self.runtime, self.running = None, {}
        assert [result for result in results if isinstance(result, Exception)] == []


@pytest.fixture
async def driver(fake, tmp_path):
    started = Driver(tmp_path)
    await started.start()
    yield started
    await started.close()


@pytest.fixture
def rounds(fake):
    async def wait(operation="DescribeTasks", count=5):
        """Until the runtime has had that many more chances to do something wrong."""
        before = len(fake.requests(operation))
        await eventually(lambda: len(fake.requests(operation)) >= before + count, operation)

    return wait
