"""Prints the accuracy figures of docs/quantized.md. It needs the `transformers` extra."""

from __future__ import annotations

import random
import re
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, AutoTokenizer
from transformers.masking_utils import sdpa_mask

import tvm_attn
import tvm_attn.transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_pairs_of_layer: dict[Any, dict[str, Any]] = {}


def static(q: Any, k: Any, v: Any, pairs: dict[str, Any], **options: Any) -> Any:
    named = zip("qkv", (q, k, v), strict=True)
    levels = (tvm_attn.quantize(x, pairs[f"{name}_quant"]) for name, x in named)
    out = tvm_attn.quantized_attention(*levels, **pairs, **options)
    return tvm_attn.dequantize(out, pairs["out_quant"])


def static_layer(layer: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    """Each layer calibrates on the first batch that it sees."""
    if layer not in _pairs_of_layer:
        _pairs_of_layer[layer] = tvm_attn.calibrate(q, k, v, mask=mask)
    return static(q, k, v, _pairs_of_layer[layer], mask=mask).transpose(1, 2), None


def embed(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states: torch.Tensor = model(**inputs).last_hidden_state * inputs.attention_mask[..., None]
    return states.sum(1)


def minilm() -> None:
    """On Python's language reference, which comes with the interpreter."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z][a-zA-Z ,]{30,200}\.(?= )", text)))
    random.Random(0).shuffle(sentences)
    sample, sentences = sentences[:64], sentences[64:320]
    passages = [" ".join(sentences[n : n + 16]) for n in range(0, len(sentences), 16)]
    tvm_attn.transformers.register()
    AttentionInterface.register("static", static_layer)
    AttentionMaskInterface.register("static", sdpa_mask)
    tokenizer, exact = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    for mode in ("static", "tvm_attn_int8"):
        model = AutoModel.from_pretrained(MODEL, attn_implementation=mode)
        embed(model, tokenizer, sample)
        for name, texts in (("sentences", sentences), ("passages", passages)):
            cosine = torch.cosine_similarity(*(embed(x, tokenizer, texts) for x in (model, exact)))
            print(
                f"{mode}, {len(texts)} {name}: mean {cosine.mean():.5f}, least {cosine.min():.5f}"
            )


def long_rows() -> None:
    """V is all ones, so the output is the share of each row's probability that survived."""
    for keys in (128, 512, 2048, 8192, 32768):
        q, k = np.random.default_rng(0).standard_normal((2, 1, 1, keys, 64), "float32")
        q, v = q[:, :, :128], np.ones_like(k)
        # `calibrate` would refuse rows this long, so it gets the same keys in short sequences.
        short = [x.reshape(-1, 1, 128, 64) for x in (k, v)]
        pairs = tvm_attn.calibrate(q.repeat(keys // 128, 0), *short)
        pairs |= {"p_quant": (1 / 255, 0), "out_quant": (1 / 200, 0)}
        kept = static(q, k, v, pairs).mean(), tvm_attn.attention(q, k, v, quantize="int8").mean()
        print(f"{keys} keys: static keeps {kept[0]:.1%}, dynamic {kept[1]:.1%}")


if __name__ == "__main__":
    with torch.no_grad():
        minilm()
    long_rows()
