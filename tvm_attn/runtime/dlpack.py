"""DLPack tensors to and from NumPy. NumPy refuses bfloat16, so that passes as uint16."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

_CPU, CUDA = 1, 2
_UINT, _BFLOAT = 1, 4
_DEVICE_OFFSET, _DTYPE_CODE_OFFSET = 8, 20  # in a DLTensor
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_FLAGS_OFFSET, _IS_COPIED = 24, 2  # in a versioned capsule
_ALIGNMENT = 64  # TVM and JAX refuse or copy tensors that have less. Compiled models need it too

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports `tensor` as being on `device`, with the dtype code `old` replaced by `new`."""

    def __init__(
        self,
        tensor: Any,
        old: int,
        new: int,
        device: tuple[int, int] = (_CPU, 0),
        stream: int | None = None,
    ) -> None:
        self.tensor, self.old, self.new, self.device, self.stream = tensor, old, new, device, stream
        self.changed = False
        self.is_copy = False  # by the producer's own word

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, **options: Any) -> Any:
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
        if code.value == self.old:
            code.value, self.changed = self.new, True
        return capsule

    def _export(self, options: dict[str, Any]) -> Any:
        """Asks for the tensor's own memory first, where the choice is left to the producer."""
        if options.get("copy", True) is None:
            try:
                return self.tensor.__dlpack__(**options | {"copy": False})
            except NotImplementedError:  # it takes no such wish
                pass
            except (BufferError, ValueError, RuntimeError):
                self.is_copy = True
        return self.tensor.__dlpack__(**options)


def to_numpy(name: str, tensor: Any) -> np.ndarray:
    device = int(tensor.__dlpack_device__()[0])
    if device != _CPU:
        raise ValueError(
            f"{name}: got a tensor on DLPack device type {device}, expected the CPU or CUDA"
        )
    return addresses_of(name, tensor)


def addresses_of(name: str, tensor: Any, stream: int | None = None) -> np.ndarray:
    """An array at the tensor's addresses, even on a GPU, where `stream` will wait for it."""
    source = _Relabelled(tensor, _BFLOAT, _UINT, stream=stream)
    try:
        array = np.from_dlpack(source)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name}: expected a tensor that DLPack can export, but: {error}") from None
    if source.changed:
        import ml_dtypes

        return array.view(ml_dtypes.bfloat16)
    return array


def exports_a_copy(tensor: Any, held: np.ndarray, stream: int | None = None) -> bool:
    """Whether `held`, an earlier export that is still alive, is not the tensor's own memory.

    A producer that copies without saying so gives itself away by a second address.
    """
    source = _Relabelled(tensor, _BFLOAT, _UINT, stream=stream)
    again = np.from_dlpack(source)
    return held.size > 0 and (source.is_copy or again.ctypes.data != held.ctypes.data)


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def libraries_of(tensor: Any) -> list[Any]:
    """The modules that may hold its functions, the likeliest first."""
    if hasattr(tensor, "__array_namespace__"):
        return [tensor.__array_namespace__()]
    path = type(tensor).__module__.split(".")
    return [sys.modules.get(".".join(path[:n])) for n in range(len(path), 0, -1)]


def export_like(model: Any, array: np.ndarray, device: tuple[int, int] = (_CPU, 0)) -> Any:
    """`array` as a tensor of `model`'s library. If that has no `from_dlpack`, it stays an array, or
    on a GPU a bare DLPack tensor."""
    exported: Any = array
    if array.dtype.name == "bfloat16":
        exported = _Relabelled(array.view(np.uint16), _UINT, _BFLOAT, device)
    elif device[0] != _CPU:
        exported = _Relabelled(array, _UINT, _UINT, device)
    for library in libraries_of(model):
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(exported)
    return array if device[0] == _CPU else exported
