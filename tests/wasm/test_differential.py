"""The same seeded host calls, on the extension and on wasmtime's own WASI, must do the same things."""

import ctypes
import os
import random

import pytest
import wasmtime
from wasmtime import _bindings

from tests.wasm import scripted
from tests.wasm.calls import Calls
from tests.wasm.hosting import block
from wagid.wasm.runner import Outcome

DRIVER = scripted.driver(scripted.PREVIEW1)
STDIN = b"standard input, which soon runs out"
# What may differ between any two runs: a function's output argument, and the ranges within it.
VARYING = {
    "fd_filestat_get": (1, [(8, 16), (40, 64)]),
    "path_filestat_get": (4, [(8, 16), (40, 64)]),
    "clock_time_get": (2, [(0, 8)]),
    "random_get": (0, [(0, 8)]),
}


@pytest.fixture(scope="module")
def stock():
    engine = wasmtime.Engine()
    module = wasmtime.Module(engine, DRIVER)
    linker = wasmtime.Linker(engine)
    linker.define_wasi()

    def run(directory, control, playground):
        config = wasmtime.WasiConfig()
        config.argv, config.env = ["guest", "", "é"], [("A", "1"), ("B", "")]
        stdin = _bindings.wasm_byte_vec_t()
        _bindings.wasm_byte_vec_new(ctypes.byref(stdin), len(STDIN), ctypes.cast(STDIN, type(stdin.data)))
        _bindings.wasi_config_set_stdin_bytes(config.ptr(), ctypes.byref(stdin))
        config.stdout_file, config.stderr_file = str(directory / "out"), str(directory / "err")
        config.preopen_dir(str(control), "/control")
        config.preopen_dir(str(playground), "/playground")
        with wasmtime.Store(engine) as store:
            store.set_wasi(config)
            try:
                linker.instantiate(store, module).exports(store)["_start"](store)
                outcome = Outcome.OK
            except (wasmtime.Trap, wasmtime.WasmtimeError):
                outcome = Outcome.TRAP
        return outcome, (directory / "out").read_bytes(), (directory / "err").read_bytes()

    return run


async def run_ours(host, control, playground, streamed):
    """A handler's stdio is in memory. A command's, and that of `wagid invoke`, is streamed through pipes."""
    dirs = [(os.open(path, os.O_RDONLY), f"/{path.name}", False) for path in (control, playground)]
    stdin, stdout, stderr = [os.pipe() for _ in range(3)]
    os.write(stdin[1], STDIN)
    os.close(stdin[1])
    stdio = (stdin[0], stdout[1], stderr[1])
    container = await host.container(DRIVER, dirs=dirs, env=block("B="), stdio=stdio if streamed else None)
    result = await host.start(container, "", "é", env=block("A=1"), stdin=STDIN)
    container.close()
    for fd in (*stdio, *(fd for fd, _, _ in dirs)):
        os.close(fd)
    with open(stdout[0], "rb") as out, open(stderr[0], "rb") as err:
        return result.outcome, result.stdout + out.read(), result.stderr + err.read()


def observed(calls, control):
    for (name, args, _), (errno, arena) in zip(calls, scripted.read_log(control), strict=False):
        memory = bytearray(arena)
        argument, ranges = VARYING.get(name, (0, []))
        for start, end in ranges if errno == 0 else ():
            at = args[argument] - scripted.ARENA
            memory[at + start : at + end] = bytes(len(memory[at + start : at + end]))
        yield name, args, errno, memory.hex()


def files(playground):
    return {path.name: path.is_file() and path.read_bytes() for path in playground.iterdir()}


@pytest.mark.parametrize("streamed", [False, True], ids=["handler", "command"])
@pytest.mark.parametrize(
    ("seeds", "bad"), [(range(60), 0.01), (range(100, 500), 0.25)], ids=["sane", "hostile"]
)
async def test_host_calls_do_what_wasmtimes_own_do(host, stock, tmp_path, seeds, bad, streamed):
    compared = 0
    for seed in seeds:
        source = Calls(random.Random(seed), bad)
        calls = [source.next() for _ in range(80 if bad < 0.1 else 20)]
        steps = [scripted.step(scripted.index_of(name), args, arena) for name, args, arena in calls]
        ours = scripted.prepare(tmp_path / f"ours-{seed}", steps)
        theirs = scripted.prepare(tmp_path / f"stock-{seed}", steps)
        our_end, their_end = await run_ours(host, *ours, streamed), stock(theirs[0].parent, *theirs)
        our_log, their_log = list(observed(calls, ours[0])), list(observed(calls, theirs[0]))
        for mine, expected in zip(our_log, their_log, strict=False):
            assert mine == expected, f"seed {seed}"
        last = calls[min(len(our_log), len(their_log), len(calls) - 1)][:2]
        assert len(our_log) == len(their_log), f"seed {seed}: only one trapped in {last}"
        assert our_end == their_end, f"seed {seed}, ending in {last}"
        assert files(ours[1]) == files(theirs[1]), f"seed {seed}"
        compared += len(our_log)
    assert compared > 1000
