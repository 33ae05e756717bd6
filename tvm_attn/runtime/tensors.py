"""One description for NumPy arrays, torch tensors and other DLPack tensors."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_attn.runtime import dlpack

if TYPE_CHECKING:
    from tvm_attn.runtime.device import Device

Ints = tuple[int, ...]

_OVERLAP_EFFORT: Any = 100_000  # steps that NumPy may take to tell interleaved tensors apart
# An array's address is the first field of its C struct. `array.ctypes.data` takes a microsecond.
_DATA_FIELD, _pointer_at = object.__basicsize__, ctypes.c_size_t.from_address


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
        self.shape, self.strides = shape, _taken(shape, strides) if self.device else strides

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
        return 0 in self.shape or _taken(self.shape, self.strides) == dense_strides(self.shape)

    def can_reshape(self, shape: Ints) -> bool:
        return _reshaped(self.shape, self.strides, shape) is not None

    def reshape(self, shape: Ints) -> View:
        strides = _reshaped(self.shape, self.strides, shape)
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
        below, above = _reach(self.shape, self.strides, self.dtype)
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
        self.dtype, self.strides, is_exact = _in_elements(array.dtype, array.strides)
        if not is_exact:  # a field of a packed record: no count of elements describes it
            self.described = array = np.array(array, order="C")
            _, self.strides, _ = _in_elements(array.dtype, array.strides)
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


def describe(name: str, tensor: Any) -> View:
    """The view of the argument called `name`."""
    if isinstance(tensor, np.ndarray):
        return NumpyView(tensor)
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _torch_view()(name, tensor)
    if isinstance(tensor, View):
        return tensor
    if hasattr(tensor, "__dlpack__"):
        kind, index = tensor.__dlpack_device__()
        if kind == dlpack.CUDA:
            from tvm_attn.runtime.cuda_tensors import ForeignView

            return ForeignView(name, tensor, int(index))
        return DLPackView(tensor, dlpack.to_numpy(name, tensor))
    raise TypeError(
        f"{name}: got {type(tensor).__name__}, expected a NumPy array, a torch tensor "
        "or another DLPack tensor"
    )


@functools.cache
def _torch_view() -> Any:
    from tvm_attn.runtime.torch_tensors import TorchView

    return TorchView


@functools.lru_cache
def _in_elements(dtype: np.dtype, strides: tuple[int, ...]) -> tuple[str, tuple[int, ...], bool]:
    """The dtype's name, the strides in elements, and whether those are exact."""
    name, size = dtype.name if dtype.isnative else f"byte-swapped {dtype.name}", dtype.itemsize or 1
    return name, tuple(n // size for n in strides), not any(n % size for n in strides)


@functools.lru_cache
def _taken(shape: Ints, strides: Ints) -> Ints:
    """An axis of size 1 gets the stride 0, or 1 if it is the last."""
    axes = enumerate(zip(shape, strides, strict=True), 1)
    return tuple(stride if size != 1 else int(n == len(shape)) for n, (size, stride) in axes)


@functools.lru_cache
def dense_strides(shape: Ints) -> Ints:
    return _taken(shape, tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))))


@functools.lru_cache
def _reshaped(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    if 0 in shape:
        return dense_strides(new_shape)
    runs: list[tuple[int, int]] = []  # the size and stride of axes that step as one
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            runs.append(
                (size * (runs.pop()[0] if runs and runs[-1][1] == size * stride else 1), stride)
            )
    found = []
    for size in reversed(new_shape):
        left, stride = runs.pop() if size != 1 else (1, 0)
        if left % size:
            return None
        found.append(stride)
        runs += [(left // size, stride * size)] * (left > size)
    return _taken(new_shape, tuple(reversed(found)))


@functools.lru_cache
def _reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> tuple[int, int]:
    size = numpy_dtype(dtype).itemsize
    steps = [(count - 1) * stride * size for count, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), size + sum(step for step in steps if step > 0)


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        try:
            import ml_dtypes
        except ImportError:
            raise TypeError("this call on bfloat16 tensors needs the package ml_dtypes") from None
        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def overlap(first: View, second: View) -> bool:
    """Whether two tensors share an element, or are too entangled to tell."""
    (start, stop), (other_start, other_stop) = first.span(), second.span()
    if (
        (stop <= other_start or other_stop <= start)
        and first.is_original()
        and second.is_original()
    ):
        return False
    try:
        one, other = (x.addresses() if x.device else x.numpy() for x in (first, second))
        return bool(np.shares_memory(one, other, max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True


@functools.lru_cache
def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether some axis steps into the span of the axes with smaller strides."""
    span = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += stride * (size - 1)
    return False
