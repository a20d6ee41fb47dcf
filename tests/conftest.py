import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

# boto3 must never look for real credentials, here or in any process that a test starts.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
os.environ.pop("KUBECONFIG", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Tests start hundreds of Pythons.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

pytest_plugins = [
    f"tests.support.{path.stem}" for path in sorted(Path(__file__).parent.glob("support/*_fixtures.py"))
]


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may skip in CI: {report.longrepr}"
    return report


@pytest.fixture
def scratch():
    """A directory with a path short enough for unix sockets, which unprivileged workers can enter."""
    path = Path(tempfile.mkdtemp(prefix="wagid-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path, ignore_errors=True)
