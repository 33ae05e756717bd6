"""The formats in which `InPlaceCache` stores keys and values.

A quantized token is one row of bytes, with its scales at the end. So whatever a cache does to its
tokens, such as cropping them or reordering beams, it does to their scales too.
"""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from tvm_attn.ops.append import write_cache
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.spec import INT4, INT4_GROUPS, INT4_MULTIPLE
from tvm_attn.transformers.lazy import Contents, LazyTensor

Format: TypeAlias = torch.dtype | Literal["int4"]
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_QUANTIZED = (torch.float8_e4m3fn, torch.int8, INT4)


def check_format(name: str, given: object) -> None:
    if given is not None and given not in (*_FLOATS, *_QUANTIZED):
        expected = ", ".join(map(repr, (*_FLOATS, *_QUANTIZED)))
        raise TypeError(f"{name}: got {given!r}, expected one of {expected}")


class NarrowStates(Contents):
    """Keys or values that are stored in another format than the model's dtype."""

    def __init__(self, stored: Tensor, scales: Tensor | None, dtype: torch.dtype) -> None:
        self.stored = stored
        self.scales = scales
        self.dtype = dtype

    def compute(self) -> Tensor:
        return _real(self.stored, self.scales).to(self.dtype)


def narrowed(states: Tensor, own: Format | None) -> Tensor:
    """Returns `[B,H,L,D]` states as the cache keeps them."""
    if own is None:
        return states
    if own in _FLOATS:
        return states.to(own)
    *slots, width = states.shape
    if own == INT4 and width % INT4_MULTIPLE:
        raise ValueError(
            f"cache: got head size {width}, expected a multiple of {INT4_MULTIPLE} for int4"
        )
    dtype, columns, scale_dtype, groups = _layout(own, width)
    stored = states.new_empty((*slots, columns), dtype=dtype)
    scales = states.new_empty((*slots, *groups), dtype=scale_dtype)
    write_cache(
        states if states.dtype in _FLOATS else states.float(), None, stored, None, k_scale=scales
    )
    scale_bytes = scales.view(*slots, math.prod(groups)).view(torch.uint8)
    # A GPU would copy a cache whose rows are not aligned.
    multiple = scales.element_size() if states.is_cpu else ALIGNMENT
    gap = scale_bytes.new_zeros((*slots, -(columns + scale_bytes.shape[-1]) % multiple))
    return torch.cat([stored.view(torch.uint8), gap, scale_bytes], -1)


def widened(kept: Tensor, own: Format | None, new: Tensor) -> Tensor:
    """Returns what the cache keeps as states like `new`, which are computed only when read."""
    if own is None or own == new.dtype:
        return kept
    stored, scales = kept, None
    if own in _QUANTIZED:
        dtype, columns, scale_dtype, groups = _layout(own, new.shape[-1])
        stored = kept[..., :columns].view(dtype)
        scales = kept[..., -math.prod(groups) * scale_dtype.itemsize :].view(scale_dtype)
        scales = scales if groups else scales[..., 0]
    is_watched = kept.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_watched or new.dtype == torch.float64:
        return _real(stored, scales).to(new.dtype)
    shape = (*kept.shape[:-1], new.shape[-1])
    return LazyTensor.of(NarrowStates(stored, scales, new.dtype), shape, new.dtype, kept.device)


def _layout(own: Format, width: int) -> tuple[torch.dtype, int, torch.dtype, tuple[int, ...]]:
    """Returns the dtype and the columns of a token's elements, and its scales' dtype and shape."""
    if isinstance(own, torch.dtype):
        return own, width, torch.float32, ()
    return torch.uint8, width // 2, torch.float16, (INT4_GROUPS,)


def _real(stored: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return stored
    if stored.dtype != torch.uint8:
        return stored.float() * scales[..., None]
    levels = torch.stack([stored & 15, stored >> 4], -1).flatten(-2) - 7.5
    width = levels.shape[-1]
    rows = (levels.unflatten(-1, (-1, INT4_GROUPS, 8)) * scales[..., None, :, None]).flatten(-3)
    # This undoes the rotation of `kernels/common/four_bits.py`.
    for _ in range((width & -width).bit_length() - 1):
        low, high = rows.chunk(2, -1)
        rows = torch.stack([low + high, low - high], -1).flatten(-2) * math.sqrt(0.5)
    signs = [(-1) ** bin(column & column >> 1).count("1") for column in range(width)]
    return rows * rows.new_tensor(signs)
