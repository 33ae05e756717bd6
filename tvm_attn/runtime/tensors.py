"""One description for NumPy arrays, torch tensors and other DLPack tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tvm_attn.runtime import dlpack

_OVERLAP_EFFORT = 100_000  # steps that NumPy may take to tell interleaved tensors apart


class View:
    """A tensor's memory. `tensor` is what the caller sees, and keeps the memory alive."""

    __slots__ = ("dtype", "pointer", "shape", "strides", "tensor")
    dtype: str
    pointer: int
    shape: Sequence[int]
    strides: Sequence[int]  # in elements
    tensor: Any

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        """A new, dense tensor of the same kind."""
        return NumpyView(np.empty(shape, numpy_dtype(dtype)))

    def numpy(self) -> np.ndarray:
        """The same memory as an array, valid for as long as this view lives."""
        dtype = numpy_dtype(self.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.pointer, False),
            "shape": tuple(self.shape),
            "strides": tuple(stride * dtype.itemsize for stride in self.strides),
            "typestr": f"u{dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)

    def with_dense_rows(self) -> View:
        """This view, or a copy if its last axis is not dense."""
        if self.strides[-1] == 1 or self.shape[-1] == 1:
            return self
        return NumpyView(np.ascontiguousarray(self.numpy()))

    def is_writable(self) -> bool:
        return True

    def is_original(self) -> bool:
        """Whether `pointer` addresses the caller's memory rather than a copy."""
        return True

    def tracks_gradient(self) -> bool:
        return False

    def mark_written(self) -> None:
        """Tell the tensor's framework that it changed in place."""


class NumpyView(View):
    __slots__ = ("array", "described")

    def __init__(self, array: np.ndarray) -> None:
        self.tensor = self.array = self.described = array
        size = array.itemsize or 1
        strides = []
        for stride in array.strides:
            if stride % size:  # a field of a packed record: no count of elements describes it
                self.described = np.array(array, order="C")
                strides = [stride // size for stride in self.described.strides]
                break
            strides.append(stride // size)
        self.dtype = _dtype_name(array.dtype)
        self.pointer = self.described.ctypes.data
        self.shape = array.shape
        self.strides = strides

    def numpy(self) -> np.ndarray:
        return self.array

    def is_writable(self) -> bool:
        return self.array.flags.writeable

    def is_original(self) -> bool:
        return self.described is self.array


class DLPackView(NumpyView):
    __slots__ = ()

    def __init__(self, tensor: Any, array: np.ndarray) -> None:
        super().__init__(array)
        self.tensor = tensor

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        array = dlpack.aligned_empty(shape, numpy_dtype(dtype))
        return DLPackView(array, array)

    def export(self, result: View) -> Any:
        """A finished result as a tensor of this one's library."""
        return dlpack.export_like(self.tensor, result.numpy())


def describe(name: str, tensor: Any) -> View:
    """The view of the argument called `name`."""
    if isinstance(tensor, np.ndarray):
        return NumpyView(tensor)
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _torch_view()(name, tensor)
    if hasattr(tensor, "__dlpack__"):
        return DLPackView(tensor, dlpack.to_numpy(name, tensor))
    raise TypeError(
        f"{name}: got {type(tensor).__name__}, expected a NumPy array, a torch tensor "
        "or another DLPack tensor"
    )


@functools.cache
def _torch_view() -> Any:
    from tvm_attn.runtime.torch_tensors import TorchView

    return TorchView


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def overlap(first: View, second: View) -> bool:
    """Whether two tensors share an element, or are too entangled to tell."""
    try:
        return bool(np.shares_memory(first.numpy(), second.numpy(), max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    """Whether some axis steps into the span of the axes with smaller strides."""
    span = 1
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in view.shape
        span += stride * (size - 1)
    return False
