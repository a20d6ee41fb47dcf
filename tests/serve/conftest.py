from pathlib import Path

import pytest

from tests.support.guests import c_guest
from tests.support.serve import Serve


@pytest.fixture(scope="session")
def probe():
    return c_guest(Path(__file__).parent / "guests/probe.c")


@pytest.fixture
def serve(tmp_path):
    """Starts servers in `tmp_path`, and stops them afterwards."""
    started = []

    def start(*words, **options):
        started.append(Serve(tmp_path, *words, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()
        assert "Traceback" not in server.output
