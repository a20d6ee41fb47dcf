"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "note", "warning", "error"]


@dataclass(frozen=True, slots=True)
class Finding:
    topic: str
    level: Level  # Only an error makes `wagid check` fail.
    message: str
    remedy: str = ""
