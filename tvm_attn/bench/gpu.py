"""The benchmark on a GPU, beside PyTorch's flash and cuDNN back ends."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tvm_attn
from tvm_attn.bench.cases import Attention
from tvm_attn.bench.contenders import OURS

PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
GROUPS = ("prefill", "decode", "backward")
_TOKENS, _HIDDEN, _PAGE = 16384, 2048, 16
_ROUND_SECONDS, _MOST_CALLS = 0.03, 200
_CHECKED_ROWS = 64
Call = Callable[[], Any]


def cases(group: str, dtype: str) -> list[Attention]:
    if group == "decode":
        shapes = (1, 32, 8, 1, 32768, 128), (32, 32, 8, 1, 2048, 128), (32, 32, 8, 1, 16384, 128)
        dense = [Attention(group, dtype, shape) for shape in (*shapes, (8, 8, 1, 1, 16384, 256))]
        return dense + [replace(case, page_size=_PAGE) for case in dense[:2]]
    sizes = [(4096, 128), (4096, 64), (4096, 256)]
    if group == "prefill":
        sizes += [(8192, 128), (16384, 128)]
    return [
        Attention(group, dtype, (_TOKENS // L, _HIDDEN // D, _HIDDEN // D, L, L, D), causal)
        for L, D in sizes
        for causal in (False, True)
    ]


class Race:
    """`place` is a device of PyTorch's."""

    def __init__(self, rounds: int, place: str = "cuda") -> None:
        self.rounds, self.place, self._module = rounds, place, torch.get_device_module(place)
        if not self._module.is_available():
            raise ValueError("--cuda: this PyTorch finds no GPU")
        source = torch.zeros(2**30 if place == "cuda" else 2**20, dtype=torch.uint8, device=place)
        copy = self._best({"copy": partial(torch.empty_like(source).copy_, source)})["copy"]
        self.bandwidth = 2 * source.numel() / copy

    def run(self, case: Attention) -> dict[str, Any]:
        batch, heads, kv_heads, queries, keys, width = case.shape
        torch.manual_seed(0)
        draw = partial(torch.randn, dtype=getattr(torch, case.dtype), device=self.place)
        q, dout = (draw(batch, heads, queries, width) for _ in range(2))
        k, v = (draw(batch, kv_heads, keys, width) for _ in range(2))
        makers = {OURS: _ours} | {name: partial(_peer, backend) for name, backend in PEERS.items()}
        exact, calls, left_out = _definition(case, q, k, v, dout), {}, {}
        for name, make in makers.items():
            try:
                call = make(case, q, k, v, dout)
                _check(call(), exact)
                # A step is shorter than the Python around it, so a server would replay a graph.
                calls[name] = self._graph_of(call) if case.group == "decode" else call
            except RuntimeError as error:
                if name == OURS:
                    raise
                left_out[name] = str(error)
        seconds = self._best(calls)
        ours, peers = seconds[OURS], [seconds[name] for name in PEERS if name in seconds]
        flops = case.flops() * (2.5 if case.group == "backward" else 1)
        read = (k.nbytes + v.nbytes) / self.bandwidth
        return {
            "group": case.group,
            "case": case.name,
            "dtype": case.dtype,
            "seconds": seconds,
            "left_out": left_out,
            "ratio": min(peers) / ours if peers else None,
            "gflops": flops / ours / 1e9,
            "share_of_limit": read / ours if case.group == "decode" else None,
        }

    def _graph_of(self, call: Call) -> Call:
        if self.place != "cuda":
            return call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return partial(lambda _: graph.replay(), call)  # which keeps the graph's tensors

    def _best(self, calls: dict[str, Call]) -> dict[str, float]:
        best = {name: self._time(call, 1) for name, call in calls.items()}
        for _ in range(self.rounds):
            for name, call in calls.items():
                count = min(math.ceil(_ROUND_SECONDS / best[name]), _MOST_CALLS)
                best[name] = min(best[name], self._time(call, count))
        return best

    def _time(self, call: Call, count: int) -> float:
        self._module.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        self._module.synchronize()
        return (time.perf_counter() - start) / count


def _ours(case: Attention, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Call:
    if case.group == "decode":
        lengths, table = torch.full(q.shape[:1], k.shape[2], device=q.device), None
        if case.page_size:
            k, v = (
                x.unflatten(2, (-1, case.page_size)).transpose(1, 2).flatten(0, 1) for x in (k, v)
            )
            order = torch.randperm(len(k), device=q.device)
            k, v, table = k[order], v[order], order.argsort().view(len(q), -1)
        return partial(tvm_attn.decode, q, k, v, lengths, page_table=table)
    return _forward_or_backward(
        case, partial(tvm_attn.attention, causal=case.causal), (q, k, v), dout
    )


def _peer(
    backend: SDPBackend, case: Attention, q: Tensor, k: Tensor, v: Tensor, dout: Tensor
) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Decoding is fastest with a head group folded into query rows.
        rows = q.view(*k.shape[:2], -1, q.shape[3]) if case.group == "decode" else q
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(rows, k, v, is_causal=case.causal).reshape(q.shape)

    return _forward_or_backward(case, attend, (q, k, v), dout)


def _forward_or_backward(
    case: Attention, attend: Callable[..., Tensor], operands: tuple[Tensor, ...], dout: Tensor
) -> Call:
    if case.group != "backward":
        return partial(attend, *operands)
    leaves = [x.detach().requires_grad_() for x in operands]
    out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)[0]


def _definition(case: Attention, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Tensor:
    """The output or dq of the last head's last rows, in float64."""
    q, dout, k, v = (
        *(x[-1, -1, -_CHECKED_ROWS:].double() for x in (q, dout)),
        k[-1, -1].double(),
        v[-1, -1].double(),
    )
    scale, seen = q.shape[1] ** -0.5, torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
    seen = seen.tril(len(k) - len(q)) if case.causal else seen
    p = (q @ k.T * scale).masked_fill(~seen, -math.inf).softmax(1)
    if case.group != "backward":
        return p @ v
    return p * (dout @ v.T - (dout * (p @ v)).sum(1, keepdim=True)) @ k * scale


def _check(result: Tensor, exact: Tensor) -> None:
    error = float((result[-1, -1, -_CHECKED_ROWS:] - exact).abs().max() / exact.abs().max())
    if not error <= 4 * torch.finfo(result.dtype).eps:
        raise RuntimeError(f"a wrong result, off by {error:.2g} of its largest value")
