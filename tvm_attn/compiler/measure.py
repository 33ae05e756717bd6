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
from tvm_attn.runtime.library import Kernel
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.schedules.x86.space import Decisions
from tvm_attn.spec import FORWARD_PARAMETERS, UNBOUNDED, KernelSpec

# (B, H, Hkv, L, S, causal) per two threads: short, middling and long prompts, and a few queries
# against a cache.
_TIMED = (
    (6, 8, 8, 160, 160, False),
    (1, 6, 6, 448, 448, False),
    (1, 2, 1, 1400, 1400, True),
    (1, 8, 8, 32, 1000, False),
)
_CHECKED = (2, 6, 2, 203, 531, True)


class _Problem:
    """Random, dense operands of one shape."""

    def __init__(self, spec: KernelSpec, shape: tuple[int, int, int, int, int, bool]) -> None:
        batch, heads, kv_heads, queries, keys, causal = shape
        generator, dtype = np.random.default_rng(0), numpy_dtype(spec.dtype)
        self.q, self.k, self.v = (
            generator.standard_normal((batch, *axes), "float32").astype(dtype)
            for axes in (
                (heads, queries, spec.head_dim),
                (kv_heads, keys, spec.head_dim),
                (kv_heads, keys, spec.value_dim),
            )
        )
        self.out = np.empty((batch, heads, queries, spec.value_dim), dtype)
        values: dict[str, float] = {"batch": batch, "heads": heads, "kv_heads": kv_heads}
        values |= {"queries": queries, "keys": keys, "scale": spec.head_dim**-0.5}
        values |= {"left": UNBOUNDED, "right": 0 if causal else UNBOUNDED, "bottom_right": 1}
        for name, array in (("q", self.q), ("k", self.k), ("v", self.v), ("out", self.out)):
            values[name] = array.ctypes.data
            for axis, stride in zip(("batch", "head", "token"), array.strides, strict=False):
                values[f"{name}_{axis}"] = stride // array.itemsize
        self.values = [values.get(name, 0) for name, _ in FORWARD_PARAMETERS]

    def run(self, kernel: Kernel) -> None:
        kernel(get_num_threads(), self.values)


class Bench:
    """Measures candidates for one spec."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        scale = (get_num_threads() + 1) // 2
        self.timed = [_Problem(spec, (shape[0] * scale, *shape[1:])) for shape in _TIMED]
        self.checked = one = _Problem(spec, _CHECKED)
        self.exact, self.limit = reference.result_and_limit(
            reference.attention, one.q, one.k, one.v, causal=True, align="bottom_right"
        )

    def build(self, decisions: Decisions) -> Kernel:
        with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
            path = Path(folder, "candidate.so")
            build.export(build.build_module(self.spec, decisions), path)
            kernel = Kernel(path, FORWARD_PARAMETERS, cache.launcher())
        problem = self.checked
        problem.out[...] = np.nan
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
