"""Measures on a server of TVM's RPC tracker, which needs TVM but nothing of this library."""

from __future__ import annotations

import itertools
import socket
import struct
import tempfile
import weakref
from pathlib import Path

import numpy as np
import tvm
import tvm.rpc
import tvm_ffi.libinfo

from tvm_attn import native
from tvm_attn.compiler.link import link
from tvm_attn.parameters import COMMON_PARAMETERS, FFI_TYPES, PARAMETERS
from tvm_attn.runtime import cpu
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.problems import Problem
from tvm_attn.tuning.trials import Candidate

_CONNECT_SECONDS = 10
_CPUINFO_BYTES = 16384
_ALIGNMENT = 64


class RemoteMachine:
    """A server of the tracker. One session is held, so that all candidates run on one machine."""

    def __init__(self, host: str, port: int, key: str) -> None:
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
            tracker = tvm.rpc.connect_tracker(host, port)
        except OSError as error:
            raise ValueError(f"--rpc: no tracker answers at {host}:{port} ({error})") from None
        keys = {one["key"].removeprefix("server:") for one in tracker.summary()["server_info"]}
        if not any(key == one or one.startswith(f"{key}:") for one in keys):
            raise ValueError(
                f"--rpc: the tracker has no server with the key {key!r}, but {sorted(keys)}"
            )
        self._session = tracker.request(key)
        self._numbers = itertools.count()
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            path = Path(folder, "remote.so")
            includes = tvm_ffi.libinfo.include_paths()
            options = (
                *native.LAUNCHER_OPTIONS,
                *(f"-I{x}" for x in includes),
                "-ldl",
                "-Wl,-z,nodelete",
            )
            link(native.FOLDER / "remote.c", path, *options)
            self._session.upload(str(path))
        self._module = self._session.load_module("remote.so")
        text = self._send(np.zeros(_CPUINFO_BYTES, np.uint8))
        self.threads = int(self._module["describe"](text, _CPUINFO_BYTES))
        info = cpu.parse_cpuinfo(text.numpy().tobytes().decode(errors="replace").splitlines())
        self.cpu = cpu.cpu_name(info)
        self.tiers = cpu.tiers_for(set(info.get("flags", "").split()))
        self._sent: weakref.WeakKeyDictionary[
            Problem, tuple[tvm.runtime.Tensor, tvm.runtime.Tensor]
        ] = weakref.WeakKeyDictionary()

    def load(self, spec: KernelSpec, library: Path) -> Candidate:
        name = f"candidate{next(self._numbers)}.so"
        parameters = PARAMETERS[spec.op]
        self._session.upload(str(library), name)
        there = str(self._session.get_function("tvm.rpc.server.workpath")(name))
        path = self._send(np.frombuffer(f"{there}\0".encode(), np.uint8).copy())
        types = np.array([FFI_TYPES[x.kind] for x in (*COMMON_PARAMETERS, *parameters)], np.int32)
        sent_types = self._send(types)
        function = self._module["run"]

        def run(problem: Problem) -> float:
            if problem not in self._sent:
                self._sent[problem] = self._send_problem(problem)
            values, memory = self._sent[problem]
            seconds = float(
                function(path, sent_types, values, len(parameters), memory, self.threads)
            )
            if seconds < 0:
                raise ConnectionError(f"the server could not load or run {spec.name}")
            return seconds

        return run

    def solve(self, candidate: Candidate, problem: Problem) -> None:
        self._sent.pop(problem, None)
        candidate(problem)
        memory = self._sent[problem][1].numpy()
        for start, block in _blocks(problem):
            block[...] = memory[start : start + block.size]

    def _send_problem(self, problem: Problem) -> tuple[tvm.runtime.Tensor, tvm.runtime.Tensor]:
        """Uploads a problem, and returns its parameters' values and its memory on the server."""
        blocks = _blocks(problem)
        memory = np.zeros(blocks[-1][0] + blocks[-1][1].size, np.uint8)
        words = b""
        for start, block in blocks:
            memory[start : start + block.size] = block
        for (_, kind), value in zip(problem.parameters, problem.values, strict=True):
            if kind == "pointer" and value:
                places = ((start, int(value) - x.ctypes.data, x.size) for start, x in blocks)
                value = next(start + offset for start, offset, size in places if 0 <= offset < size)
            words += struct.pack("d" if kind == "float64" else "q", value)
        return self._send(np.frombuffer(words, np.int64).copy()), self._send(memory)

    def _send(self, array: np.ndarray) -> tvm.runtime.Tensor:
        return tvm.runtime.tensor(array, self._session.cpu())


def _blocks(problem: Problem) -> list[tuple[int, np.ndarray]]:
    """Returns the bytes behind the problem's arrays, each with its offset on the server."""
    owners = (x.base if isinstance(x.base, np.ndarray) else x for x in problem.tensors.values())
    blocks = []
    start = _ALIGNMENT  # An offset of 0 would mean null.
    for owner in {id(x): x for x in owners}.values():
        blocks.append((start, owner.ravel("K").view(np.uint8)))
        start += -(-owner.nbytes // _ALIGNMENT) * _ALIGNMENT
    return blocks
