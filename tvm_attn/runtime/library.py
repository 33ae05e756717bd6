"""Loads compiled kernels and calls them.

Kernels follow tvm-ffi's calling convention but are called through ctypes, which releases the GIL:
importing `tvm_ffi` would import PyTorch wherever it is installed.
"""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_attn.parameters import (
    COMMON_PARAMETERS,
    ENTRY_SYMBOL,
    FFI_TYPES,
    SCRATCH_SYMBOL,
    Parameter,
)
from tvm_attn.runtime.journal import note_launch
from tvm_attn.runtime.openmp import shared_team
from tvm_attn.runtime.threads import get_num_threads

FORMATS = {"int64": "q", "float64": "d", "pointer": "Q"}
ALL_THREADS = 0  # As a count of threads, this stands for `get_num_threads()`.
_OUT_OF_MEMORY = -1
# These are places among the words of the launcher's `Call`.
_TEAM = 4
_THREADS = 5
_VALUES = 6


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class Launcher:
    """The loaded `launcher.c`. All kernels share one, and so share its threads."""

    def __init__(self, path: Path) -> None:
        self.library = library = ctypes.CDLL(str(path))
        self.parallel_launch = _address(library.tvm_attn_parallel_launch)
        self.call = library.tvm_attn_call
        self.call.restype = ctypes.c_int64


class Kernel:
    """A loaded CPU kernel."""

    def __init__(self, path: Path, parameters: Sequence[Parameter], launcher: Launcher) -> None:
        library = ctypes.CDLL(str(path))
        self.libraries = library, launcher.library
        launch_hook = ctypes.c_void_p.in_dll(library, "__TVMBackendParallelLaunch")
        launch_hook.value = launcher.parallel_launch
        types = [FFI_TYPES[kind] for _, kind in (*COMMON_PARAMETERS, *parameters)]
        self._types = (ctypes.c_int32 * len(types))(*types)
        self.scratch_bytes = ctypes.c_int64.in_dll(library, SCRATCH_SYMBOL).value
        # The launcher's `Call` starts with a head that never changes. The rest is packed for each
        # call.
        entry = _address(library[ENTRY_SYMBOL])
        table = ctypes.addressof(self._types)
        self._head = struct.pack("QQqq", entry, table, len(types), self.scratch_bytes)
        self._pack = struct.Struct("Qq" + "".join(FORMATS[kind] for _, kind in parameters)).pack
        self._addresses = [_VALUES + n for n, x in enumerate(parameters) if x.kind == "pointer"]
        self._call = launcher.call

    def __call__(self, threads: int, values: Sequence[float]) -> int:
        """Runs the kernel with these values of its parameters, and returns its status."""
        team = shared_team() if threads > 1 else 0
        words = array("Q", self._head + self._pack(team, threads, *values))
        run = self._run_on_all_threads if threads == ALL_THREADS else self._run
        note_launch(run, words, self._addresses)
        status = run(words)
        if status == _OUT_OF_MEMORY:
            raise MemoryError("no memory for an attention kernel's workspace")
        if status < 0:
            raise RuntimeError("an attention kernel failed")
        return status

    def _run(self, words: array[int]) -> int:
        return self._call(words.tobytes())

    def _run_on_all_threads(self, words: array[int]) -> int:
        words[_THREADS] = threads = get_num_threads()
        words[_TEAM] = shared_team() if threads > 1 else 0
        return self._call(words.tobytes())
