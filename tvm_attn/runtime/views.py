"""A tensor's memory and the device that it lies on, whichever library owns them."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from tvm_attn.runtime import dlpack, driver
from tvm_attn.runtime.dlpack import Tensor
from tvm_attn.runtime.journal import note_allocation, note_other_work, note_write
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
_DATA_FIELD = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: np.ndarray) -> int:
    return _pointer_at(id(array) + _DATA_FIELD).value


@dataclass(frozen=True)
class Device:
    """A GPU and the stream on which a call runs."""

    gpu: driver.Gpu
    stream: int
    # This makes a dense tensor that is freed in the stream's order.
    allocate: Callable[[Device, tuple[int, ...], str], View] = field(compare=False)
    # This is False if the caller's library does not say which stream it uses.
    is_callers: bool = True
    # The stream's owner is held here, so that the stream stays alive.
    owner: object = field(default=None, compare=False)
    # Kernels that share a status word all stop at the first one's refusal.
    status: View | None = field(default=None, compare=False)

    def __str__(self) -> str:
        name = f"cuda:{self.gpu.index}"
        return f"{name} (stream {self.stream:#x})" if self.stream else name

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
    tensor: Tensor

    @staticmethod
    def of(
        owner: object, pointer: int, shape: Ints, strides: Ints, dtype: str, device: Device | None
    ) -> View:
        view = View()
        view.tensor = owner
        view.pointer = pointer
        view.dtype = dtype
        view.device = device
        view.set_axes(shape, strides)
        return view

    def set_axes(self, shape: Ints, strides: Ints) -> None:
        """On a GPU, the stride of an axis of size 1 is normalised, lest it spoil the alignment."""
        self.shape = shape
        self.strides = taken_strides(shape, strides) if self.device else strides

    def empty(self, shape: Ints, dtype: str) -> View:
        """Returns a new, dense tensor of the same kind."""
        if self.device:
            return self.device.empty(shape, dtype)
        return note_allocation(NumpyView(np.empty(shape, numpy_dtype(dtype))))

    def maker(self) -> tuple[Callable[[], Tensor], Callable[[Tensor], int]]:
        """Returns functions that make a tensor like this new one, and that give its address."""
        return functools.partial(np.empty, self.shape, numpy_dtype(self.dtype)), address_of

    def numpy(self) -> np.ndarray:
        """Returns the same memory as an array. On a GPU it waits, and returns a read-only copy."""
        note_other_work()
        if not self.device or 0 in self.shape:
            return self.addresses()
        start, stop = self.span()
        dtype = numpy_dtype(self.dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        copy = self.device.download(start, stop - start)
        return np.ndarray(self.shape, dtype, copy, self.pointer - start, strides)

    def addresses(self) -> np.ndarray:
        """Returns an array at the addresses that a kernel gets. On a GPU it must never be read."""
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
        """Returns the elements' bits as integers, without those that broadcasting repeats."""
        values = self.numpy()[(..., *(slice(None if stride else 1) for stride in self.strides))]
        return values.view(f"i{values.itemsize}")

    def version(self) -> object:
        """Returns a value that changes whenever the elements do, or None if there is none."""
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
        """Returns the same memory with a new axis of size 1."""
        shape, strides = self.shape, self.strides
        return self.part((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def from_index(self, axis: int, start: int) -> View:
        """Returns the part from `start` on, along one axis."""
        shape = (*self.shape[:axis], self.shape[axis] - start, *self.shape[axis + 1 :])
        return self.part(shape, self.strides, start * self.strides[axis])

    def part(self, shape: Ints, strides: Ints, offset: int = 0) -> View:
        """Returns some of the same memory, as a view that autograd does not track."""
        pointer = self.pointer + offset * numpy_dtype(self.dtype).itemsize
        return View.of(self, pointer, shape, strides, self.dtype, self.device)

    def span(self) -> tuple[int, int]:
        """Returns the addresses between which all elements lie."""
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
        """Draws a seed for dropout, when the caller gave none."""
        return int(np.random.default_rng().integers(2**62))

    def draw_in_graph(self) -> View | None:
        """Returns a seed on the GPU that each replay draws anew, if the tensor's library can."""
        return None

    def mark_written(self) -> None:
        """Tells the tensor's framework that it has changed in place."""
        note_write(self.tensor)


class NumpyView(View):
    """A NumPy array. `described` is what a kernel sees of it, mostly the array itself."""

    __slots__ = ("array", "described")

    def __init__(self, array: np.ndarray) -> None:
        self.tensor = self.array = self.described = array
        self.dtype, self.strides, is_exact = in_elements(array.dtype, array.strides)
        # A field of a packed record has strides that are no whole number of elements.
        if not is_exact:
            self.described = array = np.array(array, order="C")
            _, self.strides, _ = in_elements(array.dtype, array.strides)
        self.pointer = address_of(array)
        self.shape = array.shape
        self.device = None

    def numpy(self) -> np.ndarray:
        note_other_work()
        return self.array

    def is_writable(self) -> bool:
        return self.array.flags.writeable

    def is_original(self) -> bool:
        return self.described is self.array


class DLPackView(NumpyView):
    """A CPU tensor of any library but NumPy and PyTorch."""

    __slots__ = ()

    def __init__(self, tensor: Tensor, array: np.ndarray) -> None:
        super().__init__(array)
        self.tensor = tensor

    def is_exported_copy(self) -> bool:
        return dlpack.exports_a_copy(self.tensor, self.array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        array = dlpack.aligned_empty(shape, numpy_dtype(dtype))
        return DLPackView(array, array)

    def export(self, result: View) -> Tensor:
        """Returns a finished result as a tensor of this one's library."""
        return dlpack.export_like(self.tensor, result.numpy())
