"""Compares the formats of a KV cache: their bytes, their speed, and a model's perplexity.

Run it as `python -m tvm_attn.bench.cache_formats`. It downloads the model.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data import topics
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import tvm_attn
from tvm_attn.runtime.cpu import cpu_name, permitted_tier
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import FLOAT8, INT4, INT4_GROUPS

# Each is the format of the keys and that of the values. The others are compared with the first.
FORMATS = [
    ("float16", "float16"),
    (FLOAT8, FLOAT8),
    ("int8", "int8"),
    ("int8", INT4),
    (INT4, INT4),
]
# B, H, Hkv, S and D of caches that are far larger than a CPU's own.
SHAPES = [
    (1, 32, 8, 32768, 128),
    (32, 32, 8, 2048, 128),
    (4, 32, 32, 4096, 128),
    (4, 64, 8, 8192, 128),
    (32, 9, 3, 8192, 64),
]
PREFILL = (1, 32, 8, 4096, 128)
CHUNK = 512  # The prefill has so many queries.
_DRAWN_KEYS = 1024
_ROUNDS = 15


def new_cache(name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns an empty cache with its usual scales."""
    *slots, width = shape
    if name == INT4:
        return np.zeros((*slots, width // 2), "uint8"), np.zeros((*slots, INT4_GROUPS), "float16")
    return np.zeros(shape, numpy_dtype(name)), np.zeros(
        slots, "float32"
    ) if name == "int8" else None


def token_bytes(formats: tuple[str, str], width: int) -> int:
    """Returns the bytes of one token's key and value in one KV head."""
    arrays = (x for name in formats for x in new_cache(name, (1, 1, 1, width)))
    return sum(x.nbytes for x in arrays if x is not None)


def speedups(shape: tuple[int, ...], queries: int) -> list[float]:
    """Times all formats in turn, so that they share the machine's moods."""
    calls = [_decoder(formats, shape, queries) for formats in FORMATS]
    rounds = [[_seconds(call) for call in calls] for _ in range(_ROUNDS)]
    return [statistics.median(x[0] / x[n] for x in rounds) for n in range(len(FORMATS))]


def _decoder(
    formats: tuple[str, str], shape: tuple[int, ...], queries: int
) -> Callable[[], object]:
    batch, heads, kv_heads, keys, width = shape
    generator = np.random.default_rng(0)
    q = generator.standard_normal((batch, heads, queries, width), "float32").astype("float16")
    drawn = generator.standard_normal((2, 1, kv_heads, _DRAWN_KEYS, width), "float32")
    new = np.broadcast_to(drawn, (2, batch, *drawn.shape[2:]))
    (k, k_scale), (v, v_scale) = (new_cache(x, (batch, kv_heads, keys, width)) for x in formats)
    scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
    for start in range(0, keys, _DRAWN_KEYS):
        tvm_attn.write_cache(new[0], new[1], k, v, starts=np.full(batch, start), **scales)
    call = functools.partial(tvm_attn.decode, q, k, v, np.full(batch, keys), **scales)
    call()  # This may compile.
    return call


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def perplexities(name: str, text: str, length: int, windows: int) -> list[float]:
    """Every token attends to its window's earlier ones through the cache, and to itself too."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tvm_attn.transformers import InPlaceCache, register

    register()

    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    if tokens.shape[1] < length * windows:
        raise ValueError(f"--text: got {tokens.shape[1]} tokens, expected {length * windows}")
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="tvm_attn", dtype=torch.float32
    )
    starts = np.linspace(0, tokens.shape[1] - length, windows).astype(int)

    def loss(start: int, formats: tuple[str, str]) -> float:
        dtypes: list[Any] = [x if x == INT4 else getattr(torch, x) for x in formats]
        window = tokens[:, start : start + length]
        with torch.no_grad():
            cache = InPlaceCache(dtype=dtypes[0], value_dtype=dtypes[1])
            return float(model(window, labels=window, cache=cache).loss)

    return [math.exp(statistics.mean(loss(x, formats) for x in starts)) for formats in FORMATS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "perplexity"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="in UTF-8; default: Python's language reference")
    parser.add_argument("--length", type=int, default=1024, help="of a window")
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args()
    if options.length < 2 or options.windows < 1:
        parser.error("--length and --windows: expected at least 2 tokens and 1 window")
    rows = {"bytes at D = 128": [str(token_bytes(x, 128)) for x in FORMATS]}
    if options.only != "speed":
        text = "\n".join(dict.fromkeys(topics.topics.values()))
        if options.text:
            try:
                text = options.text.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                parser.error(f"--text: cannot read {options.text} as UTF-8: {error}")
        found = perplexities(options.model, text, options.length, options.windows)
        rows["perplexity"] = [f"{x:.3f} ({x / found[0] - 1:+.2%})" for x in found]
    if options.only != "perplexity":
        by_shape = {",".join(map(str, shape)): speedups(shape, 1) for shape in SHAPES}
        by_shape["mean"] = [*map(statistics.geometric_mean, zip(*by_shape.values(), strict=True))]
        by_shape["prefill"] = speedups(PREFILL, CHUNK)
        rows |= {name: [f"{x:.2f}" for x in own] for name, own in by_shape.items()}
    names = [" + ".join(dict.fromkeys(formats)) for formats in FORMATS]
    machine = f"{cpu_name()}, tier {permitted_tier()}, {tvm_attn.get_num_threads()} threads"
    table = Table("", *names, title=machine, caption="Speeds are relative to float16's.")
    for name, own in rows.items():
        table.add_row(name, *own)
    Console().print(table)


if __name__ == "__main__":
    main()
