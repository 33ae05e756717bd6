"""Common score and mask mods. `i` is the query's index and `j` the key's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.ops import scalars
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.tensors import Tensor
from tvm_attn.tracing.values import capture

Mod = Callable[..., Any]
# A mod is called with traced values when its kernel is built, and with arrays by the reference.
Index = Any


def and_masks(*mask_mods: Mod) -> Mod:
    """Return a mask mod that shows the pairs which all of these show."""
    return _combined(operator.and_, True, mask_mods)


def or_masks(*mask_mods: Mod) -> Mod:
    """Return a mask mod that shows the pairs which any of these shows."""
    return _combined(operator.or_, False, mask_mods)


def _combined(combine: Callable[[Any, Any], Any], of_none: bool, mods: tuple[Mod, ...]) -> Mod:
    for mod in mods:
        if not callable(mod):
            raise TypeError(f"mask_mods: got {type(mod).__name__}, expected functions")
    return lambda *place: functools.reduce(combine, (mod(*place) for mod in mods), of_none)


def alibi(heads: int) -> Mod:
    """Lower each score by the pair's distance, times a slope that halves 8 times over the heads."""
    whole = 2 ** (scalars.integer("heads", heads, 1).bit_length() - 1)
    # Heads beyond a power of two take every other slope of the next one.
    exponents = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    slopes = capture(np.exp2(-8 * exponents / whole))
    return lambda score, b, h, i, j: score - slopes[h].astype(score.dtype) * abs(i - j)


def softcap(cap: float) -> Mod:
    """Bound each score smoothly, as `cap * tanh(score / cap)`."""
    if scalars.number("cap", cap, "float32") <= 0:
        raise ValueError(f"cap: got {cap!r}, expected a positive number")
    return lambda score, b, h, i, j: cap * np.tanh(score * (1 / cap))


def relative_bias(table: Tensor) -> Mod:
    """Add `table[h, R + j - i]`, from `[H, 2R+1]`. Farther keys take the entries at its ends."""
    biases = capture(table)
    if biases.ndim != 2 or biases.shape[1] % 2 == 0:
        raise ValueError(f"table: got shape {biases.shape}, expected [H, 2R+1]")
    reach = biases.shape[1] // 2
    return lambda score, b, h, i, j: score + biases[h, np.clip(j - i, -reach, reach) + reach]


def causal(b: Index, h: Index, i: Index, j: Index) -> Any:
    """Show each query the keys up to its own index."""
    return j <= i


def sliding_window(left: int | None, right: int | None = 0) -> Mod:
    """Show the keys from `i - left` to `i + right`, as `attention`'s `window` does."""
    left, right = (UNBOUNDED if side is None else side for side in (left, right))
    return lambda b, h, i, j: (i - j <= left) & (j - i <= right)


def prefix_lm(length: Tensor | int) -> Mod:
    """Show the causal keys, and the first `length` to all. `length` is one number, or `[B]`."""
    lengths = capture(length) if len(getattr(length, "shape", None) or np.shape(length)) else None
    return lambda b, h, i, j: (j <= i) | (j < (length if lengths is None else lengths[b]))


def documents(ids: Tensor) -> Mod:
    """Show each token those with the same id. `ids` is `[tokens]` or `[B, tokens]`."""
    table = capture(ids)
    if table.ndim == 1:
        return lambda b, h, i, j: table[i] == table[j]
    return lambda b, h, i, j: table[b, i] == table[b, j]


def neighborhood_2d(height: int, width: int, size: int) -> Mod:
    """Show each pixel a square of an odd `size` around it, moved inward at the image's edges."""
    if scalars.integer("size", size, 1, min(height, width)) % 2 == 0:
        raise ValueError(f"size: got {size}, expected an odd number")
    reach = size // 2

    def is_near(own: Index, other: Index, extent: int) -> Any:
        return abs(np.clip(own, reach, extent - 1 - reach) - other) <= reach

    return lambda b, h, i, j: (
        is_near(i // width, j // width, height) & is_near(i % width, j % width, width)
    )
