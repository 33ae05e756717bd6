"""Turns the switch on and off, in PyTorch's dispatcher and its registry of attention kernels."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Self

import torch
from torch.nn import attention as registry

from tvm_attn.ops.dispatch import uncompiled
from tvm_attn.torch.switch import compiled, flash, multihead, sdpa, varlen
from tvm_attn.torch.switch.choice import COUNTS, MISSING, Counts

_NAME = "tvm_attn"
# Each of these gets PyTorch's own kernel for its dispatch key, before the operator's arguments.
_IN_FRONT: tuple[tuple[str, str, Callable[..., object]], ...] = (
    ("scaled_dot_product_attention", "AutogradCPU", sdpa.attend),
    ("scaled_dot_product_attention", "CPU", sdpa.attend),
    ("_scaled_dot_product_flash_attention_for_cpu", "CPU", flash.forward),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", "CPU", flash.backward),
    ("_native_multi_head_attention", "CPU", multihead.attend),
    ("_native_multi_head_attention", "NestedTensorCPU", multihead.attend),
)
# PyTorch has no CPU kernel for these.
_ADDED: tuple[tuple[str, Callable[..., object]], ...] = (
    ("_flash_attention_forward", varlen.forward),
    ("_flash_attention_forward_no_dropout_inplace", varlen.forward_into),
    ("_flash_attention_backward", varlen.backward),
)

_lock = threading.RLock()
_library: torch.library.Library | None = None
_in_registry: Switch | None = None


class Switch(Counts):
    """What `enable` returns. The kernels stay in place until every switch has been disabled."""

    def __init__(self) -> None:
        global _library
        super().__init__()
        with _lock:
            _library = _library or _install()
            COUNTS.append(self)

    def disable(self) -> None:
        """Give attention back to PyTorch. The counts stay as they are."""
        with _lock:
            if self is _in_registry:
                registry.restore_flash_attention_impl()
            else:
                self.remove()

    def remove(self) -> None:
        """PyTorch's registry ends a provider by this name."""
        global _library, _in_registry
        with _lock:
            if self is _in_registry:
                _in_registry = None
            if self in COUNTS:
                COUNTS.remove(self)
            if _library and not COUNTS:
                _library._destroy()
                _library = None
                MISSING.clear()
                compiled.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.disable()


def enable() -> Switch:
    """Run PyTorch's attention on the CPU on these kernels, in all threads, until `disable`."""
    with _lock:
        # The registry holds one provider, and would end another, such as one for a GPU.
        if registry.current_flash_attention_impl() is not None:
            return Switch()
        registry.activate_flash_attention_impl(_NAME)
        assert _in_registry
        return _in_registry


def _activate() -> Switch:
    global _in_registry
    _in_registry = Switch()
    return _in_registry


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    # A kernel for one key changes what stands at others, so PyTorch's are all read first.
    stock = [torch.library.get_kernel(f"aten::{name}", key) for name, key, _ in _IN_FRONT]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (name, key, ours), theirs in zip(_IN_FRONT, stock, strict=True):
            kernel = functools.partial(uncompiled(ours), theirs.call_boxed)
            library.impl(name, kernel, key, with_keyset=True)
        for name, added in _ADDED:
            library.impl(name, uncompiled(added), "CPU")
    compiled.start()
    return library


registry.register_flash_attention_impl(_NAME, register_fn=_activate)
