"""Opens each runtime when a pod first needs it, and keeps the open ones until the daemon goes away."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from wagid.config import Config
from wagid.contracts.runtime import Runtime, RuntimeContext
from wagid.errors import Refused, WagidError
from wagid.hooks.registry import Hooks
from wagid.model import Pod

log = logging.getLogger(__name__)


class Runtimes:
    """A pod keeps the runtime object that it started on, even if that hook file is edited or removed."""

    def __init__(self, hooks: Hooks, config: Config, node_ips: tuple[str, ...]) -> None:
        self._hooks = hooks
        self._config = config
        self._node_ips = node_ips
        self._opening: dict[Runtime, asyncio.Task[None]] = {}
        self._open: list[Runtime] = []

    async def runtime(self, name: str) -> Runtime:
        runtime = self._hooks.runtime(name)
        if runtime is None:
            self._hooks.check_loaded()
            raise Refused(f"no runtime on this node handles {name!r}", "RuntimeNotFound")
        if runtime not in self._open:
            if runtime not in self._opening:
                self._opening[runtime] = asyncio.create_task(self._open_now(runtime))
            await asyncio.shield(self._opening[runtime])
        return runtime

    async def admit(self, pod: Pod) -> None:
        await self._hooks.admit(pod)

    async def each(self, what: str, call: Callable[[Runtime], Awaitable[None]]) -> bool:
        """Call every open runtime, and say whether all succeeded. One's failure is not another's."""
        runtimes = list(self._open)
        results = await asyncio.gather(*map(call, runtimes), return_exceptions=True)
        failures = [(runtime, error) for runtime, error in zip(runtimes, results, strict=True) if error]
        for runtime, error in failures:
            trace = None if isinstance(error, WagidError) else error
            log.error("the %s runtime failed to %s: %s", runtime.name, what, error, exc_info=trace)
        return not failures

    async def reload(self, config: Config) -> None:
        self._config = config
        await self.each("reload", lambda runtime: runtime.reload(config))

    async def problems(self) -> list[str]:
        found: list[str] = []

        async def ask(runtime: Runtime) -> None:
            found.extend(await runtime.problems())

        await self.each("say what is wrong", ask)
        return self._hooks.problems() + found

    async def close(self) -> None:
        await asyncio.gather(*self._opening.values(), return_exceptions=True)
        await self.each("close", lambda runtime: runtime.close())

    async def _open_now(self, runtime: Runtime) -> None:
        config = self._config
        try:
            state_dir = config.data_dir / "runtimes" / runtime.name
            state_dir.mkdir(parents=True, exist_ok=True)
            own = config.runtime_config if config.runtime in (runtime.name, *runtime.aliases) else None
            await runtime.open(RuntimeContext(config.node_name, self._node_ips, state_dir, own, config))
            self._open.append(runtime)
        finally:
            del self._opening[runtime]
