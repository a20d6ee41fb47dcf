"""Keeps one control plane for all the processes of a test run, and removes it when that run ends."""

import fcntl
import os
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import pidfd
from tests.support.cluster import ControlPlane
from tests.support.cluster_admin import Admin
from tests.support.tools import ROOT


def shared(meeting_place, owner_pid):
    """The control plane of everyone who names this directory. It lasts as long as the owner does."""
    with (meeting_place / "control-plane").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if not (answer := record.read()):
            command = [sys.executable, "-m", "tests.support.cluster_keeper", str(owner_pid)]
            keeper = subprocess.Popen(
                command,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            answer = keeper.communicate()[0] or "the keeper said nothing"
            record.write(answer)
    assert answer.splitlines()[-1].startswith("/"), f"the control plane did not start: {answer}"
    return Admin(answer.splitlines()[-1])


def keep(owner_pid):
    owner = pidfd.of(owner_pid)
    directory = Path(tempfile.mkdtemp(prefix="wagid-cluster-"))
    try:
        with ControlPlane(directory):
            print(directory, flush=True)
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            select.select([owner], [], [])
    finally:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__" and os.fork() == 0:  # The parent leaves, so that nobody has to reap the keeper.
    keep(int(sys.argv[1]))
