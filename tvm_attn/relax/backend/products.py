"""Lowers a matrix product, which runs in 8 bits if its operands are bytes less a zero point."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tvm_attn.relax.backend.packing import SIGN_BIT
from tvm_attn.relax.backend.tensors import FIRST_ENTRY, Dims, Tensor, Tensors, whole_axis

_BYTES = ("int8", "uint8")


class _Quantized(NamedTuple):
    levels: Tensor  # in 8 bits
    zero: Tensor  # in int32, with a size of 1 along the terms


def product(tensors: Tensors, shape: Dims, dtype: str, x: Tensor, w: Tensor) -> Tensor:
    full = list(shape)
    if len(w.shape) == 1:
        w = tensors.reshape(w, (*w.shape, 1))
        full = [*full, 1]
    if len(x.shape) == 1:
        x = tensors.reshape(x, (1, *x.shape))
        full = [*full[:-1], 1, full[-1]]
    problem = f"cannot multiply {list(x.shape)} by {list(w.shape)}"
    tensors.plan.require_equal(x.shape[-1], w.shape[-2], problem)
    w = _unrepeated(w)
    if dtype == "int32":
        left, right = _quantized(tensors, x, -1), _quantized(tensors, w, -2)
        if left and right:
            return tensors.reshape(_in_bytes(tensors, tuple(full), left, right), shape)
    w = w if _is_matrix(w) else tensors.astype(w, dtype)
    return tensors.reshape(_plain(tensors, tuple(full), dtype, tensors.astype(x, dtype), w), shape)


def _is_matrix(w: Tensor) -> bool:
    return w.op == "constant" and len(w.shape) == 2


def _unrepeated(w: Tensor) -> Tensor:
    """PyTorch's export repeats a weight along the batch, and it would then not be packed."""
    rank = len(w.shape)
    is_repeated = w.op == "view" and w.attrs == (whole_axis(rank - 2), whole_axis(rank - 1))
    return w.inputs[0] if is_repeated and w.inputs[0].shape == w.shape[-2:] else w


def _plain(tensors: Tensors, shape: Dims, dtype: str, x: Tensor, w: Tensor) -> Tensor:
    x = tensors.broadcast(x, (*shape[:-1], x.shape[-1]))
    is_packed = _is_matrix(w)
    if not is_packed:
        w = tensors.broadcast(w, (*shape[:-2], *w.shape[-2:]))
    return tensors.make("product", dtype, shape, [x, w], (is_packed,))


def _quantized(tensors: Tensors, x: Tensor, terms: int) -> _Quantized | None:
    """Sees through `astype(levels) - zero`, unless the zero point varies along the axis `terms`."""
    terms %= len(x.shape)
    narrow = tuple(1 if n == terms else size for n, size in enumerate(x.shape))
    zero = tensors.number(0, "int32", narrow)
    if (x.op, x.dtype) == ("subtract", "int32"):
        x, zero = x.inputs
        is_spread = zero.op == "view" and all(axis != terms for axis, _, _ in zero.attrs)
        if zero.op != "number" and not is_spread:
            return None
        axes = [FIRST_ENTRY if n == terms else whole_axis(n) for n in range(len(narrow))]
        zero = tensors.view(zero, narrow, axes)
    levels = x.inputs[0] if (x.op, x.dtype) == ("astype", "int32") else x
    return _Quantized(levels, zero) if levels.dtype in _BYTES else None


def _in_bytes(tensors: Tensors, shape: Dims, x: _Quantized, w: _Quantized) -> Tensor:
    """The kernel multiplies int8 by uint8, and the zero points come off its sums afterwards:

    sum((x - a) * (w - b)) = sum(x * w) - b * sum(x) - a * sum(w - b)
    """

    def apply(op: str, left: Tensor, right: Tensor | int, dims: Dims | None = None) -> Tensor:
        other = tensors.number(right, "int32", ()) if isinstance(right, int) else right
        return tensors.elementwise(op, [left, other], dims)

    def shifted(levels: Tensor, shift: int, dtype: str) -> Tensor:
        moved = apply("add", tensors.astype(levels, "int32"), shift)
        return tensors.astype(moved, dtype) if shift else levels

    x_shift = 0 if x.levels.dtype == "int8" else -SIGN_BIT
    w_shift = 0 if w.levels.dtype == "uint8" else SIGN_BIT
    signed = shifted(x.levels, x_shift, "int8")
    unsigned = w.levels if _is_matrix(w.levels) else shifted(w.levels, w_shift, "uint8")
    if _is_matrix(w.levels):  # Packing shifts these levels.
        w_sums = tensors.constant(w.levels.content.sum(0, np.int32, keepdims=True))
    else:
        w_sums = tensors.reduce("sum", tensors.astype(w.levels, "int32"), [len(w.zero.shape) - 2])
    terms = tensors.astype(tensors.size(x.levels.shape[-1]), "int32")
    w_sums = apply("subtract", w_sums, apply("multiply", w.zero, terms))
    x_sums = tensors.reduce("sum", tensors.astype(signed, "int32"), [len(signed.shape) - 1])
    total = _plain(tensors, shape, "int32", signed, unsigned)
    total = apply(
        "subtract", total, apply("multiply", x_sums, apply("add", w.zero, w_shift), shape)
    )
    return apply("subtract", total, apply("multiply", w_sums, apply("add", x.zero, x_shift), shape))
