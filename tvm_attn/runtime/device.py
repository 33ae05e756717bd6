"""A stream of a GPU, and calls of CUDA kernels on it."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_attn.parameters import (
    CUDA_PARAMETERS,
    ENTRY_SYMBOL,
    FAULTED,
    PARAMETERS,
    REVISION,
    parameters_of,
)
from tvm_attn.runtime import driver
from tvm_attn.runtime.library import FFI_TYPES, FORMATS

if TYPE_CHECKING:
    from tvm_attn.runtime.tensors import View

_NO_REPORT = bytes(8 * len(PARAMETERS))
_CAUSES = {
    "convert": "NaN to quantize",
    "quantized_attention": "NaN or +inf in its mask",
    "decode": "a length, page, beam or scale outside its range",
    "write_cache": "a length, offset, page, beam or scale outside its range, or NaN for int8",
    "padding": "offsets that do not rise from 0 to the token count, or too short a length",
    "rotary": "a position outside the rotary table, or bad offsets",
}


@dataclass(frozen=True)
class Device:
    """`allocate` makes a dense tensor that is freed in the stream's order. Without `is_callers`,
    the caller's library does not say which stream it uses. Calls that share a `status` stop at the
    first refusal."""

    gpu: driver.Gpu
    stream: int
    allocate: Callable[[Device, tuple[int, ...], str], View] = field(compare=False)
    is_callers: bool = True
    owner: object = field(default=None, compare=False)  # of the stream, which it keeps alive
    status: View | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"cuda:{self.gpu.index}" + f" (stream {self.stream:#x})" * bool(self.stream)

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


class DeviceKernel:
    def __init__(self, path: Path, op: str, revision: int = REVISION) -> None:
        self._entry, self._number = ctypes.CDLL(str(path))[ENTRY_SYMBOL], list(PARAMETERS).index(op)
        kinds = [kind for _, kind in (*CUDA_PARAMETERS, *parameters_of(op, revision))]
        self._pack = struct.Struct("".join("q" + FORMATS[kind] for kind in kinds)).pack
        self._words = [word for kind in kinds for word in (FFI_TYPES[kind], 0)]

    def __call__(self, device: Device, values: Sequence[float]) -> int:
        """The status word if the device `waits`, and otherwise 0."""
        gpu = device.gpu
        result = self._launch(device, 0, 0, values)
        if result > 0:
            memory = device.empty((result,), "uint8")
            result = self._launch(device, memory.pointer, result, values)
        if result:
            raise driver.error_for(-result)
        if not device.waits:
            return 0
        device.wait()
        status: int = gpu.reports[self._number]
        gpu.reports[self._number] = 0
        return status

    def _launch(self, device: Device, memory: int, size: int, values: Sequence[float]) -> int:
        gpu, status = device.gpu, device.status.pointer if device.status else 0
        words: list[float] = [*self._words]
        report = gpu.reports_on_device + 8 * self._number
        words[1::2] = gpu.index, size, device.stream, memory, status, report, *values
        result = (ctypes.c_int64 * 2)()
        self._entry(None, self._pack(*words), len(words) // 2, result)
        return int(result[1])


def raise_reported(gpu: driver.Gpu) -> None:
    if bytes(gpu.reports) == _NO_REPORT:
        return
    for number, op in enumerate(PARAMETERS):
        if code := gpu.reports[number]:
            gpu.reports[number] = 0
            cause = _CAUSES.get(op, "offsets that do not rise from 0 to the token count")
            if code == FAULTED:
                cause = "a mod that indexes outside a tensor, or divides an integer by zero"
            raise ValueError(
                f"an earlier call of the {op} kernel on cuda:{gpu.index} got {cause}, and its "
                "result is not valid. With CUDA_LAUNCH_BLOCKING=1 that call names the value"
            )


def synchronize() -> None:
    """Wait for every GPU that a call has used, and raise the error of any call that was refused."""
    for gpu in list(driver.opened.values()):
        gpu.call("cuCtxSynchronize")
        raise_reported(gpu)
