"""How many threads a call uses."""

from __future__ import annotations

import functools
import numbers
import os
import sys

from tvm_attn.runtime.cgroups import quota_in_cores

MAX_THREADS = 1024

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
    """Return the number of threads that a large call uses.

    That is the number given to `set_num_threads`, else PyTorch's where it is loaded, else
    OMP_NUM_THREADS, else the number of usable cores.
    """
    if _requested is not None:
        return _requested
    # A team of another size than PyTorch's would make OpenMP start and stop threads on every call.
    from_torch = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return from_torch() if from_torch else _default_threads()


@functools.cache
def _default_threads() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not setting:
        return min(_usable_cores(), MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise ValueError(f"OMP_NUM_THREADS: got {setting!r}, expected 1 to {MAX_THREADS}")
    return int(setting)


def _usable_cores() -> int:
    """Counts the cores in this process's affinity mask, within its container's CPU quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min(cores, quota_in_cores() or cores)


os.register_at_fork(after_in_child=_default_threads.cache_clear)
