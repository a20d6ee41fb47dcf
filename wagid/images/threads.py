"""Blocking work that must be over before its caller cleans up after it."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def finish(work: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Run `work` in a thread. A cancellation sets `stop`, and takes effect once the thread has returned."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if stop:
            stop.set()
        with contextlib.suppress(Exception):
            await future
        raise
