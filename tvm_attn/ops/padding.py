"""`remove_padding` and `restore_padding`."""

from __future__ import annotations

import math

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand, run_rows
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import copied, copy_into, device_of, placed, reshaped
from tvm_attn.ops.results import hand_over
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.runtime.tensors import View, numpy_dtype
from tvm_attn.spec import INDICES

_DTYPES = (*TYPE_CODES, "uint8", "int16")
_SIDES = ("right", "left")


def remove_padding(x: Tensor, lengths: Tensor, *, side: str = "right") -> tuple[Tensor, Tensor]:
    """Pack `[B,L,...]` as `[T,...]`. Returns that and the offsets, `cu_seqlens`.

    Args:
        lengths: `[B]` real tokens.
        side: where the padding is, "right" or "left".
    """
    padded = checks.tensor("x", x, _DTYPES)
    pads_left = scalars.choice("side", side, _SIDES)
    if len(padded.shape) < 2:
        raise ValueError(f"x: got shape {padded.shape}, expected [B, L, ...]")
    batch, length, *rest = padded.shape
    counted = checks.tensor("lengths", lengths, INDICES, "[B]", batch)
    device = device_of({"x": padded, "lengths": counted})
    counts = counted.numpy()
    wrong = np.flatnonzero((counts < 0) | (counts > length))
    if len(wrong):
        b = wrong[0]
        raise ValueError(f"lengths: got {counts[b]} for sequence {b}, expected 0 to {length}")
    total = int(counts.sum(dtype=np.int64))
    offsets = padded.empty((batch + 1,), counted.dtype if total < 2**31 else "int64")
    copy_into(offsets, placed(np.cumsum([0, *counts.tolist()], dtype=offsets.dtype), device))
    packed = padded.empty((total, *rest), padded.dtype)
    _copy(padded, packed, offsets, pads_left, restores=False)
    return hand_over(packed, padded, {"x": padded}), hand_over(offsets, padded, {})


def restore_padding(
    x: Tensor, cu_seqlens: Tensor, length: int | None = None, *, side: str = "right"
) -> Tensor:
    """Unpack `[T,...]` as `[B,length,...]`, padded with zeros; by default to the longest."""
    packed = checks.tensor("x", x, _DTYPES)
    pads_left = scalars.choice("side", side, _SIDES)
    if not packed.shape:
        raise ValueError("x: got shape (), expected [T, ...]")
    offsets = checks.offsets("cu_seqlens", cu_seqlens)
    device_of({"x": packed, "cu_seqlens": offsets})
    longest = 0  # Where the offsets cannot be read here, the kernel checks them against `length`.
    if length is None or checks.can_read(offsets):
        checks.offset_values("cu_seqlens", offsets, packed.shape[0])
        longest = int(np.diff(offsets.numpy()).max(initial=0))
    length = longest if length is None else scalars.integer("length", length, longest)
    if packed.shape[0] > (offsets.shape[0] - 1) * length:
        room = f"{offsets.shape[0] - 1} sequences of {length}"
        raise ValueError(f"x: got {packed.shape[0]} tokens, expected no more than {room}")
    padded = packed.empty((offsets.shape[0] - 1, length, *packed.shape[1:]), packed.dtype)
    _copy(padded, packed, offsets, pads_left, restores=True)
    return hand_over(padded, packed, {"x": packed})


def _copy(padded: View, packed: View, offsets: View, pads_left: int, restores: bool) -> None:
    if 0 in padded.shape:
        return
    batch, length, *rest = padded.shape
    tokens = packed.shape[0]
    padded_bytes = _as_bytes(padded, (batch, length, math.prod(rest)))
    packed_bytes = _as_bytes(packed, (tokens, math.prod(rest)))
    width = padded_bytes.shape[-1]
    arguments = {
        "offsets": operand(offsets, 1),
        "tokens": tokens,
        "length": length,
        "padded": operand(padded_bytes, 2),
        "packed": operand(packed_bytes, 1),
        "batch": batch,
        "width": width,
        "pads_left": pads_left,
        "restores": restores,
    }
    run_rows("padding", "float32", padded.device, batch * length * width, arguments)


def _as_bytes(view: View, shape: tuple[int, ...]) -> View:
    rows = reshaped(view, shape)
    size = numpy_dtype(view.dtype).itemsize
    rows = rows if rows.strides[-1] == 1 else copied(rows)
    strides = (*(stride * size for stride in rows.strides[:-1]), 1)
    return View.of(
        rows, rows.pointer, (*shape[:-1], shape[-1] * size), strides, "int8", rows.device
    )
