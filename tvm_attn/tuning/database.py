"""Appends to a tier's MetaSchedule JSON database.

MetaSchedule's own class refuses a file with one cut-off line, which a kill may leave.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

import tvm_ffi
from filelock import FileLock
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from tvm_attn.compiler import records
from tvm_attn.compiler.build import tvm_target
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning import search

_WORKLOAD_FILE = "database_workload.json"


class Log:
    """One kernel's part of the database. Each record is on disk once `add` returns."""

    def __init__(self, logs: Path, spec: KernelSpec, cpu: str) -> None:
        self.folder = logs / spec.target
        self.spec = spec
        self.cpu = cpu
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / ".lock")
        self._workload = ms.database.Workload(search.workload(spec))
        with self._lock:
            self._number = self._workload_number()
        key = records.kernel_key(spec)
        self.earlier = [
            x for x in records.read(logs, spec.target) if (x.kernel, x.cpu) == (key, cpu)
        ]

    def unfinished(self) -> list[records.Record]:
        """Returns the trials of a run that was stopped before it named a winner."""
        ends = [n + 1 for n, record in enumerate(self.earlier) if record.is_winner]
        return self.earlier[max(ends, default=0) :]

    def add(
        self, decisions: Decisions, seconds: float, ratio: float, is_winner: bool = False
    ) -> None:
        """`ratio` is the time over that of the kernel in use, in the same race."""
        module = self._workload.mod
        sch = s_tir.Schedule(module)
        search.annotate(sch, self.spec, self.cpu, decisions)
        root = sch.get_sblock("root")
        sch.annotate(root, records.PREFIX + "ratio", f"{ratio:.5g}")
        if is_winner:
            sch.annotate(root, records.PREFIX + "winner", 1)
        arguments = ms.arg_info.ArgInfo.from_prim_func(module["main"])
        target = tvm_target(self.spec)
        record = ms.database.TuningRecord(sch.trace, self._workload, [seconds], target, arguments)
        with self._lock:
            _append(self.folder / records.RECORD_FILE, [self._number, record.as_json()])

    def _workload_number(self) -> int:
        """Returns the line of this kernel's workload in its file, and adds it if it is new."""
        path = self.folder / _WORKLOAD_FILE
        lines = path.read_bytes().splitlines() if path.exists() else []
        for number, line in enumerate(lines):
            with suppress(ValueError, TypeError, RuntimeError):  # a damaged line keeps its number
                stored = ms.database.Workload.from_json(json.loads(line))
                if tvm_ffi.structural_equal(stored.mod, self._workload.mod):
                    return number
        _append(path, self._workload.as_json())
        return len(lines)


def _append(path: Path, entry: object) -> None:
    """Adds the entry on a line of its own, even if the file ends in a cut-off one."""
    with path.open("a+b") as file:
        is_at_start = not file.tell() or os.pread(file.fileno(), 1, file.tell() - 1) == b"\n"
        line = json.dumps(entry, separators=(",", ":")) + "\n"
        file.write((line if is_at_start else "\n" + line).encode())
