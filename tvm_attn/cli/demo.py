"""Check attention against its definition and time it, or run a Hugging Face model on it."""

from __future__ import annotations

import argparse
import importlib.util
import time
from typing import TYPE_CHECKING

from rich.console import Console

import tvm_attn
from tvm_attn.bench import worker
from tvm_attn.bench.cases import Attention
from tvm_attn.bench.contenders import OPERATORS
from tvm_attn.cli import common
from tvm_attn.cli.common import Report

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_BATCH = 1
_HEADS = 16
_KV_HEADS = 4
_TOKENS = 1024
_HEAD_DIM = 64
_PROMPT = "Why is the sky blue? Answer in one sentence."
_SENTENCES = (
    "The ferry leaves the harbour at dawn.",
    "A boat sets out early in the morning.",
    "Compilers turn source code into machine instructions.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a text model's name on the Hub, or its folder")
    parser.add_argument("--prompt", default=_PROMPT, help="for a model that generates text")


def run(options: argparse.Namespace) -> Report:
    if options.model:
        return common.machine() | _run_model(options.model, options.prompt)
    return common.machine() | {"cases": [_run_case(dtype) for dtype in ("float32", "bfloat16")]}


def _run_case(dtype: str) -> Report:
    shape = _BATCH, _HEADS, _KV_HEADS, _TOKENS, _TOKENS, _HEAD_DIM
    case = Attention("demo", dtype, shape, causal=True)
    prepared = worker.prepare(OPERATORS[0], case, tvm_attn.get_num_threads())
    if prepared.failures:
        raise RuntimeError(next(iter(prepared.failures.values())))
    seconds = min(worker.best_time("attention") for _ in range(3))
    error = case.errors(prepared.samples)["attention"]
    if not error <= 1:
        raise RuntimeError(f"the error in {dtype} is {error:.3g} times the limit")
    speed = {"seconds": seconds, "gflops": case.flops() / seconds / 1e9}
    return {"case": case.name, "dtype": dtype, "share_of_allowed_error": error, **speed}


def _run_model(name: str, prompt: str) -> Report:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise RuntimeError("a model needs torch and transformers: install the `transformers` extra")
    import torch
    import transformers

    from tvm_attn.transformers import NAME, register

    register()
    architecture = (transformers.AutoConfig.from_pretrained(name).architectures or [""])[0]
    generates = architecture.endswith(("ForCausalLM", "LMHeadModel"))
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    runs = {}
    for implementation in (NAME, "eager"):
        model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation=implementation)
        for _ in range(2):  # The first run may compile.
            start = time.perf_counter()
            with torch.no_grad():
                text = (
                    _generate(model, tokenizer, prompt) if generates else _embed(model, tokenizer)
                )
            runs[implementation] = {"output": text, "seconds": time.perf_counter() - start}
    return {"model": name, "runs": runs, "same": runs[NAME]["output"] == runs["eager"]["output"]}


def _generate(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str) -> str:
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=48, do_sample=False)
    return str(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


def _embed(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str:
    inputs = tokenizer(list(_SENTENCES), padding=True, return_tensors="pt")
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    sums = (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
    unit = sums / sums.norm(dim=1, keepdim=True)
    pairs = zip(unit @ unit[0], _SENTENCES, strict=True)
    return "\n".join(f"cosine {cosine:6.3f}  {sentence}" for cosine, sentence in pairs)


def show(report: Report, console: Console) -> None:
    console.print(common.describe_machine(report))
    if "model" in report:
        for name, one in report["runs"].items():
            console.print(f"\n{report['model']} with {name}, {one['seconds']:.2f} s:")
            console.print(one["output"])
        console.print(f"\nThe two outputs {'are the same' if report['same'] else 'differ'}.")
        return
    rows = [
        (
            one["case"],
            one["dtype"],
            f"right ({one['share_of_allowed_error']:.0%} of the allowed error)",
            f"{one['seconds'] * 1e3:.1f}",
            f"{one['gflops']:.0f}",
        )
        for one in report["cases"]
    ]
    columns = "B,H,Hkv,L,S,D", "dtype", "against float64", "ms", "GFLOP/s"
    console.print(common.table("", columns, rows))
