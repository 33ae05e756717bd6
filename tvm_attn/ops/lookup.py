"""Finds a spec's kernel: already loaded, else in the disk cache, else compiled now."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime.cpu import Target
from tvm_attn.runtime.library import Kernel
from tvm_attn.spec import KernelSpec

_lock = threading.Lock()
_forked_while_loading = False
_loaded: dict[KernelSpec, Kernel] = {}


@functools.cache
def find_kernel(
    op: str,
    dtype: str,
    dims: tuple[int, int],
    mask: str | None,
    softcap: bool,
    target: Target,
    **more: Any,
) -> Kernel:
    """Keyed on plain values, because building a spec would take a tenth of a call's overhead."""
    spec = KernelSpec(
        op, dtype, *dims, target.tier, mask, softcap, modelled=target.modelled, **more
    )
    spec = spec.on_lowest_tier()
    with _lock:  # so that threads that all miss compile once
        if spec not in _loaded:
            _loaded[spec] = _load(spec)
        return _loaded[spec]


def _load(spec: KernelSpec) -> Kernel:
    from tvm_attn.compiler import cache

    launcher = cache.launcher()
    with cache.kernel_file(spec, in_new_process=_forked_while_loading) as path:
        return Kernel(path, PARAMETERS[spec.op], launcher)


def _renew_lock() -> None:
    """The thread that held the lock does not exist in a forked child, and may have left TVM
    half imported there."""
    global _lock, _forked_while_loading
    _forked_while_loading |= _lock.locked()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
