"""NVIDIA's driver, through ctypes. Nothing loads it before a CUDA tensor comes."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime.cpu import Target

_OUT_OF_MEMORY = 2
_MAJOR_VERSION, _RELEASE_THRESHOLD = 75, 4
_KEPT_BYTES = 256 << 20
_PORTABLE_AND_MAPPED = 3
_lock = threading.Lock()
opened: dict[int, Gpu] = {}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"CUDA needs NVIDIA's driver, but: {error}") from None
    if code := library.cuInit(0):
        raise RuntimeError(f"CUDA found no usable GPU (the driver's error {code})")
    return library


def error_for(code: int) -> Exception:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(code, ctypes.byref(text))
    message = f"CUDA error {code}: {(text.value or b'unknown').decode()}"
    return MemoryError(message) if code == _OUT_OF_MEMORY else RuntimeError(message)


def _call(name: str, *arguments: Any) -> None:
    words = (ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)
    if code := getattr(_library(), name)(*words):
        raise error_for(code)


def _ask(name: str, *arguments: Any) -> int:
    """For the functions that give their result through their first parameter."""
    result = ctypes.c_uint64()
    _call(name, ctypes.byref(result), *arguments)
    return result.value


class Gpu:
    """`reports` has a word for each kind of kernel, in the host's memory, for it to refuse in."""

    def __init__(self, index: int) -> None:
        self.index, handle = index, _ask("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), handle)
        self.name, major = name.value.decode(), _ask("cuDeviceGetAttribute", _MAJOR_VERSION, handle)
        if major < 8:
            raise ValueError(f"got a tensor on the {self.name}, expected a GPU of sm80 or later")
        self.target = Target("cuda-sm90" if major == 9 else "cuda-sm80")
        self._context = _ask("cuDevicePrimaryCtxRetain", handle)
        start = self.ask("cuMemHostAlloc", 8 * len(PARAMETERS), _PORTABLE_AND_MAPPED)
        self.reports = (ctypes.c_int64 * len(PARAMETERS)).from_address(start)
        self.reports[:] = [0] * len(PARAMETERS)
        self.reports_on_device = self.ask("cuMemHostGetDevicePointer_v2", start, 0)

    @functools.cached_property
    def pool(self) -> int:
        """The default one gives all its memory back whenever something waits."""
        pinned_on_this_gpu = (ctypes.c_int32 * 22)(1, 0, 1, self.index)
        pool = self.ask("cuMemPoolCreate", pinned_on_this_gpu)
        self.call(
            "cuMemPoolSetAttribute",
            pool,
            _RELEASE_THRESHOLD,
            ctypes.byref(ctypes.c_uint64(_KEPT_BYTES)),
        )
        return pool

    def call(self, name: str, *arguments: Any) -> None:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call(name, *arguments)
        finally:
            _ask("cuCtxPopCurrent_v2")

    def ask(self, name: str, *arguments: Any) -> int:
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
