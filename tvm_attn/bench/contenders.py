"""Who runs a case, and in which forms. Each library is imported only in its own process."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import tvm_attn
from tvm_attn.bench.cases import Attention, Forms

OURS = "tvm-attn"


@dataclass(frozen=True)
class Contender:
    name: str
    needs: tuple[str, ...]  # modules; the first one's version is reported
    forms: Callable[[Any, int], Forms]  # of a case and a thread count

    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.needs))


def _ours(case: Attention, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    data = case.operands()
    options: dict[str, Any] = {"mask": data.mask, "causal": case.causal, "align": "bottom_right"}
    return {"attention": lambda: tvm_attn.attention(data.q, data.k, data.v, **options)}


def _pytorch(case: Attention, threads: int) -> Forms:
    import torch

    torch.set_num_threads(threads)
    data, dtype = case.operands(), getattr(torch, case.dtype)
    q, k, v = (torch.from_numpy(x.astype(np.float32)).to(dtype) for x in (data.q, data.k, data.v))
    mask = None if data.mask is None else torch.from_numpy(data.mask)

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=case.causal, enable_gqa=q.shape[1] != k.shape[1]
        )

    forms = {"sdpa": lambda: run(q, k, v)}
    if dtype != torch.float32:
        forms["sdpa, widened"] = lambda: run(q.float(), k.float(), v.float()).to(dtype)
    return forms


def _onnxruntime(case: Attention, threads: int) -> Forms:
    from tvm_attn.bench import peer_onnxruntime

    return peer_onnxruntime.forms(case, threads)


def _openvino(case: Attention, threads: int) -> Forms:
    from tvm_attn.bench import peer_openvino

    return peer_openvino.forms(case, threads)


OPERATORS = (
    Contender(OURS, ("tvm_attn",), _ours),
    Contender("PyTorch", ("torch",), _pytorch),
    Contender("ONNX Runtime", ("onnxruntime", "onnx"), _onnxruntime),
    Contender("OpenVINO", ("openvino",), _openvino),
)
