"""DLPack tensors to and from NumPy. NumPy refuses bfloat16, so that passes as uint16."""

from __future__ import annotations

import ctypes
import math
import sys
from typing import Any

import numpy as np

_CPU = 1
_UINT, _BFLOAT = 1, 4
_DTYPE_CODE_OFFSET = 20  # in a DLTensor
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_ALIGNMENT = 64  # TVM and JAX refuse or copy tensors that have less

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports `tensor`, with the dtype code `old` replaced by `new`."""

    def __init__(self, tensor: Any, old: int, new: int) -> None:
        self.tensor, self.old, self.new = tensor, old, new
        self.changed = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        tensor = _capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name]
        code = ctypes.c_uint8.from_address(tensor + _DTYPE_CODE_OFFSET)
        if code.value == self.old:
            code.value, self.changed = self.new, True
        return capsule


def to_numpy(name: str, tensor: Any) -> np.ndarray:
    device = int(tensor.__dlpack_device__()[0])
    if device != _CPU:
        raise ValueError(f"{name}: got a tensor on DLPack device type {device}, expected the CPU")
    source = _Relabelled(tensor, _BFLOAT, _UINT)
    try:
        array = np.from_dlpack(source)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name}: expected a tensor that DLPack can export, but: {error}") from None
    if source.changed:
        import ml_dtypes

        return array.view(ml_dtypes.bfloat16)
    return array


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def export_like(model: Any, array: np.ndarray) -> Any:
    """`array` as a tensor of `model`'s library, or as it is if that has no `from_dlpack`."""
    if hasattr(model, "__array_namespace__"):
        libraries = [model.__array_namespace__()]
    else:
        path = type(model).__module__.split(".")
        libraries = [sys.modules.get(".".join(path[:n])) for n in range(len(path), 0, -1)]
    for library in libraries:
        if hasattr(library, "from_dlpack"):
            if array.dtype.name == "bfloat16":
                return library.from_dlpack(_Relabelled(array.view(np.uint16), _UINT, _BFLOAT))
            return library.from_dlpack(array)
    return array
