"""NVIDIA's driver, called through ctypes. It is loaded when the first CUDA tensor arrives."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable

from tvm_attn.native import cuda_api
from tvm_attn.native.cuda_api import Cu
from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime.cpu import Target

_CTYPES = {
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "uint8_t": ctypes.c_uint8,
    "uint64_t": ctypes.c_uint64,
}
_lock = threading.Lock()
opened: dict[int, Gpu] = {}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(cuda_api.LIBRARY)
    except OSError as error:
        raise RuntimeError(f"CUDA needs NVIDIA's driver, but: {error}") from None
    if code := library.cuInit(0):
        raise RuntimeError(f"CUDA found no usable GPU (the driver's error {code})")
    return library


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = _library()[name]
    c_types = [x for x in cuda_api.FUNCTIONS[name].split(", ") if x != "void"]
    function.argtypes = [ctypes.c_void_p if "*" in x else _CTYPES[x] for x in c_types]
    return function


def error_for(code: int) -> Exception:
    text = ctypes.c_char_p()
    _function("cuGetErrorString")(code, ctypes.byref(text))
    message = f"CUDA error {code}: {(text.value or b'unknown').decode()}"
    if code in cuda_api.LOADING_ERRORS:
        message += f": {cuda_api.OLD_DRIVER}"
    return MemoryError(message) if code == Cu.ERROR_OUT_OF_MEMORY else RuntimeError(message)


def _call(name: str, *arguments: object) -> None:
    if code := _function(name)(*arguments):
        raise error_for(code)


def _ask(name: str, *arguments: object) -> int:
    """Returns the result that a function gives through its first parameter."""
    result = ctypes.c_uint64()
    _call(name, ctypes.byref(result), *arguments)
    return result.value


class Gpu:
    """One GPU, with its primary context.

    `reports` is host memory that the GPU can write. It has a word for each operator, in which a
    kernel reports that it has refused its input. The counter after them, which starts anywhere,
    gives each replay of a graph another seed.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        handle = _ask("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), handle)
        self.name = name.value.decode()
        major = _ask("cuDeviceGetAttribute", Cu.DEVICE_COMPUTE_CAPABILITY_MAJOR, handle)
        if major < 8:
            raise ValueError(f"got a tensor on the {self.name}, expected a GPU of sm80 or later")
        self.target = Target("cuda-sm90" if major == 9 else "cuda-sm80")
        self._context = _ask("cuDevicePrimaryCtxRetain", handle)
        flags = Cu.HOST_ALLOC_PORTABLE | Cu.HOST_ALLOC_DEVICE_MAP
        start = self.ask("cuMemHostAlloc", 8 * len(PARAMETERS) + 8, flags)
        self.reports = (ctypes.c_int64 * len(PARAMETERS)).from_address(start)
        self.reports[:] = [0] * len(PARAMETERS)
        self.reports_on_device = self.ask("cuMemHostGetDevicePointer_v2", start, 0)
        self.counter_on_device = self.reports_on_device + 8 * len(PARAMETERS)

    @functools.cached_property
    def pool(self) -> int:
        """A memory pool of our own, which keeps its memory between calls."""
        properties = (ctypes.c_int32 * cuda_api.POOL_PROPERTY_WORDS)(
            Cu.ALLOCATION_PINNED, Cu.HANDLE_TYPE_NONE, Cu.LOCATION_DEVICE, self.index
        )
        pool = self.ask("cuMemPoolCreate", properties)
        kept_bytes = ctypes.byref(ctypes.c_uint64(cuda_api.POOL_KEPT_BYTES))
        self.call("cuMemPoolSetAttribute", pool, Cu.POOL_RELEASE_THRESHOLD, kept_bytes)
        return pool

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function of the driver in this GPU's context."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call(name, *arguments)
        finally:
            _ask("cuCtxPopCurrent_v2")

    def ask(self, name: str, *arguments: object) -> int:
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value


def count_gpus() -> int:
    return _ask("cuDeviceGetCount")


def gpu(index: int) -> Gpu:
    if index not in opened:
        with _lock:
            opened[index] = opened.get(index) or Gpu(index)
    return opened[index]
