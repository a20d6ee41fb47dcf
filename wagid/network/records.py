"""One small state file per pod, so that starting a pod costs the same however many there are."""

import asyncio
import concurrent.futures
import functools
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from wagid.errors import WagidError
from wagid.host import files, state
from wagid.model import Json

T = TypeVar("T")
VERSION = 1


class Records:
    """Changes reach the disk in the order of the calls, even of calls that were cancelled."""

    def __init__(self, directory: Path, kind: str, *, durable: bool) -> None:
        self._directory, self._kind, self._durable = directory, kind, durable
        self._disk = concurrent.futures.ThreadPoolExecutor(1, "network-state")

    async def load(self) -> dict[str, Json | None]:
        """Every record by pod UID. None stands for one that was damaged and has been set aside."""
        return await self._run(self._load)

    async def save(self, uid: str, data: Json) -> None:
        await self._run(functools.partial(self._save, uid, state.encode(self._kind, VERSION, data)))

    async def delete(self, uid: str) -> None:
        await self._run(functools.partial(self._path(uid).unlink, missing_ok=True))

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._disk, work)
        except OSError as error:
            raise WagidError(f"{self._directory}: {error.strerror}") from error

    def _path(self, uid: str) -> Path:
        return self._directory / f"{urllib.parse.quote(uid, safe='')}.json"

    def _save(self, uid: str, content: bytes) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        files.write_atomic(self._path(uid), content, durable=self._durable)

    def _load(self) -> dict[str, Json | None]:
        for unfinished in self._directory.glob(".*.tmp"):
            unfinished.unlink()
        found: dict[str, Json | None] = {}
        for path in self._directory.glob("*.json"):
            uid = urllib.parse.unquote(path.stem)
            try:
                found[uid] = state.load(path, self._kind, VERSION)
            except state.Damaged:
                found[uid] = None
        return found
