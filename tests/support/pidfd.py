"""Handles on processes that are not our children. Not every build of Python has `os.pidfd_open`."""

import ctypes
import os
import signal

_SEND_SIGNAL, _OPEN = 424, 434  # The same on every architecture that wasmtime supports.
_libc = ctypes.CDLL(None, use_errno=True)


def _call(*arguments):
    result = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def of(pid):
    return _call(_OPEN, pid, 0)


def kill(handle):
    _call(_SEND_SIGNAL, handle, signal.SIGKILL, 0, 0)
