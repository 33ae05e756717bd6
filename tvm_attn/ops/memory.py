"""Copies and new tensors, on the CPU or a GPU. None of these waits for the GPU."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from array import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tvm_attn.ops.lookup import find_kernel
from tvm_attn.parameters import ALIGNMENT, COPY_AXES, TYPE_CODES, UPLOAD_WORDS
from tvm_attn.runtime.calling import Arguments, NamedKernel
from tvm_attn.runtime.device import Device, raise_reported
from tvm_attn.runtime.journal import note_launch
from tvm_attn.runtime.tensors import Ints, NumpyView, View, numpy_dtype
from tvm_attn.spec import NO_DIMS
from tvm_attn.tracing.trace import CAPTURED

_WORDS = struct.Struct(f"{UPLOAD_WORDS}q")


def device_of(inputs: Mapping[str, View]) -> Device | None:
    """Returns the GPU that all these are on, or None for the CPU, and raises if they differ.

    Only a tensor that a mod captures may be on the CPU beside a GPU's. Every call comes here before
    it writes, so this is also where an earlier call's refusal on the GPU is raised.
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
    """Whether a kernel can read the last axis in place.

    On a GPU, rows whose size is a multiple of 16 bytes also have to be aligned to that.
    """
    if not view.device:
        return view.strides[-1] == 1 or view.shape[-1] == 1
    size = numpy_dtype(view.dtype).itemsize
    if view.strides[-1] != 1:
        return False
    if view.shape[-1] * size % ALIGNMENT:
        return True
    offsets = [view.pointer, *(stride * size for stride in view.strides[:-1])]
    return all(x >= 0 and x % ALIGNMENT == 0 for x in offsets)


def dense_rows(view: View) -> View:
    return view if has_dense_rows(view) else copied(view)


def dense(view: View) -> View:
    return view if view.is_dense() else copied(view)


def copied(view: View, dtype: str | None = None) -> View:
    """Returns a dense copy. On a GPU, the only `dtype` that it converts to is float64."""
    copy = View.empty(view, view.shape, dtype or view.dtype)
    copy_into(copy, view)
    return copy


def reshaped(view: View, shape: tuple[int, ...]) -> View:
    """Returns the tensor in a new shape, and copies it only if its strides allow nothing else."""
    return (view if view.can_reshape(shape) else copied(view)).reshape(shape)


def copy_into(target: View, source: View) -> None:
    """Copies the memory that a kernel sees of `source` into `target`, which has the same shape."""
    if not (device := target.device):
        target.numpy()[...] = source.addresses()
        return
    kernel = find_kernel(
        "copy", "float32", NO_DIMS, mask=None, softcap=False, target=device.gpu.target
    )
    # The kernel loops over the COPY_AXES largest axes, and this function over any others.
    axes = sorted(map(_Axis, target.shape, source.strides, target.strides))
    axes = [_Axis(size=1)] * COPY_AXES + [axis for axis in axes if axis.size != 1]
    outer = axes[:-COPY_AXES]
    sizes, source_strides, target_strides = zip(*axes[-COPY_AXES:], strict=True)
    for place in itertools.product(*(range(axis.size) for axis in outer)):
        indexed = list(zip(place, outer, strict=True))
        source_offset = sum(index * axis.source_stride for index, axis in indexed)
        target_offset = sum(index * axis.target_stride for index, axis in indexed)
        arguments: Arguments = {
            "sizes": sizes,
            "item_bytes": numpy_dtype(target.dtype).itemsize,
            "x": _copy_operand(source, source_offset, source_strides),
            "out": _copy_operand(target, target_offset, target_strides),
        }
        kernel(device, arguments)


class _Axis(NamedTuple):
    size: int
    source_stride: int = 0
    target_stride: int = 0


def _copy_operand(view: View, offset: int, strides: Ints) -> Ints:
    """A dtype that has no type code is copied as bytes."""
    pointer = view.pointer + offset * numpy_dtype(view.dtype).itemsize
    return (pointer, TYPE_CODES.get(view.dtype, -1), *strides)


def clear(view: View) -> View:
    """Fills a dense tensor with zeros, and returns it."""
    if not view.device:
        view.numpy()[...] = 0
    elif size := math.prod(view.shape) * numpy_dtype(view.dtype).itemsize:
        run = functools.partial(_clear_on, view.device, size)
        address = array("Q", [view.pointer])
        note_launch(run, address, [0])
        run(address)
    return view


def _clear_on(device: Device, size: int, address: array[int]) -> int:
    device.gpu.call("cuMemsetD8Async", address[0], 0, size, device.stream)
    return 0


def placed(values: np.ndarray, device: Device | None) -> View:
    """Returns a view of a NumPy array's values on this device."""
    if not device:
        return NumpyView(values)
    content = values.tobytes()
    memory = device.empty((-(-len(content) // 8),), "int64")
    kernel = _upload_kernel(device)
    for start in range(0, len(content), _WORDS.size):
        part = content[start : start + _WORDS.size]
        words = _WORDS.unpack(part.ljust(_WORDS.size, b"\0"))
        kernel(device, {"out": memory.pointer + start, "count": -(-len(part) // 8), "words": words})
    flat = View.of(memory, memory.pointer, (values.size,), (1,), NumpyView(values).dtype, device)
    return flat.reshape(values.shape)


def counted_seed(like: View) -> View:
    """Returns a random seed on this tensor's GPU, which rises each time that its launch runs."""
    device = like.device
    assert device
    seed = device.empty((1,), "int64")
    words = like.draw_seed(), *[0] * (UPLOAD_WORDS - 1)
    counter = device.gpu.counter_on_device
    _upload_kernel(device)(device, {"out": seed.pointer, "words": words, "counter": counter})
    return seed


def _upload_kernel(device: Device) -> NamedKernel:
    target = device.gpu.target
    return find_kernel("upload", "float32", NO_DIMS, mask=None, softcap=False, target=target)
