"""Builds a candidate kernel, checks it against the definition and times it."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_attn import reference
from tvm_attn.compiler import build
from tvm_attn.compiler.machines import Candidate, LocalMachine, Machine
from tvm_attn.compiler.problems import problems
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.x86.space import Decisions
from tvm_attn.spec import KernelSpec


class WrongResult(RuntimeError):
    pass


class Bench:
    """Measures candidates for one spec."""

    def __init__(
        self, spec: KernelSpec, machine: Machine | None = None, shapes: Sequence[Shape] = ()
    ) -> None:
        self.spec, self.machine = spec, machine or LocalMachine()
        self.checked, *self.timed = problems(spec, self.machine.threads, shapes)
        self.exact, self.limit = self.checked.result_and_limit()

    def build(self, decisions: Decisions) -> Candidate:
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            path = Path(folder, "candidate.so")
            build.export(build.build_module(self.spec, decisions), path)
            candidate = self.machine.load(self.spec, path)
        problem = self.checked
        problem.out.view(np.uint8)[...] = 0xFF  # NaN in every float dtype
        self.machine.solve(candidate, problem)
        error, limit = reference.distance(problem.out, self.exact), self.limit
        if not error <= limit:
            raise WrongResult(f"{self.spec.name} with {decisions} is off by {error}, over {limit}")
        return candidate

    def race(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        """Each one's seconds per round. They take turns, so a drifting clock hits all alike."""
        seconds: list[list[float]] = [[] for _ in candidates]
        for _ in range(rounds + 1):
            for times, candidate in zip(seconds, candidates, strict=True):
                times.append(sum(map(candidate, self.timed)))
        return [times[1:] for times in seconds]


def time_ratio(times: Sequence[float], yardstick: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, yardstick, strict=True))
