"""The least of a CUDA array library: DLPack, a current stream as CuPy names it, and copies."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tvm_attn.runtime import dlpack, driver
from tvm_attn.runtime.cuda_tensors import allocate
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import NumpyView, View, describe

stream = SimpleNamespace(ptr=0)
cuda = SimpleNamespace(get_current_stream=lambda: stream)
_SPARSE_BYTES = 2**26


def device():
    return Device(driver.gpu(0), stream.ptr, allocate)


class Array:
    def __init__(self, view, is_writable=True):
        self.view, self.is_writable, self.shape = view, is_writable, view.shape

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, **options):
        addresses = self.view.addresses()
        addresses.flags.writeable = self.is_writable
        return dlpack.export_like(None, addresses, self.__dlpack_device__()).__dlpack__(**options)

    def reshape(self, shape):
        return Array(self.view.reshape(shape))

    def __getitem__(self, index):
        return Array(_like(self.view.addresses()[index], self.view, 0))

    def get(self):
        return self.view.numpy().copy()

    def set(self, values):
        _transfer(
            "cuMemcpyHtoDAsync_v2", np.ascontiguousarray(values, self.view.dtype), self.view.pointer
        )


def from_dlpack(tensor):
    view = describe("tensor", tensor)
    view.device = device()
    return Array(view)


def asarray(array):
    (placed,) = mirrored([array])
    return placed


def in_place(array):
    """Passes the host's memory for the GPU's, which only the emulator can follow."""
    return Array(_like(array, device().empty((1,), "uint8"), 0))


def mirrored(arrays):
    """Copies with the same strides, overlaps and places within a page, and so next to the same
    guard pages."""
    spans, page = [], mmap.PAGESIZE
    for start, stop in sorted(byte_bounds(x) if x.size else (x.ctypes.data,) * 2 for x in arrays):
        if spans and start < spans[-1][1]:
            start, stop = spans[-1][0], max(spans.pop()[1], stop)
        spans.append((start, stop))
    rooms = {}
    for start, stop in spans:
        first = start // page * page
        rooms[start] = (
            first,
            device().empty((-(-(stop + (stop == start) - first) // page) * page,), "uint8"),
        )
    copies = []
    for array in arrays:
        first, room = rooms[max(start for start in rooms if start <= array.ctypes.data)]
        copies.append(Array(_like(array, room, room.pointer - first), array.flags.writeable))
        _transfer("cuMemcpyHtoDAsync_v2", array, copies[-1].view.pointer)
    return copies


def read_back(array, copy):
    _transfer("cuMemcpyDtoHAsync_v2", array, copy.view.pointer)
    device().wait()


def _like(array, owner, shift):
    host = NumpyView(array)
    return View.of(owner, host.pointer + shift, host.shape, host.strides, host.dtype, owner.device)


def _transfer(function, array, pointer):
    if not array.size:
        return
    start, stop = byte_bounds(array)
    if stop - start > max(_SPARSE_BYTES, 2 * array.nbytes):
        axis = int(
            np.argmax(
                [abs(step) * (n > 1) for step, n in zip(array.strides, array.shape, strict=True)]
            )
        )
        for n in range(array.shape[axis]):
            _transfer(
                function,
                array[(slice(None),) * axis + (slice(n, n + 1),)],
                pointer + n * array.strides[axis],
            )
        return
    ends = pointer + start - array.ctypes.data, ctypes.c_void_p(start)
    device().gpu.call(
        function, *(ends if "HtoD" in function else ends[::-1]), stop - start, stream.ptr
    )
