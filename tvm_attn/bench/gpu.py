"""Times the benchmark's cases on a GPU, beside PyTorch's fused back ends."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from tvm_attn.bench import gpu_cases
from tvm_attn.bench.contenders import OURS
from tvm_attn.bench.gpu_cases import CHECKED_ROWS, Call, Case, Operands

PEERS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_ROUND_SECONDS = 0.02
_MOST_CALLS = 200
_CALLS_IN_A_GRAPH = 8  # Starting a graph takes as long as a short step.
Timed = Callable[[], object]


class Race:
    """`place` is a device of PyTorch's."""

    def __init__(self, rounds: int, place: str = "cuda") -> None:
        self.rounds = rounds
        self.place = place
        self._module = torch.get_device_module(place)
        if not self._module.is_available():
            raise ValueError("--cuda: this PyTorch finds no GPU")
        size = 2**30 if place == "cuda" else 2**20
        source = torch.randint(256, (size,), dtype=torch.uint8, device=place)
        copy = self._best({"copy": partial(torch.empty_like(source).copy_, source)})["copy"]
        self.bandwidth = 2 * size / copy

    def run(self, case: Case) -> dict[str, Any]:
        data = Operands.of(case, self.place)
        exact = gpu_cases.definition(case, data)
        # A step is shorter than the Python around it, so a server would replay a graph.
        is_graph = case.group == "decode" and not case.eager and self.place == "cuda"

        def checked(call: Call) -> Timed:
            _check(call(), exact)
            return _graph_of(call) if is_graph else call

        calls = {OURS: checked(gpu_cases.ours(case, data))}
        left_out = {}
        for name, backend in PEERS.items():
            try:
                # Each back end warns as it declines.
                with warnings.catch_warnings(action="ignore"):
                    calls[name] = checked(gpu_cases.peer(backend, case, data))
            except RuntimeError as error:
                left_out[name] = str(error)
        count = _CALLS_IN_A_GRAPH if is_graph else 1
        seconds = {name: best / count for name, best in self._best(calls).items()}
        ours = seconds[OURS]
        peers = [seconds[name] for name in PEERS if name in seconds]
        flops = case.flops() * (2.5 if case.group == "backward" else 1)
        read = case.bytes_read() / self.bandwidth
        return {
            "group": case.group,
            "case": case.name,
            "dtype": case.stored,
            "seconds": seconds,
            "left_out": left_out,
            "ratio": min(peers) / ours if peers else None,
            "gflops": flops / ours / 1e9,
            "share_of_limit": read / ours if case.shape[3] == 1 else None,
        }

    def _best(self, calls: dict[str, Timed]) -> dict[str, float]:
        best = {name: self._time(call, 1) for name, call in calls.items()}
        for _ in range(self.rounds):
            for name, call in calls.items():
                count = min(math.ceil(_ROUND_SECONDS / best[name]), _MOST_CALLS)
                best[name] = min(best[name], self._time(call, count))
        return best

    def _time(self, call: Timed, count: int) -> float:
        self._module.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        self._module.synchronize()
        return (time.perf_counter() - start) / count


def _graph_of(call: Call) -> Timed:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_IN_A_GRAPH):
            call()
    return partial(lambda _: graph.replay(), call)  # This keeps the graph's tensors alive.


def _check(result: Tensor, exact: Tensor) -> None:
    error = float((result[-1, -1, -CHECKED_ROWS:] - exact).abs().max() / exact.abs().max())
    if not error <= 4 * torch.finfo(result.dtype).eps:
        raise RuntimeError(f"a wrong result, off by {error:.2g} of its largest value")
