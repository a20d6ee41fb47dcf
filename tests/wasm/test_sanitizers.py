"""The extension, built with AddressSanitizer and UndefinedBehaviorSanitizer, under fuzzed host calls."""

import json
import os
import subprocess
import sys
import sysconfig

from tests.support.guests import GUESTS, c_guest
from tests.support.tools import ROOT

# Loads the sanitized build in place of the usual one.
BOOTSTRAP = """
import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("wagid.wasm._native", sys.argv.pop(1))
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
runpy.run_module("tests.wasm.fuzzing", run_name="__main__")
"""


def test_fuzzed_host_calls_raise_no_report(tmp_path):
    extension = tmp_path / "_native.abi3.so"
    flags = "-shared -fPIC -O1 -g -std=gnu11 -pthread -D_GNU_SOURCE -Wall -Wextra -Wno-unused-parameter"
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    include = f"-I{sysconfig.get_paths()['include']}"
    sources = sorted((ROOT / "wagid/wasm/native").glob("*.c"))
    subprocess.run(["gcc", *flags.split(), *sanitizers, include, *sources, "-o", extension], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    c_guest(GUESTS / "probe.c")  # Now, so that the compiler does not run under the sanitizer.
    # Python itself leaks at exit, and wasmtime catches guests' traps on a signal stack of its own.
    options = "detect_leaks=0:use_sigaltstack=0:handle_segv=0:handle_sigill=0"
    process = subprocess.run(
        [sys.executable, "-c", BOOTSTRAP, extension, tmp_path],
        cwd=ROOT,
        env={**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": options, "PYTHONMALLOC": "malloc"},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")
    report = json.loads(process.stdout)
    assert report["extension"] == str(extension)
    assert report["calls"] > 2000
    assert {"OK", "TRAP", "OUTPUT_LIMIT"} <= report["outcomes"].keys()
