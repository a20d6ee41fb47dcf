"""The Wasm runtime: containers as WAGI handlers and WASI commands."""

from wagid.hookspecs import Runtime, hookimpl


@hookimpl
def wagid_runtimes() -> list[Runtime]:
    from wagid.builtin.wasm.runtime import WasmRuntime

    return [WasmRuntime()]
