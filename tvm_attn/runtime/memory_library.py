"""Loads a shared library from bytes, so that no folder has to be writable or allow code."""

from __future__ import annotations

import ctypes
import functools
import os

_CLOSE_ON_EXEC = 1


@functools.cache
def load(code: bytes) -> ctypes.CDLL:
    """Loads the library. Its `_name` is a path that lasts as long as the process."""
    # Some builds of Python, such as conda-forge's, have no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tvm_attn", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
