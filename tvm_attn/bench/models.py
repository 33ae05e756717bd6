"""Whole Hugging Face models, with these kernels and with `sdpa` or stock ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_attn.bench import onnx_models
from tvm_attn.bench.cases import Forms
from tvm_attn.bench.contenders import OURS, Contender
from tvm_attn.bench.onnx_models import OnnxModel

if TYPE_CHECKING:
    from torch import Tensor

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PEER = "sdpa"
_SEQUENCES = 8
_SHORT_PROMPT = 64
_NEW_TOKENS = 16
# `sdpa` scores every query of a step against every sequence's keys, so small steps suit it.
_BATCHING = {"max_batch_tokens": 256, "num_blocks": 128}
_PACKED_TOKENS = 256
_WARM_UP_TOKENS = 300  # These make two packed sequences, and so compile the kernels for packing.
# These are relative, in the Euclidean norm.
_ALLOWED_DIFFERENCE = {"float32": 1e-3, "bfloat16": 0.1, "int8": 0.1}


@dataclass(frozen=True)
class Model:
    dtype: str
    model: str
    task: str  # a key of `_TASKS`
    tokens: int
    window: int | None = None
    quantized: bool = False  # our attention runs in 8 bits, and the peer's in `dtype`
    is_long: bool = False  # a run takes many seconds, so the case gets fewer rounds
    group: str = "models"

    @property
    def name(self) -> str:
        name = f"{'MiniLM' if self.model == ENCODER else 'SmolLM2'} {self.task} {self.tokens}"
        return f"{name} window {self.window}" if self.window else name

    @property
    def stored(self) -> str:
        return "int8" if self.quantized else self.dtype

    def sample(self, result: np.ndarray) -> np.ndarray:
        return result.astype(np.float64)

    def errors(self, samples: Mapping[Any, np.ndarray]) -> dict[Any, float]:
        """Each result's distance from `sdpa`'s, as a share of what is allowed."""
        peer = samples[_PEER, self.task]
        allowed = _ALLOWED_DIFFERENCE[self.stored] * float(np.linalg.norm(peer))
        return {name: float(np.linalg.norm(x - peer)) / allowed for name, x in samples.items()}


def models(dtype: str) -> list[Model | OnnxModel]:
    if dtype not in _ALLOWED_DIFFERENCE:
        return []
    if dtype == "int8":
        return [Model("float32", ENCODER, "encode", 512, quantized=True)]
    cases = [Model(dtype, ENCODER, "encode", tokens) for tokens in (128, 512)]
    cases += [Model(dtype, GENERATOR, "decode", tokens) for tokens in (512, 8191)]
    cases.append(Model(dtype, GENERATOR, "prefill", 512))
    cases.append(Model(dtype, GENERATOR, "prefill", 4096, is_long=True))
    if dtype == "float32":  # In bfloat16, each of these takes many minutes on most CPUs.
        cases.append(Model(dtype, GENERATOR, "prefill", 8191, window=512, is_long=True))
        cases.append(Model(dtype, GENERATOR, "packed fine-tuning", 4096, is_long=True))
        cases.append(Model(dtype, GENERATOR, "generate_batch", 1000, is_long=True))
    return [*cases, *onnx_models.cases(dtype)]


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
    settings = {"dtype": getattr(torch, case.dtype), "attn_implementation": implementation}
    if case.window:  # Mistral is Llama with a window, and takes the same weights.
        kind = transformers.MistralForCausalLM
        settings["sliding_window"] = case.window
    model = kind.from_pretrained(case.model, **settings)
    tokens = torch.randint(1000, 20000, (_SEQUENCES, case.tokens))
    task = _TASKS[case.task]
    if case.is_long:
        task(model, tokens[:, :_WARM_UP_TOKENS])()
    return {case.task: task(model, tokens)}


def _encode(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    return lambda: model(tokens).last_hidden_state


def _prefill(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    return lambda: model(tokens[:1], logits_to_keep=1).logits


def _decode(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    import torch
    from transformers import DynamicCache

    from tvm_attn.transformers import InPlaceCache

    config = model.config
    cache_type = DynamicCache if config._attn_implementation == _PEER else InPlaceCache
    cache, short = cache_type(config=config), DynamicCache(config=config)
    # A step's time does not depend on what the cache holds, so a short prompt's keys repeat to
    # fill it. Random ones would amplify rounding until no two implementations agreed.
    model(tokens[:1, :_SHORT_PROMPT], cache=short)
    slots = torch.arange(tokens.shape[1]) % _SHORT_PROMPT
    for n, layer in enumerate(short.layers):
        cache.update(layer.keys[:, :, slots], layer.values[:, :, slots], n)

    def step() -> Tensor:
        logits: Tensor = model(tokens[:1, :1], cache=cache).logits
        cache.crop(-1)
        return logits

    return step


def _fine_tune(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """A forward and a backward pass over one row of packed sequences."""
    import torch

    row = tokens[:1]
    positions = torch.arange(row.shape[1])[None] % _PACKED_TOKENS

    def step() -> Tensor:
        model.zero_grad()
        with torch.enable_grad():
            model(row, position_ids=positions, labels=row, use_cache=False).loss.backward()
        gradient: Tensor = model.model.layers[0].self_attn.q_proj.weight.grad
        return gradient

    model.train()
    return step


def _generate_batch(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """Greedy answers to prompts whose lengths are spread evenly up to the given one."""
    import torch
    from transformers import ContinuousBatchingConfig, GenerationConfig

    lengths = (1 + torch.randperm(len(tokens))) * tokens.shape[1] // len(tokens)
    prompts = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    greedy = GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=-1)

    def run() -> Tensor:
        results = model.generate_batch(prompts, greedy, ContinuousBatchingConfig(**_BATCHING))
        if errors := [result.error for result in results.values() if result.error]:
            raise RuntimeError(errors[0])
        return torch.tensor([result.generated_tokens for result in results.values()])

    return run


_TASKS = {
    "encode": _encode,
    "prefill": _prefill,
    "decode": _decode,
    "packed fine-tuning": _fine_tune,
    "generate_batch": _generate_batch,
}


def _ours(case: Model | OnnxModel, threads: int) -> Forms:
    if isinstance(case, OnnxModel):
        return onnx_models.forms(case.route, case, threads)
    return _forms("tvm_attn_int8" if case.quantized else "tvm_attn", case, threads)


def _sdpa(case: Model | OnnxModel, threads: int) -> Forms:
    return _forms("sdpa", case, threads) if isinstance(case, Model) else {}


def _onnxruntime(case: Model | OnnxModel, threads: int) -> Forms:
    return onnx_models.forms("stock", case, threads) if isinstance(case, OnnxModel) else {}


CONTENDERS = (
    Contender(OURS, ("tvm_attn", "transformers", "torch"), _ours),
    Contender(_PEER, ("transformers", "torch"), _sdpa),
    Contender(onnx_models.PEER, onnx_models.NEEDS, _onnxruntime),
)
