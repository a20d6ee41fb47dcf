"""Programs that tests run, installed from conda-forge into .tools/ on first use, without root or conda."""

import asyncio
import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("WAGID_TEST_TOOLS", ROOT / ".tools"))
KUBERNETES = ["kubernetes-server 1.34.*", "kubernetes-client 1.34.*"]
PACKAGES = [*KUBERNETES, "etcd", "coredns", "crane", "oras", "go-nocgo"]
PREFIX = TOOLS / hashlib.sha256(" ".join(PACKAGES).encode()).hexdigest()[:12]


def tool(name):
    """The path of one of the programs."""
    if not (PREFIX / "installed").exists():
        # In a process of its own, since the caller may be inside an event loop.
        subprocess.run([sys.executable, __file__], check=True)
    return str(PREFIX / "bin" / name)


async def install():
    import rattler

    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, PREFIX, show_progress=False)


if __name__ == "__main__":
    TOOLS.mkdir(parents=True, exist_ok=True)
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (PREFIX / "installed").exists():
            asyncio.run(install())
            (PREFIX / "installed").touch()
    os._exit(0)  # rattler's threads can crash the interpreter while it shuts down.
