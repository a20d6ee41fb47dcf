import pytest

from wagid.config import Config
from wagid.logs.store import PodLogs


@pytest.fixture
async def make_logs(tmp_path):
    """Makes a PodLogs, as a daemon with these settings would."""
    made = []

    def make(sink=None, **settings):
        settings = {"data_dir": tmp_path / "data", "pod_logs_dir": tmp_path / "pods", **settings}
        made.append(PodLogs(Config(**settings), sink))
        return made[-1]

    yield make
    for logs in made:
        await logs.close()
