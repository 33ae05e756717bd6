"""The backward group. The forward pass runs before the clock starts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import tvm_attn
from tvm_attn import reference
from tvm_attn.bench.cases import Attention, Forms
from tvm_attn.bench.contenders import OURS, Contender


class Backward(Attention):
    """The gradient of the output is q with its columns reversed."""

    def flops(self) -> int:
        return super().flops() * 5 // 2

    def sample(self, *gradients: np.ndarray) -> np.ndarray:
        """dq, dk and dv of the last KV head of the last sequence."""
        return np.concatenate(self._last_head(*gradients), 1)

    def errors(self, samples: Mapping[Any, np.ndarray]) -> dict[Any, float]:
        data = self.operands()
        q, k, v = self._last_head(data.q, data.k, data.v)
        inputs = q[..., ::-1], q, k, v
        exact = reference.results_and_limits(
            reference.attention_backward, *inputs, causal=self.causal
        )

        def error(sample: np.ndarray) -> float:
            parts = zip(np.split(sample, [-2, -1], 1), exact, strict=True)
            return float(np.max([reference.distance(x, y) / limit for x, (y, limit) in parts]))

        return {name: error(sample) for name, sample in samples.items()}

    def _last_head(self, *tensors: np.ndarray) -> list[np.ndarray]:
        return [x[-1:, -(x.shape[1] // self.shape[2]) :] for x in tensors]


def cases(dtype: str) -> list[Attention]:
    if dtype not in ("float32", "bfloat16"):
        return []
    return [
        Backward("backward", dtype, (8, 12, 12, 128, 128, 64)),
        Backward("backward", dtype, (4, 12, 12, 1024, 1024, 64), causal=True),
        Backward("backward", dtype, (1, 32, 8, 2048, 2048, 128), causal=True),
    ]


def _ours(case: Backward, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    data = case.operands()
    inputs, dout = (data.q, data.k, data.v), data.q[..., ::-1].copy()
    results = tvm_attn.attention(*inputs, causal=case.causal, return_lse=True)
    return {
        "backward": lambda: tvm_attn.attention_backward(dout, *inputs, *results, causal=case.causal)
    }


def _pytorch(case: Backward, threads: int) -> Forms:
    import torch

    torch.set_num_threads(threads)
    data, dtype = case.operands(), getattr(torch, case.dtype)

    def form(computed: torch.dtype) -> Any:
        arrays = data.q, data.k, data.v
        inputs = [torch.from_numpy(x.astype(np.float32)).to(dtype).requires_grad_() for x in arrays]
        q, k, v = (x.to(computed) for x in inputs)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=case.causal, enable_gqa=q.shape[1] != k.shape[1]
        ).to(dtype)
        dout = inputs[0].detach().flip(-1)
        return lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True)

    widened = {"sdpa, widened": form(torch.float32)} if dtype != torch.float32 else {}
    return {"sdpa": form(dtype), **widened}


CONTENDERS = (Contender(OURS, ("tvm_attn",), _ours), Contender("PyTorch", ("torch",), _pytorch))
