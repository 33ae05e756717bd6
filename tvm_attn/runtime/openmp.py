"""Finds PyTorch's OpenMP runtime, whose threads a call shares wherever that is safe.

It is not safe in a forked child that has inherited the runtime, which may wait forever for threads
that only the parent has. A child that loads the runtime after the fork has threads of its own.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a process's flags in /proc


def shared_team() -> int:
    """Returns the address of GOMP_parallel in the OpenMP runtime that PyTorch has loaded, or 0."""
    return _torch_openmp() if "torch._C" in sys.modules else 0


@functools.cache
def _torch_openmp() -> int:
    try:
        # As for PyTorch's own calls, a runtime in LD_PRELOAD comes before the one that it ships.
        library = ctypes.CDLL(None)
        if not hasattr(library, "GOMP_parallel"):
            library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        address = ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
        return 0 if _may_be_inherited(address) else address
    except (OSError, AttributeError):
        return 0


def _may_be_inherited(address: int) -> bool:
    """Whether the OpenMP runtime at this address may have been loaded before a fork."""
    if _was_absent or not _is_forked():
        return False
    if _has_seen_the_fork:
        return True
    # This module was imported after the fork, so only the parent's mappings can tell. If the
    # process has since been given to another parent, that one has another auxiliary vector.
    parent = Path("/proc", str(os.getppid()))
    if (parent / "auxv").read_bytes() != Path("/proc/self/auxv").read_bytes():
        return True
    return _file_at(address, parent) == _file_at(address, Path("/proc/self"))


def _is_forked() -> bool:
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _file_at(address: int, process: Path) -> list[bytes]:
    """Returns the device and inode of the file that a process has mapped there, if any."""
    for line in (process / "maps").read_bytes().splitlines():
        span, _permissions, _offset, device, inode, *_ = line.split()
        start, stop = (int(end, 16) for end in span.split(b"-"))
        if start <= address < stop:
            return [device, inode]
    return []


def _is_absent() -> bool:
    """Whether no OpenMP runtime is loaded yet, by PyTorch or by any other library."""
    if "torch._C" in sys.modules:
        return False
    try:
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return True
    return False


def _after_fork() -> None:
    global _was_absent, _has_seen_the_fork
    _was_absent = _is_absent()
    _has_seen_the_fork = True
    _torch_openmp.cache_clear()


# This is set if no OpenMP runtime was loaded at some time since the last fork.
_was_absent = _is_absent()
_has_seen_the_fork = False
os.register_at_fork(after_in_child=_after_fork)
