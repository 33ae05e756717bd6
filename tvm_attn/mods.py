"""Common score and mask mods. `i` is the query's index and `j` the key's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.ops import scalars
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.tracing.values import capture

Mod = Callable[..., Any]


def and_masks(*mask_mods: Mod) -> Mod:
    """Shows the pairs that all of them show."""
    return _combined(operator.and_, True, mask_mods)


def or_masks(*mask_mods: Mod) -> Mod:
    """Shows the pairs that any of them shows."""
    return _combined(operator.or_, False, mask_mods)


def _combined(combine: Callable[[Any, Any], Any], of_none: bool, mods: tuple[Mod, ...]) -> Mod:
    for mod in mods:
        if not callable(mod):
            raise TypeError(f"mask_mods: got {type(mod).__name__}, expected functions")
    return lambda *place: functools.reduce(combine, (mod(*place) for mod in mods), of_none)


def alibi(heads: int) -> Mod:
    """Lowers a score by its distance, times a slope that halves 8 times over the heads."""
    whole = 2 ** (scalars.integer("heads", heads, 1).bit_length() - 1)
    # Heads beyond a power of two take every other slope of the next one.
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    slopes = capture(np.exp2(-8 * steps / whole))
    return lambda score, b, h, i, j: score - slopes[h].astype(score.dtype) * abs(i - j)


def softcap(cap: float) -> Mod:
    if scalars.number("cap", cap, "float32") <= 0:
        raise ValueError(f"cap: got {cap!r}, expected a positive number")
    return lambda score, b, h, i, j: cap * np.tanh(score * (1 / cap))


def relative_bias(table: Any) -> Mod:
    """Adds `table[h, R + j - i]`, from `[H, 2R+1]`. Farther keys take the entries at its ends."""
    biases = capture(table)
    if biases.ndim != 2 or biases.shape[1] % 2 == 0:
        raise ValueError(f"table: got shape {biases.shape}, expected [H, 2R+1]")
    reach = biases.shape[1] // 2
    return lambda score, b, h, i, j: score + biases[h, np.clip(j - i, -reach, reach) + reach]


def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def sliding_window(left: int | None, right: int | None = 0) -> Mod:
    """As `attention`'s `window`."""
    left, right = (UNBOUNDED if side is None else side for side in (left, right))
    return lambda b, h, i, j: (i - j <= left) & (j - i <= right)


def prefix_lm(length: Any) -> Mod:
    """Causal, but all see the first keys. `length` is one number, or `[B]`."""
    lengths = capture(length) if len(getattr(length, "shape", None) or np.shape(length)) else None
    return lambda b, h, i, j: (j <= i) | (j < (length if lengths is None else lengths[b]))


def documents(ids: Any) -> Mod:
    """A token sees those with its id. `ids` is `[tokens]` or `[B, tokens]`."""
    table = capture(ids)
    if table.ndim == 1:
        return lambda b, h, i, j: table[i] == table[j]
    return lambda b, h, i, j: table[b, i] == table[b, j]


def neighborhood_2d(height: int, width: int, size: int) -> Mod:
    """A pixel sees a square of an odd `size` around it, which moves inward at the image's edges."""
    if scalars.integer("size", size, 1, min(height, width)) % 2 == 0:
        raise ValueError(f"size: got {size}, expected an odd number")
    reach = size // 2

    def is_near(own: Any, other: Any, extent: int) -> Any:
        return abs(np.clip(own, reach, extent - 1 - reach) - other) <= reach

    return lambda b, h, i, j: (
        is_near(i // width, j // width, height) & is_near(i % width, j % width, width)
    )
