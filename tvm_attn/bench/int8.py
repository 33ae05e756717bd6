"""The int8 group: uint8 attention beside the peers in bfloat16, and beside our other modes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

import tvm_attn
from tvm_attn import reference
from tvm_attn.bench.cases import Attention, Forms
from tvm_attn.bench.contenders import OPENVINO, OURS, PYTORCH, Contender

_DYNAMIC = "dynamic"


class Quantized(Attention):
    @property
    def stored(self) -> str:
        return "uint8"

    def levels(self) -> tuple[list[np.ndarray], dict[str, Any]]:
        """q, k and v in uint8, and the five pairs."""
        data = self.operands()
        pairs = tvm_attn.calibrate(data.q, data.k, data.v)
        return [tvm_attn.quantize(getattr(data, x), pairs[f"{x}_quant"]) for x in "qkv"], pairs

    def errors(self, samples: Mapping[Any, np.ndarray]) -> dict[Any, float]:
        errors = super().errors(samples)
        (q, k, v), pairs = self.levels()
        exact, ties = reference.quantized_attention(self.sample(q), k[-1:], v[-1:], **pairs)
        data = self.operands()
        real, _ = reference.attention(self.sample(data.q), data.k[-1:], data.v[-1:])
        for key, sample in samples.items():
            if sample.dtype == np.uint8:
                errors[key] = float((np.abs(sample - exact.astype(int)) / (ties + 1)).max())
            elif key[0] == _DYNAMIC:
                errors[key] = reference.distance(sample, real) / reference.dynamic_limit(real)
        return errors


def cases(dtype: str) -> list[Attention]:
    shapes = (16, 12, 12, 197, 197, 64), (8, 16, 16, 384, 384, 64), (1, 16, 16, 1024, 1024, 128)
    return [Quantized("int8", "bfloat16", shape) for shape in shapes if "int8" in dtype]


def _static(case: Quantized, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    operands, pairs = case.levels()
    return {"static": lambda: tvm_attn.quantized_attention(*operands, **pairs)}


def _float(dtype: str, quantize: str | None, case: Quantized, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    data = case.operands()
    q, k, v = (x.astype(dtype) for x in dataclasses.astuple(data)[:3])
    return {"attention": lambda: tvm_attn.attention(q, k, v, quantize=quantize)}


def _torchao(case: Quantized, threads: int) -> Forms:
    import torch
    import torchao.ops

    torch.set_num_threads(threads)
    operands, pairs = case.levels()
    arguments = (*map(torch.from_numpy, operands), None, 0.0, False, None)
    numbers = [x for name in ("q", "k", "v", "p", "out") for x in pairs[f"{name}_quant"]]
    return {"qscaled_dot_product": lambda: torchao.ops.qscaled_dot_product(*arguments, *numbers)}


CONTENDERS = (
    Contender(OURS, ("tvm_attn",), _static),
    Contender(_DYNAMIC, ("tvm_attn",), functools.partial(_float, "bfloat16", "int8")),
    Contender("float32", ("tvm_attn",), functools.partial(_float, "float32", None)),
    PYTORCH,
    OPENVINO,
    Contender("torchao", ("torchao", "torch"), _torchao),
)
