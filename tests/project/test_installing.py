"""The README's commands, from a fresh clone and from installs outside it.

The tests stay offline: each new environment borrows the dependencies of this one.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest

from tests.support.cluster import spawn
from tests.support.node import request
from tests.support.ports import is_open
from tests.support.tools import ROOT
from tests.support.waiting import until

README = (ROOT / "README.md").read_text()
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads the second one inverted.


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **OFFLINE}, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(scratch):
    """A repository of the files that git tracks here, as they are now."""
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (scratch / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, scratch / "clone" / name)
    git = ["git", "-C", scratch / "clone", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *step)
    return scratch / "clone"


def environment(directory):
    run(sys.executable, "-m", "venv", "--without-pip", directory)
    (site,) = directory.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "bin"


def answers_on_3000(command, log, **options):
    assert not is_open(3000), "something else has port 3000"
    process = spawn(command, log, **options)
    try:
        until(lambda: process.poll() is not None or is_open(3000), log.read_text, timeout=240)
        assert process.poll() is None, log.read_text()
        assert request("127.0.0.1", 3000).text == "Hello, world!\n"
        assert (
            run(*re.search(r"^curl .*", README, re.MULTILINE)[0].split(), "--noproxy", "*")
            == "Hello, world!\n"
        )
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)  # As Ctrl-C does.
        process.wait(60)
    until(lambda: not is_open(3000))


def test_make_run_serves_and_leaves_the_users_cluster_alone(clone, scratch):
    assert "```sh\nmake run\n```" in README
    environment(clone / ".venv")
    (scratch / "kubeconfig").write_text("reading this would be an error")
    variables = {**os.environ, **OFFLINE, "KUBECONFIG": str(scratch / "kubeconfig"), "MAKEFLAGS": ""}
    answers_on_3000(["make", "run"], scratch / "log", cwd=clone, env=variables)
    assert "is ready: standalone, 1 pod" in (scratch / "log").read_text()
    assert run("git", "status", "--porcelain", cwd=clone) == ""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout(clone, scratch, source):
    programs = environment(scratch / "venv")
    if source == "wheel":  # By way of the source archive, which must be complete too.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch / "dist", clone)
    (package,) = scratch.glob("dist/*.whl") if source == "wheel" else [f"git+file://{clone}"]
    run(programs / "python", "-m", "pip", "install", "--no-deps", "--ignore-installed", package, cwd=scratch)
    shutil.move(clone / "examples", scratch)
    shutil.rmtree(clone)
    found = run(programs / "python", "-c", "import wagid.wasm._native as it; print(it.__file__)", cwd=scratch)
    assert found.startswith(str(scratch / "venv"))

    wagid, log = programs / "wagid", scratch / "log"
    directories = [
        f"--{name}-dir={scratch / name}" for name in ("data", "hooks", "kubelet", "cdi", "devices")
    ]
    daemon = [wagid, "run", f"--config={os.devnull}", "--manifests-dir=examples/manifests", *directories]
    answers_on_3000(daemon, log, cwd=scratch)
    serve, invoke = (re.search(rf"`wagid ({name} [^`]+)`", README)[1].split() for name in ("serve", "invoke"))
    answers_on_3000([wagid, *serve], log, cwd=scratch)
    assert run(wagid, *invoke, cwd=scratch).endswith("Hello, world!\n")


def test_the_readme_names_only_targets_that_exist():
    targets = set(re.findall(r"`make (\w+)", README))
    assert "test" in targets
    run("make", "--dry-run", *targets, cwd=ROOT)
