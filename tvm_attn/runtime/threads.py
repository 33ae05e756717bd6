"""How many threads a call uses, and whose they are."""

from __future__ import annotations

import ctypes
import functools
import math
import numbers
import os
import sys
from pathlib import Path

MAX_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a process's flags in /proc

_requested: int | None = None


def set_num_threads(n: int) -> None:
    """Use `n` threads from the next call on, in every Python thread."""
    global _requested
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"n: got {n!r}, expected an integer number of threads")
    if not 1 <= int(n) <= MAX_THREADS:
        raise ValueError(f"n: got {n}, expected 1 to {MAX_THREADS} threads")
    _requested = int(n)


def get_num_threads() -> int:
    """The number set here, else PyTorch's where it is loaded, else OMP_NUM_THREADS or the cores."""
    if _requested is not None:
        return _requested
    # A team of another size than PyTorch's would make OpenMP start and stop threads on every call.
    from_torch = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return from_torch() if from_torch else _default_threads()


def shared_team() -> int:
    """The address of GOMP_parallel in the OpenMP runtime that PyTorch has loaded, or 0."""
    return _torch_openmp() if "torch._C" in sys.modules else 0


@functools.cache
def _torch_openmp() -> int:
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        # OpenMP hangs in a forked child, waiting for threads that only the parent has.
        if flags & _FORKED_WITHOUT_EXEC:
            return 0
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@functools.cache
def _default_threads() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not setting:
        return min(_usable_cores(), MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise ValueError(f"OMP_NUM_THREADS: got {setting!r}, expected 1 to {MAX_THREADS}")
    return int(setting)


def _usable_cores() -> int:
    """The cores in this process's affinity mask, within its container's CPU quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or a quota of "max"
        return cores


def _forget_parent() -> None:
    _torch_openmp.cache_clear()
    _default_threads.cache_clear()


os.register_at_fork(after_in_child=_forget_parent)
