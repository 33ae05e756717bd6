"""Times tiny calls beside PyTorch's. Run it as `python -m tvm_attn.bench.overhead`."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import tvm_attn

_CALLS = 1000
_ROUNDS = 40
_WIDTH = 64


def tiny_calls(place: Callable[[np.ndarray], object]) -> dict[str, Callable[[], object]]:
    """Returns calls on one query and one key, with tensors that `place` makes."""
    q, k, v = (place(np.ones((1, 1, 1, _WIDTH), np.float32)) for _ in range(3))
    rows, qkv = (place(np.ones((1, heads, _WIDTH), np.float32)) for heads in (1, 3))
    zero, one, offsets, table = (place(np.array(x, np.int32)) for x in ([0], [1], [0, 1], [[0]]))
    return {
        "attention": lambda: tvm_attn.attention(q, k, v),
        "decode": lambda: tvm_attn.decode(q, k, v, one),
        "paged_attention": lambda: tvm_attn.paged_attention(rows, k, v, offsets, one, table),
        "decode_step": lambda: tvm_attn.decode_step(qkv, k, v, zero),
    }


def report(calls: dict[str, Callable[[], object]]) -> None:
    """The calls take turns with PyTorch's own on the CPU, and the best time of each counts."""
    q, k, v = torch.ones(3, 1, 1, 1, _WIDTH)
    calls = {"PyTorch": lambda: scaled_dot_product_attention(q, k, v)} | calls
    rounds = [[timeit.timeit(x, number=_CALLS) for x in calls.values()] for _ in range(_ROUNDS)]
    best = np.min(rounds, axis=0) / _CALLS
    for name, seconds in zip(calls, best, strict=True):
        print(f"{name:28} {seconds * 1e6:5.1f} us, {seconds / best[0]:.2f} times PyTorch's")


def main() -> None:
    places: dict[str, Callable[[np.ndarray], object]] = {"torch": torch.tensor, "NumPy": np.array}
    if torch.cuda.is_available():
        places["CUDA"] = lambda array: torch.tensor(array, device="cuda")
    report(
        {
            f"{name}, {kind}": call
            for kind, place in places.items()
            for name, call in tiny_calls(place).items()
        }
    )


if __name__ == "__main__":
    main()
