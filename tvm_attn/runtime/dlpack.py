"""Converts DLPack tensors to and from NumPy, which takes bfloat16 and float8 only as their bits."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import numpy as np

from tvm_attn.parameters import dlpack_type
from tvm_attn.runtime.strides import BEYOND_NUMPY, numpy_dtype

# A NumPy array, a torch tensor or any DLPack tensor. Results are of the kind that the caller gave,
# and no narrower type would let the caller use them as such.
Tensor: TypeAlias = Any

# DLPack's device types and dtype codes.
_CPU = 1
CUDA = 2
_UINT = 1
_AS_BITS = {dlpack_type(name)[0]: name for name in BEYOND_NUMPY}
# Where fields lie in a DLTensor, and in the capsules that hold one.
_DEVICE_OFFSET = 8
_DTYPE_CODE_OFFSET = 20
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_FLAGS_OFFSET = 24
_IS_COPIED = 2  # a bit of the flags
_ALIGNMENT = 64  # TVM and JAX refuse or copy tensors that have less. Compiled models need it too

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports `tensor` as being on `device`, with any dtype code among `old` replaced by `new`."""

    def __init__(
        self,
        tensor: Tensor,
        old: Container[int],
        new: int,
        device: tuple[int, int] = (_CPU, 0),
        stream: int | None = None,
    ) -> None:
        self.tensor = tensor
        self.old = old
        self.new = new
        self.device = device
        self.stream = stream
        self.replaced: int | None = None
        self.is_copy = False  # This is set if the producer says that it has exported a copy.

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, **options: object) -> Any:
        options = {name: x for name, x in options.items() if name not in ("stream", "dl_device")}
        if self.stream:
            options["stream"] = self.stream
        capsule = self._export(options)
        name = _capsule_name(capsule)
        if name == b"dltensor_versioned":
            flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, name) + _FLAGS_OFFSET)
            self.is_copy |= bool(flags.value & _IS_COPIED)
        tensor = _capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name]
        (ctypes.c_int32 * 2).from_address(tensor + _DEVICE_OFFSET)[:] = [*self.device]
        code = ctypes.c_uint8.from_address(tensor + _DTYPE_CODE_OFFSET)
        if code.value in self.old:
            self.replaced = code.value
            code.value = self.new
        return capsule

    def _export(self, options: dict[str, object]) -> object:
        """Asks for the tensor's own memory first, where the choice is left to the producer."""
        if options.get("copy", True) is None:
            try:
                return self.tensor.__dlpack__(**options | {"copy": False})
            except NotImplementedError:  # This producer has no `copy` option.
                pass
            except (BufferError, ValueError, RuntimeError):
                self.is_copy = True
        return self.tensor.__dlpack__(**options)


def to_numpy(name: str, tensor: Tensor) -> np.ndarray:
    device = int(tensor.__dlpack_device__()[0])
    if device != _CPU:
        raise ValueError(
            f"{name}: got a tensor on DLPack device type {device}, expected the CPU or CUDA"
        )
    return addresses_of(name, tensor)


def addresses_of(name: str, tensor: Tensor, stream: int | None = None) -> np.ndarray:
    """Returns an array at the tensor's addresses, even on a GPU, where `stream` waits for it."""
    source = _Relabelled(tensor, _AS_BITS, _UINT, stream=stream)
    try:
        array = np.from_dlpack(source)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name}: expected a tensor that DLPack can export, but: {error}") from None
    return array if source.replaced is None else array.view(numpy_dtype(_AS_BITS[source.replaced]))


def exports_a_copy(tensor: Tensor, held: np.ndarray, stream: int | None = None) -> bool:
    """Whether `held`, an earlier export that is still alive, is a copy of the tensor.

    A producer that copies without saying so is found out, because a second export then has another
    address.
    """
    source = _Relabelled(tensor, _AS_BITS, _UINT, stream=stream)
    again = np.from_dlpack(source)
    return held.size > 0 and (source.is_copy or again.ctypes.data != held.ctypes.data)


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def libraries_of(tensor: Tensor) -> list[Any]:
    """Returns the modules that may hold the tensor's functions, the likeliest first."""
    if hasattr(tensor, "__array_namespace__"):
        return [tensor.__array_namespace__()]
    path = type(tensor).__module__.split(".")
    return [sys.modules.get(".".join(path[:n])) for n in range(len(path), 0, -1)]


def export_like(model: Tensor, array: np.ndarray, device: tuple[int, int] = (_CPU, 0)) -> Tensor:
    """Returns `array` as a tensor of `model`'s library.

    If that library has no `from_dlpack`, the result stays an array, or on a GPU is a bare DLPack
    tensor.
    """
    exported: np.ndarray | _Relabelled = array
    if array.dtype.name in BEYOND_NUMPY:
        code, _ = dlpack_type(array.dtype.name)
        exported = _Relabelled(array.view(f"u{array.itemsize}"), [_UINT], code, device)
    elif device[0] != _CPU:
        exported = _Relabelled(array, [], _UINT, device)
    for library in libraries_of(model):
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(exported)
    return array if device[0] == _CPU else exported
