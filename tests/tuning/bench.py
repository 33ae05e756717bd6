"""Builds a point of a search space in this process, and checks it as the tuner does."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm_attn.compiler import build
from tvm_attn.compiler.folders import explaining_noexec
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.machines import LocalMachine
from tvm_attn.tuning.trials import Candidate, Machine, Problems


class Bench(Problems):
    """The problems of one spec, and a way to build candidates for them."""

    def __init__(
        self, spec: KernelSpec, machine: Machine | None = None, shapes: Sequence[Shape] = ()
    ) -> None:
        super().__init__(spec, machine or LocalMachine(), shapes)

    def build(self, decisions: Decisions) -> Candidate:
        """Builds the candidate with these decisions, and checks its result."""
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            path = Path(folder, "candidate.so")
            build.build(self.spec, path, decisions)
            with explaining_noexec(Path(folder), "TMPDIR"):
                return self.admit(path, decisions)
