"""Views of CUDA tensors that come through DLPack, and the memory for their results."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress

from tvm_attn.runtime import dlpack, driver
from tvm_attn.runtime.dlpack import Tensor
from tvm_attn.runtime.strides import dense_strides, numpy_dtype
from tvm_attn.runtime.views import Device, NumpyView, View

_LEGACY_STREAM = 1  # DLPack's name for stream 0
_unfreed: list[tuple[Device, int]] = []


class _Memory:
    """Memory on a GPU, which is freed in the stream's order when the last view of it is gone."""

    def __init__(self, device: Device, size: int) -> None:
        gpu = device.gpu
        self.pointer = gpu.ask("cuMemAllocFromPoolAsync", max(size, 1), gpu.pool, device.stream)
        weakref.finalize(self, _free, device, self.pointer, device.is_capturing).atexit = False


def _free(device: Device, pointer: int, is_in_graph: bool) -> None:
    """A graph cannot free memory from before its capture, so that is put off until it ends."""
    if not is_in_graph and device.is_capturing:
        _unfreed.append((device, pointer))
        return
    device.gpu.call("cuMemFreeAsync", pointer, device.stream)
    if is_in_graph:
        return
    for _ in range(len(_unfreed)):
        with suppress(IndexError):  # another thread has taken it
            _free(*_unfreed.pop(0), is_in_graph=False)


def allocate(device: Device, shape: tuple[int, ...], dtype: str) -> View:
    memory = _Memory(device, math.prod(shape) * numpy_dtype(dtype).itemsize)
    return View.of(memory, memory.pointer, shape, dense_strides(shape), dtype, device)


class ForeignView(View):
    """A CUDA tensor of any library but PyTorch."""

    __slots__ = ("_held",)

    def __init__(self, name: str, tensor: Tensor, index: int) -> None:
        # DLPack cannot name the current stream, so this asks for it as CuPy's API does.
        modules = (getattr(library, "cuda", None) for library in dlpack.libraries_of(tensor))
        current = next(
            filter(None, (getattr(x, "get_current_stream", None) for x in modules)), None
        )
        owner = current() if current else None
        stream = owner.ptr if owner is not None else 0
        self.device = Device(driver.gpu(index), stream, allocate, bool(current), owner)
        self._held = held = dlpack.addresses_of(name, tensor, stream or _LEGACY_STREAM)
        if any(x % held.itemsize for x in (held.ctypes.data, *held.strides)):
            raise ValueError(
                f"{name}: got a CUDA tensor at an odd address, expected aligned elements"
            )
        described = NumpyView(held)
        self.tensor = tensor
        self.pointer = described.pointer
        self.dtype = described.dtype
        self.set_axes(described.shape, described.strides)

    def is_writable(self) -> bool:
        return self._held.flags.writeable

    def is_exported_copy(self) -> bool:
        assert self.device
        return dlpack.exports_a_copy(self.tensor, self._held, self.device.stream or _LEGACY_STREAM)

    def export(self, result: View) -> Tensor:
        """Returns a finished result as a tensor of this one's library."""
        assert self.device
        if self.device.is_capturing:  # its memory would be the graph's
            raise ValueError("out: got None while a graph is captured, expected a tensor of yours")
        return dlpack.export_like(
            self.tensor, result.addresses(), (dlpack.CUDA, self.device.gpu.index)
        )
