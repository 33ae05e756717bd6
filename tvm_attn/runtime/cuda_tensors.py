"""Views of CUDA tensors that come through DLPack, and the memory for their results."""

from __future__ import annotations

import math
import weakref
from typing import Any

from tvm_attn.runtime import dlpack, driver
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import NumpyView, View, dense_strides, numpy_dtype

_LEGACY_STREAM = 1  # DLPack's name for stream 0


class _Memory:
    def __init__(self, device: Device, size: int) -> None:
        self.pointer = device.gpu.ask("cuMemAllocAsync", max(size, 1), device.stream)
        free = weakref.finalize(
            self, device.gpu.call, "cuMemFreeAsync", self.pointer, device.stream
        )
        free.atexit = False


def allocate(device: Device, shape: tuple[int, ...], dtype: str) -> View:
    memory = _Memory(device, math.prod(shape) * numpy_dtype(dtype).itemsize)
    return View.of(memory, memory.pointer, shape, dense_strides(shape), dtype, device)


class ForeignView(View):
    __slots__ = ("_held",)

    def __init__(self, name: str, tensor: Any, index: int) -> None:
        # CuPy's way to name its stream. DLPack has none.
        modules = (getattr(library, "cuda", None) for library in dlpack.libraries_of(tensor))
        current = next(
            filter(None, (getattr(x, "get_current_stream", None) for x in modules)), None
        )
        stream = current().ptr if current else 0
        self.device = Device(driver.gpu(index), stream, allocate, is_callers=bool(current))
        self._held = held = dlpack.addresses_of(name, tensor, stream or _LEGACY_STREAM)
        if any(step % held.itemsize for step in (held.ctypes.data, *held.strides)):
            raise ValueError(
                f"{name}: got a CUDA tensor at an odd address, expected aligned elements"
            )
        described = NumpyView(held)
        self.tensor, self.pointer, self.dtype = tensor, described.pointer, described.dtype
        self.set_axes(described.shape, described.strides)

    def is_writable(self) -> bool:
        return self._held.flags.writeable

    def export(self, result: View) -> Any:
        assert self.device
        return dlpack.export_like(
            self.tensor, result.addresses(), (dlpack.CUDA, self.device.gpu.index)
        )
