"""The products of a linear layer and of its gradients."""

from __future__ import annotations

import math

import numpy as np

from tvm_attn.ops.arguments import operand
from tvm_attn.ops.call import SERIAL_WORK
from tvm_attn.ops.lookup import find_kernel
from tvm_attn.runtime.cpu import current_target
from tvm_attn.runtime.tensors import NumpyView, View
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.spec import LINEAR_DIMS, real_of


def project(x: View, w: View, bias: View | None, model: View) -> View:
    """`x w^T + bias`, as a tensor of `model`'s kind."""
    result = model.empty((*x.shape[:-1], w.shape[0]), x.dtype)
    _multiply(_flat(x), w.numpy(), _flat(result), bias)
    return result


def add_input_gradient(dy: View, w: View, dx: View, accumulates: bool = True) -> None:
    _multiply(_flat(dy), w.numpy().T, _flat(dx), accumulates=accumulates)


def add_weight_gradients(dy: View, x: View, dw: View | None, db: View | None) -> None:
    dy_by_channel = _flat(dy).T
    if dw:
        _multiply(dy_by_channel, _flat(x).T, dw.numpy(), accumulates=True)
    if db:
        ones = np.ones((1, dy_by_channel.shape[1]), dy_by_channel.dtype)
        _multiply(ones, dy_by_channel, db.numpy()[None], accumulates=True)


def _flat(view: View) -> np.ndarray:
    return view.numpy().reshape(math.prod(view.shape[:-1]), view.shape[-1])


def _multiply(
    x: np.ndarray,
    w: np.ndarray,
    out: np.ndarray,
    bias: View | None = None,
    accumulates: bool = False,
) -> None:
    if not out.size:
        return
    inputs = [NumpyView(a if a.itemsize in a.strides else a.copy()) for a in (x, w)]
    target = NumpyView(out)
    written = target if target.strides[1] == 1 and target.is_original() else NumpyView(out.copy())
    bias = bias and bias.with_dense_rows()
    values = (*operand(inputs[0], 2), *operand(inputs[1], 2), *operand(written, 1))
    values += (*operand(bias, 0), *out.shape, x.shape[1], accumulates)
    kernel = find_kernel(
        "linear", real_of(target.dtype), LINEAR_DIMS, None, False, current_target()
    )
    kernel(get_num_threads() if out.size * x.shape[1] > SERIAL_WORK else 1, values)
    if written is not target:
        out[...] = written.numpy()
