"""The compiler process: a module on stdin, native code to a descriptor, and a JSON report on stdout.

One is started for each module, so it imports as little as it can.
"""

import codecs
import hashlib
import json
import os
import resource
import signal
import sys

from wagid.host import users
from wagid.wasm import _native, metering

# Below this, starting threads costs more than they save.
PARALLEL_BYTES = 256 * 2**10
OFFERED = "wagid offers wasi_snapshot_preview1, wasi_unstable and wasi_experimental_http"
COMPONENT = (
    "this is a WebAssembly component (WASI 0.2), and wagid runs core modules: build it for wasm32-wasip1"
)


class Rejected(Exception):
    pass


def to_binary(source: bytes) -> bytes:
    """The valid core module that `source` holds, in either format."""
    if not source.startswith(b"\0asm"):
        source = _assemble(source)
    if source[6:8] == b"\1\0":
        raise Rejected(COMPONENT)
    try:
        _native.validate(source)
    except _native.Error as error:
        raise Rejected(f"not a valid WebAssembly module: {_one_line(error)}") from error
    return source


def _assemble(source: bytes) -> bytes:
    wide = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = source.decode("utf-16" if wide else "utf-8-sig", "replace")
    if not text.lstrip().startswith(("(", ";;")):
        found = f"it starts with {source[:8]!r}" if source else "it is empty"
        raise Rejected(f"not a WebAssembly module, binary or text: {found}")
    try:
        return _native.assemble(text.encode())
    except _native.Error as error:
        what, _, rest = str(error).partition("\n")
        place = rest.partition("\n")[0].strip().removeprefix("--> <anon>:")
        raise Rejected(f"not valid WebAssembly text: {what} at {place}".removesuffix(" at ")) from error


def _one_line(error: Exception) -> str:
    return " ".join(": ".join(reversed(str(error).split("\n", 1))).split())


def build(source: bytes) -> tuple[bytes, dict[str, object]]:
    """Native code, and the facts about it that `Compiled` holds."""
    facts = metering.meter(to_binary(source))._asdict()
    module = facts.pop("module")
    try:
        code, entrypoints = _native.compile(module, len(module) > PARALLEL_BYTES)
    except _native.Error as error:
        text = _one_line(error)
        raise Rejected(f"{text} ({OFFERED})" if "unknown import" in text else text) from error
    return code, {**facts, "exports": sorted(name.decode() for name in entrypoints - {b"wagid:start"})}


def main(library: str, digest: str, output: str, memory: str, seconds: str) -> None:
    _native.open_library(os.fsencode(library))
    codecs.lookup("utf-8-sig"), codecs.lookup("utf-16")  # They could not be imported later.
    os.nice(5)  # Pods that are serving come first.
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory), int(memory)))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    users.become(users.compiler())
    signal.alarm(int(seconds))  # The parent keeps the time too, but it may die first.
    source = sys.stdin.buffer.read()
    report: dict[str, object]
    try:
        algorithm, _, expected = digest.partition(":")
        if hashlib.new(algorithm, source).hexdigest() != expected:
            raise OSError(0, f"the file no longer has the digest {digest}")
        code, report = build(source)
        with open(int(output), "wb") as file:
            file.write(code)
    except Rejected as error:
        report = {"rejected": str(error)}
    except OSError as error:
        report = {"failed": error.strerror}
    json.dump(report, sys.stdout)
