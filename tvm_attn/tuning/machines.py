"""Runs candidates on this CPU."""

from __future__ import annotations

import time
from pathlib import Path

from tvm_attn.compiler import cache
from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime.cpu import cpu_name, permitted_tier
from tvm_attn.runtime.library import Kernel
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.problems import Problem
from tvm_attn.tuning.trials import Candidate


class LocalMachine:
    def __init__(self) -> None:
        self.cpu = cpu_name()
        self.threads = get_num_threads()
        self.tier = permitted_tier()

    def load(self, spec: KernelSpec, library: Path) -> Candidate:
        kernel = Kernel(library, PARAMETERS[spec.op], cache.launcher())

        def run(problem: Problem) -> float:
            start = time.perf_counter()
            if kernel(self.threads, problem.values):
                raise ValueError(f"{spec.name} refused a shape that it was to be timed on")
            return time.perf_counter() - start

        return run

    def solve(self, candidate: Candidate, problem: Problem) -> None:
        candidate(problem)
