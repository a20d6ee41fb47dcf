"""The control plane that test processes share."""

import subprocess
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

from tests.support import cluster_keeper
from tests.support.ports import is_open
from tests.support.waiting import until


def test_all_get_the_same_one_and_it_ends_when_its_owner_is_killed(scratch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner, ThreadPoolExecutor() as threads:
        first, second = threads.map(cluster_keeper.shared, [scratch] * 2, [owner.pid] * 2)
        assert first.server == second.server and second.get("/api/v1/namespaces/default")
        owner.kill()
    until(lambda: not first.directory.exists())
    assert not is_open(urllib.parse.urlsplit(first.server).port)
