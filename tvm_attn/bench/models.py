"""Whole Hugging Face models, with these kernels and with `sdpa` or stock ONNX Runtime."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_attn.bench import onnx_models
from tvm_attn.bench.cases import Forms
from tvm_attn.bench.contenders import OURS, Contender
from tvm_attn.bench.onnx_models import OnnxModel

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PEER = "sdpa"
_SENTENCES = 8
_SHORT_PROMPT = 64
_ALLOWED_DIFFERENCE = {"float32": 1e-3, "bfloat16": 0.1}  # relative, in the Euclidean norm


@dataclass(frozen=True)
class Model:
    dtype: str
    model: str
    task: str  # "encode", "prefill" or "decode"
    tokens: int
    group: str = "models"

    @property
    def name(self) -> str:
        return f"{'MiniLM' if self.model == ENCODER else 'SmolLM2'} {self.task} {self.tokens}"

    @property
    def stored(self) -> str:
        return self.dtype

    def sample(self, result: np.ndarray) -> np.ndarray:
        return result.astype(np.float64)

    def errors(self, samples: Mapping[Any, np.ndarray]) -> dict[Any, float]:
        """Each result's distance from `sdpa`'s, as a share of what is allowed."""
        peer = samples[_PEER, self.task]
        allowed = _ALLOWED_DIFFERENCE[self.dtype] * float(np.linalg.norm(peer))
        return {name: float(np.linalg.norm(x - peer)) / allowed for name, x in samples.items()}


def models(dtype: str) -> list[Model | OnnxModel]:
    if dtype not in _ALLOWED_DIFFERENCE:
        return []
    encoding = [Model(dtype, ENCODER, "encode", tokens) for tokens in (128, 512)]
    tasks = [(task, tokens) for task in ("prefill", "decode") for tokens in (2048, 8191)]
    return [*encoding, *(Model(dtype, GENERATOR, *x) for x in tasks), *onnx_models.cases(dtype)]


def _forms(implementation: str, case: Model, threads: int) -> Forms:
    import torch
    import transformers

    import tvm_attn.transformers

    tvm_attn.transformers.register()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    kind = transformers.AutoModel if case.task == "encode" else transformers.AutoModelForCausalLM
    dtype = getattr(torch, case.dtype)
    model = kind.from_pretrained(case.model, dtype=dtype, attn_implementation=implementation)
    config = model.config
    tokens = torch.randint(1000, 20000, (_SENTENCES, case.tokens))
    if case.task == "encode":
        return {case.task: lambda: model(tokens).last_hidden_state}
    if case.task == "prefill":
        return {case.task: lambda: model(tokens[:1], logits_to_keep=1).logits}

    is_renamed = "cache" in inspect.signature(model.forward).parameters
    keyword = "cache" if is_renamed else "past_key_values"
    is_ours = implementation == tvm_attn.transformers.NAME
    cache_type = tvm_attn.transformers.InPlaceCache if is_ours else transformers.DynamicCache
    cache, short = cache_type(config=config), transformers.DynamicCache(config=config)
    # A step's time does not depend on what the cache holds, so a short prompt's keys repeat to
    # fill it. Random ones would amplify rounding until no two implementations agreed.
    model(tokens[:1, :_SHORT_PROMPT], **{keyword: short})
    slots = torch.arange(case.tokens) % _SHORT_PROMPT
    for n, layer in enumerate(short.layers):
        cache.update(layer.keys[:, :, slots], layer.values[:, :, slots], n)

    def step() -> torch.Tensor:
        logits: torch.Tensor = model(tokens[:1, :1], **{keyword: cache}).logits
        cache.crop(-1)
        return logits

    return {case.task: step}


def _ours(case: Model | OnnxModel, threads: int) -> Forms:
    if isinstance(case, OnnxModel):
        return onnx_models.forms(case.route, case, threads)
    return _forms("tvm_attn", case, threads)


def _sdpa(case: Model | OnnxModel, threads: int) -> Forms:
    return _forms("sdpa", case, threads) if isinstance(case, Model) else {}


def _onnxruntime(case: Model | OnnxModel, threads: int) -> Forms:
    return onnx_models.forms("stock", case, threads) if isinstance(case, OnnxModel) else {}


CONTENDERS = (
    Contender(OURS, ("tvm_attn", "transformers", "torch"), _ours),
    Contender(_PEER, ("transformers", "torch"), _sdpa),
    Contender(onnx_models.PEER, onnx_models.NEEDS, _onnxruntime),
)
