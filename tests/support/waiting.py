"""Waiting on conditions. Deadlines are generous: they only decide how long a failure takes."""

import asyncio
import inspect
import os
import time

DEADLINE = float(os.environ.get("WAGID_TEST_DEADLINE", 60))


def until(condition, what="", timeout=DEADLINE):
    """The first true value of `condition()`. `what` may be a function that describes a failure."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        _check(deadline, condition, what)
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)
    return value


async def eventually(condition, what="", timeout=DEADLINE):
    """`until` for async tests; `condition` may be async too."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        _check(deadline, condition, what)
        await asyncio.sleep(pause)
        pause = min(pause * 1.3, 0.2)


def _check(deadline, condition, what):
    if time.monotonic() > deadline:
        raise AssertionError(f"timed out waiting for {(what() if callable(what) else what) or condition}")
