"""The products of a linear layer and of its gradients."""

from __future__ import annotations

import math

import numpy as np

from tvm_attn.ops.arguments import operand
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import copied, dense_rows, device_of, placed, reshaped
from tvm_attn.ops.results import write_back
from tvm_attn.parameters import SERIAL_WORK
from tvm_attn.runtime.tensors import View, numpy_dtype
from tvm_attn.spec import LINEAR_DIMS, real_of


def project(x: View, w: View, bias: View | None, model: View) -> View:
    """Returns `x w^T + bias`, as a tensor of `model`'s kind."""
    device_of({"x": x, "a weight": w, "a bias": bias or w})
    result = model.empty((*x.shape[:-1], w.shape[0]), x.dtype)
    _multiply(_flat(x), w, _flat(result), bias)
    return result


def add_input_gradient(dy: View, w: View, dx: View, accumulates: bool = True) -> None:
    _multiply(_flat(dy), w.swapaxes(0, 1), _flat(dx), accumulates=accumulates)


def add_weight_gradients(dy: View, x: View, dw: View | None, db: View | None) -> None:
    dy_by_channel = _flat(dy).swapaxes(0, 1)
    if dw:
        _multiply(dy_by_channel, _flat(x).swapaxes(0, 1), dw, accumulates=True)
    if db:
        one = placed(np.ones(1, numpy_dtype(dy.dtype)), dy.device)
        ones = one.part((1, dy_by_channel.shape[1]), (0, 0))
        _multiply(ones, dy_by_channel, db.with_axis(0), accumulates=True)
        write_back(db, db)


def _flat(view: View) -> View:
    return reshaped(view, (math.prod(view.shape[:-1]), view.shape[-1]))


def _multiply(
    x: View, w: View, out: View, bias: View | None = None, accumulates: bool = False
) -> None:
    if 0 in out.shape:
        return
    x, w = (a if _has_dense_axis(a) else copied(a) for a in (x, w))
    written = out if out.strides[1] == 1 else copied(out)
    bias = bias and dense_rows(bias)
    arguments = {
        "x": operand(x, 2),
        "w": operand(w, 2),
        "out": operand(written, 1),
        "bias": operand(bias, 0),
        "rows": out.shape[0],
        "columns": out.shape[1],
        "terms": x.shape[1],
        "accumulates": accumulates,
    }
    kernel = find_kernel(
        "linear",
        real_of(out.dtype),
        LINEAR_DIMS,
        mask=None,
        softcap=False,
        target=target_of(out.device),
    )
    kernel(workers(out.device, math.prod(out.shape) * x.shape[1] > SERIAL_WORK), arguments)
    write_back(out, written)


def _has_dense_axis(view: View) -> bool:
    return 1 in view.strides or view.shape[0] == 1
