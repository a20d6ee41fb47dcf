"""Doubling delays between attempts."""

from dataclasses import dataclass


@dataclass(slots=True)
class Backoff:
    """Hands out `first`, twice that, and so on up to `limit`."""

    first: float
    limit: float
    failures: int = 0

    def next(self) -> float:
        delay = min(self.first * 2.0 ** min(self.failures, 32), self.limit)
        self.failures += 1
        return delay

    def reset(self) -> None:
        self.failures = 0
