"""Files that exist only in memory. Pythons that are built for an old glibc, as conda's are, lack the call."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str, *, inheritable: bool = False) -> int:
    descriptor: int = _libc.memfd_create(name.encode(), 0 if inheritable else _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
