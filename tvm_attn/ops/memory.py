"""Copies and new tensors, on the CPU or a GPU. None of these waits for the GPU."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Mapping

import numpy as np

from tvm_attn.ops.lookup import find_kernel
from tvm_attn.parameters import ALIGNMENT, COPY_AXES, TYPE_CODES, UPLOAD_WORDS
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.device import Device, raise_reported
from tvm_attn.runtime.tensors import NumpyView, View, numpy_dtype
from tvm_attn.tracing.trace import CAPTURED

_WORDS = struct.Struct(f"{UPLOAD_WORDS}q")


def device_of(inputs: Mapping[str, View]) -> Device | None:
    """The one of all these, or None for the CPU. A mod may capture tensors of the CPU anywhere.

    Every call asks before it writes, and so this is where an earlier one's refusal is raised.
    """
    views = iter(inputs.values())
    first = next(views)
    device = first.device
    for view in views:
        if view.device is not device and view.device != device:
            name = next(name for name, one in inputs.items() if one is view)
            if view.device or CAPTURED not in name:
                require_device(name, view, next(iter(inputs)), device)
    if device and first.dtype == "float64":
        raise TypeError(
            f"{next(iter(inputs))}: got float64 on {device}, expected it on the CPU only"
        )
    if device:
        raise_reported(device.gpu)
    return device


def require_device(name: str, view: View, other: str, device: Device | None) -> None:
    if view.device != device:
        got, expected = (x or "the CPU" for x in (view.device, device))
        raise ValueError(
            f"{name}: got a tensor on {got}, expected one on {expected}, as {other} is"
        )


def has_dense_rows(view: View) -> bool:
    """On a GPU they also have to suit 16-byte loads, if their size does."""
    if not view.device:
        return view.strides[-1] == 1 or view.shape[-1] == 1
    size = numpy_dtype(view.dtype).itemsize
    steps = [view.pointer, *(stride * size for stride in view.strides[:-1])]
    is_aligned = view.shape[-1] * size % ALIGNMENT or all(
        x >= 0 and x % ALIGNMENT == 0 for x in steps
    )
    return view.strides[-1] == 1 and bool(is_aligned)


def dense_rows(view: View) -> View:
    return view if has_dense_rows(view) else copied(view)


def dense(view: View) -> View:
    return view if view.is_dense() else copied(view)


def copied(view: View, dtype: str | None = None) -> View:
    """On a GPU the only other `dtype` is float64."""
    copy = View.empty(view, view.shape, dtype or view.dtype)
    copy_into(copy, view)
    return copy


def reshaped(view: View, shape: tuple[int, ...]) -> View:
    """A copy only if the strides allow nothing else."""
    return (view if view.can_reshape(shape) else copied(view)).reshape(shape)


def copy_into(target: View, source: View) -> None:
    """From the memory that a kernel sees of `source`, which has the same shape."""
    if not (device := target.device):
        target.numpy()[...] = source.addresses()
        return
    kernel = find_kernel("copy", "float32", (0, 0), None, False, device.gpu.target)
    axes = [x for x in zip(target.shape, source.strides, target.strides, strict=True) if x[0] != 1]
    axes = [(1, 0, 0)] * COPY_AXES + sorted(axes)
    outer, (sizes, *strides) = axes[:-COPY_AXES], zip(*axes[-COPY_AXES:], strict=True)
    for place in itertools.product(*(range(size) for size, _, _ in outer)):
        arguments: Arguments = {"sizes": sizes, "item_bytes": numpy_dtype(target.dtype).itemsize}
        for n, (name, view) in enumerate((("x", source), ("out", target))):
            offset = sum(index * axis[1 + n] for index, axis in zip(place, outer, strict=True))
            pointer = view.pointer + offset * numpy_dtype(view.dtype).itemsize
            arguments[name] = (pointer, TYPE_CODES.get(view.dtype, -1), *strides[n])
        kernel(device, arguments)


def clear(view: View) -> View:
    """Fill a dense tensor with zeros."""
    if not view.device:
        view.numpy()[...] = 0
    elif size := math.prod(view.shape) * numpy_dtype(view.dtype).itemsize:
        view.device.gpu.call("cuMemsetD8Async", view.pointer, 0, size, view.device.stream)
    return view


def placed(array: np.ndarray, device: Device | None) -> View:
    """An array of the host's, on this device."""
    if not device:
        return NumpyView(array)
    content, described = array.tobytes(), NumpyView(array)
    memory = device.empty((-(-len(content) // 8),), "int64")
    kernel = find_kernel("upload", "float32", (0, 0), None, False, device.gpu.target)
    for start in range(0, len(content), _WORDS.size):
        part = content[start : start + _WORDS.size]
        words = _WORDS.unpack(part.ljust(_WORDS.size, b"\0"))
        kernel(device, {"out": memory.pointer + start, "count": -(-len(part) // 8), "words": words})
    return View.of(memory, memory.pointer, (array.size,), (1,), described.dtype, device).reshape(
        array.shape
    )
