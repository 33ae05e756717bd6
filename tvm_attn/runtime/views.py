"""A tensor's memory and the device that it lies on, whichever library owns them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from tvm_attn.runtime import dlpack, driver
from tvm_attn.runtime.strides import (
    Ints,
    dense_strides,
    in_elements,
    numpy_dtype,
    reach,
    reshaped_strides,
    taken_strides,
)

# An array's address is the first field of its C struct. `array.ctypes.data` takes a microsecond.
_DATA_FIELD, _pointer_at = object.__basicsize__, ctypes.c_size_t.from_address


@dataclass(frozen=True)
class Device:
    """`allocate` makes a dense tensor that is freed in the stream's order. Without `is_callers`,
    the caller's library does not say which stream it uses. Calls that share a `status` stop at the
    first refusal."""

    gpu: driver.Gpu
    stream: int
    allocate: Callable[[Device, tuple[int, ...], str], View] = field(compare=False)
    is_callers: bool = True
    owner: object = field(default=None, compare=False)  # of the stream, which it keeps alive
    status: View | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"cuda:{self.gpu.index}" + f" (stream {self.stream:#x})" * bool(self.stream)

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        return self.allocate(self, shape, dtype)

    @property
    def waits(self) -> bool:
        """Whether a call waits for its kernels, and so can say at once what they refused."""
        is_blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        return not self.is_callers or (is_blocking and not self.is_capturing)

    @property
    def is_capturing(self) -> bool:
        state = ctypes.c_int()
        self.gpu.call("cuStreamIsCapturing", self.stream, ctypes.byref(state))
        return bool(state.value)

    def wait(self) -> None:
        self.gpu.call("cuStreamSynchronize", self.stream)

    def download(self, start: int, size: int) -> bytes:
        copy = ctypes.create_string_buffer(size)
        self.gpu.call("cuMemcpyDtoHAsync_v2", copy, start, size, self.stream)
        self.wait()
        return copy.raw


class View:
    """A tensor's memory. `tensor` is what the caller sees, and keeps the memory alive."""

    __slots__ = ("device", "dtype", "pointer", "shape", "strides", "tensor")
    device: Device | None  # None for the CPU
    dtype: str
    pointer: int
    shape: Ints
    strides: Ints  # in elements
    tensor: Any

    @staticmethod
    def of(
        owner: Any, pointer: int, shape: Ints, strides: Ints, dtype: str, device: Device | None
    ) -> View:
        view = View()
        view.tensor, view.pointer, view.dtype, view.device = owner, pointer, dtype, device
        view.set_axes(shape, strides)
        return view

    def set_axes(self, shape: Ints, strides: Ints) -> None:
        """On a GPU, a stride that is never taken must not spoil the alignment."""
        self.shape, self.strides = shape, taken_strides(shape, strides) if self.device else strides

    def empty(self, shape: Ints, dtype: str) -> View:
        """A new, dense tensor of the same kind."""
        if self.device:
            return self.device.empty(shape, dtype)
        return NumpyView(np.empty(shape, numpy_dtype(dtype)))

    def numpy(self) -> np.ndarray:
        """The same memory as an array. From a GPU it is a read-only copy, which has to wait."""
        if not self.device or 0 in self.shape:
            return self.addresses()
        (start, stop), dtype = self.span(), numpy_dtype(self.dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        copy = self.device.download(start, stop - start)
        return np.ndarray(self.shape, dtype, copy, self.pointer - start, strides)

    def addresses(self) -> np.ndarray:
        """An array at the addresses that a kernel gets. If they are a GPU's, never read it."""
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
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).view(dtype)

    def distinct_bits(self) -> np.ndarray:
        """The elements as integers, less those that broadcasting repeats."""
        values = self.numpy()[(..., *(slice(None if step else 1) for step in self.strides))]
        return values.view(f"i{values.itemsize}")

    def version(self) -> object:
        """What changes whenever the elements do, or None if the tensor's library cannot tell."""
        return None

    def is_dense(self) -> bool:
        return 0 in self.shape or taken_strides(self.shape, self.strides) == dense_strides(
            self.shape
        )

    def can_reshape(self, shape: Ints) -> bool:
        return reshaped_strides(self.shape, self.strides, shape) is not None

    def reshape(self, shape: Ints) -> View:
        strides = reshaped_strides(self.shape, self.strides, shape)
        assert strides is not None
        return self.part(shape, strides)

    def swapaxes(self, first: int, second: int) -> View:
        shape, strides = [*self.shape], [*self.strides]
        for values in (shape, strides):
            values[first], values[second] = values[second], values[first]
        return self.part((*shape,), (*strides,))

    def with_axis(self, axis: int) -> View:
        """The same memory, with a new axis of size 1."""
        shape, strides = self.shape, self.strides
        return self.part((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def from_index(self, axis: int, start: int) -> View:
        shape = (*self.shape[:axis], self.shape[axis] - start, *self.shape[axis + 1 :])
        return self.part(shape, self.strides, start * self.strides[axis])

    def part(self, shape: Ints, strides: Ints, offset: int = 0) -> View:
        """Some of the same memory, which no framework watches."""
        pointer = self.pointer + offset * numpy_dtype(self.dtype).itemsize
        return View.of(self, pointer, shape, strides, self.dtype, self.device)

    def span(self) -> tuple[int, int]:
        """The addresses between which all elements lie."""
        below, above = reach(self.shape, self.strides, self.dtype)
        return self.pointer + below, self.pointer + above

    def is_writable(self) -> bool:
        return True

    def is_original(self) -> bool:
        """Whether `pointer` addresses the caller's memory rather than a copy."""
        return True

    def is_exported_copy(self) -> bool:
        """Whether its library has handed over a copy, so that nothing can write the tensor."""
        return False

    def tracks_gradient(self) -> bool:
        return False

    def draw_seed(self) -> int:
        """For dropout, when the caller gave none."""
        return int(np.random.default_rng().integers(2**62))

    def mark_written(self) -> None:
        """Tell the tensor's framework that it changed in place."""


class NumpyView(View):
    __slots__ = ("array", "described")

    def __init__(self, array: np.ndarray) -> None:
        self.tensor = self.array = self.described = array
        self.dtype, self.strides, is_exact = in_elements(array.dtype, array.strides)
        if not is_exact:  # a field of a packed record: no count of elements describes it
            self.described = array = np.array(array, order="C")
            _, self.strides, _ = in_elements(array.dtype, array.strides)
        self.pointer = _pointer_at(id(array) + _DATA_FIELD).value
        self.shape, self.device = array.shape, None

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

    def is_exported_copy(self) -> bool:
        return dlpack.exports_a_copy(self.tensor, self.array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        array = dlpack.aligned_empty(shape, numpy_dtype(dtype))
        return DLPackView(array, array)

    def export(self, result: View) -> Any:
        """A finished result as a tensor of this one's library."""
        return dlpack.export_like(self.tensor, result.numpy())
