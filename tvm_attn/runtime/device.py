"""Calls CUDA kernels on a stream, and raises what they have refused."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path

from tvm_attn.parameters import (
    CUDA_PARAMETERS,
    ENTRY_SYMBOL,
    FAULTED,
    FFI_TYPES,
    PARAMETERS,
    REVISION,
    parameters_of,
)
from tvm_attn.runtime import driver
from tvm_attn.runtime.journal import note_launch
from tvm_attn.runtime.library import FORMATS
from tvm_attn.runtime.views import Device as Device

_Value = ctypes.c_int64 * 2  # tvm-ffi's: a type code and the bits
_NO_REPORT = bytes(8 * len(PARAMETERS))
# What each operator's kernel may refuse. A GPU reports only that it did.
_CAUSES = {
    "convert": "NaN to quantize",
    "quantized_attention": "NaN or +inf in its mask",
    "decode": "a length, page, beam or scale outside its range",
    "paged_attention": "an offset, length, page or scale outside its range, or a bad tree_mask",
    "write_cache": (
        "a length, offset, page, beam, slot or scale outside its range, a slot that is in use, "
        "or NaN for a quantized cache"
    ),
    "copy_slots": "a slot outside the cache, or a target that occurs twice",
    "padding": "offsets that do not rise from 0 to the token count, or too short a length",
    "rotary": "a position outside the rotary table, or bad offsets",
}
_CAUSES["start_step"] = f"a position outside the rotary table, or {_CAUSES['write_cache']}"


class DeviceKernel:
    """A loaded CUDA kernel."""

    def __init__(self, path: Path, op: str, revision: int = REVISION) -> None:
        self._entry = ctypes.CDLL(str(path))[ENTRY_SYMBOL]
        self._number = list(PARAMETERS).index(op)  # This is its index in the GPU's reports.
        parameters = (*CUDA_PARAMETERS, *parameters_of(op, revision))
        kinds = [kind for _, kind in parameters]
        self._pack = struct.Struct("".join("q" + FORMATS[kind] for kind in kinds)).pack
        self._words = [word for kind in kinds for word in (FFI_TYPES[kind], 0)]
        self._addresses = [
            2 * n + 1
            for n, (name, kind) in enumerate(parameters)
            if kind == "pointer" and name not in ("stream", "report")
        ]

    def __call__(self, device: Device, values: Sequence[float]) -> int:
        """Launches the kernel. Returns its status if the device `waits`, and otherwise 0."""
        gpu = device.gpu
        words = self._arguments(device, 0, 0, values)
        result = self._run(words)
        if result > 0:  # It asks for so many bytes of memory.
            memory = device.empty((result,), "uint8")
            words = self._arguments(device, memory.pointer, result, values)
            result = self._run(words)
        note_launch(self._run, words, self._addresses)
        if result:
            raise driver.error_for(-result)
        if not device.waits:
            return 0
        device.wait()
        status: int = gpu.reports[self._number]
        gpu.reports[self._number] = 0
        return status

    def _arguments(
        self, device: Device, memory: int, size: int, values: Sequence[float]
    ) -> array[int]:
        gpu = device.gpu
        status = device.status.pointer if device.status else 0
        words: list[float] = [*self._words]
        report = gpu.reports_on_device + 8 * self._number
        words[1::2] = gpu.index, size, device.stream, memory, status, report, *values
        return array("Q", self._pack(*words))

    def _run(self, words: array[int]) -> int:
        result = _Value()
        if self._entry(None, words.tobytes(), len(words) // 2, result):
            raise RuntimeError("an attention kernel failed")
        return result[1]


def has_reports(gpu: driver.Gpu) -> bool:
    """Whether the GPU has refused an earlier call, whose error is still to be raised."""
    return bytes(gpu.reports) != _NO_REPORT


def raise_reported(gpu: driver.Gpu) -> None:
    """Raises the error of an earlier call that this GPU has refused, if there is one."""
    if not has_reports(gpu):
        return
    for number, op in enumerate(PARAMETERS):
        if code := gpu.reports[number]:
            gpu.reports[number] = 0
            cause = _CAUSES.get(op, "offsets that do not rise from 0 to the token count")
            if code == FAULTED:
                cause = "a mod that indexes outside a tensor, or divides an integer by zero"
            name = "decode_step" if op == "start_step" else op
            raise ValueError(
                f"an earlier call of the {name} kernel on cuda:{gpu.index} got {cause}, and its "
                "result is not valid. With CUDA_LAUNCH_BLOCKING=1 that call names the value"
            )


def synchronize() -> None:
    """Wait for every GPU that a call has used, and raise the error of any call that was refused."""
    for gpu in list(driver.opened.values()):
        gpu.call("cuCtxSynchronize")
        raise_reported(gpu)
