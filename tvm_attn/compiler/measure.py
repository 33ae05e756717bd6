"""Builds a candidate kernel, checks it against the definition and times it."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_attn import reference
from tvm_attn.compiler import build, cache
from tvm_attn.compiler.problems import problems
from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime.library import Kernel
from tvm_attn.schedules.x86.space import Decisions
from tvm_attn.spec import KernelSpec


class Bench:
    """Measures candidates for one spec."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        self.checked, *self.timed = problems(spec)
        self.exact, self.limit = self.checked.result_and_limit()

    def build(self, decisions: Decisions) -> Kernel:
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            path = Path(folder, "candidate.so")
            build.export(build.build_module(self.spec, decisions), path)
            kernel = Kernel(path, PARAMETERS[self.spec.op], cache.launcher())
        problem = self.checked
        problem.out.view(np.uint8)[...] = 0xFF  # NaN in every float dtype
        problem.run(kernel)
        error, limit = reference.distance(problem.out, self.exact), self.limit
        if not error <= limit:
            raise RuntimeError(f"{self.spec.name} with {decisions} is off by {error}, over {limit}")
        return kernel

    def race(self, kernels: Sequence[Kernel], rounds: int) -> list[list[float]]:
        """Each kernel's seconds per round. They take turns, so a drifting clock hits all alike."""
        seconds: list[list[float]] = [[] for _ in kernels]
        for _ in range(rounds + 1):
            for times, kernel in zip(seconds, kernels, strict=True):
                start = time.perf_counter()
                for problem in self.timed:
                    problem.run(kernel)
                times.append(time.perf_counter() - start)
        return [times[1:] for times in seconds]


def time_ratio(times: Sequence[float], yardstick: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, yardstick, strict=True))
