"""The operators by their definition, in float64 NumPy. Only checks use these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

_RELATIVE_ERROR = {"float32": 1e-5, "float64": 1e-12}
_TIE = 1e-5  # In float32, a probability this close to a tie may round either way.
_BLURS = 3  # One draw of the rounding errors may be far below their usual size in a short sequence.
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}


def attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Returns out and lse for `[B,H,L,D]` operands, with the options of `probabilities`."""
    p, lse, seen = probabilities(q, k, **options)
    v = v.astype(np.float64).repeat(q.shape[1] // max(k.shape[1], 1), 1)
    is_finite = np.isfinite(v)
    with np.errstate(all="ignore"):
        out = p @ np.where(is_finite, v, 0)
        # A value that is not finite reaches only the rows that see it.
        for j in np.flatnonzero(~is_finite.all((0, 1, 3))):
            reaches = seen[..., j, None] & ~is_finite[:, :, None, j]
            out += np.where(reaches, p[..., j, None] * v[:, :, None, j], 0)
        return np.where(seen.any(-1, keepdims=True), out, 0), lse


def probabilities(
    q: np.ndarray,
    k: np.ndarray,
    *,
    mask: np.ndarray | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    positions: np.ndarray | None = None,
    rounded: Callable[[np.ndarray], np.ndarray] = lambda exact: exact,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the probabilities, the lse, and which pairs are seen.

    `rounded` is applied to the scores and to the probabilities.
    Mods get arrays that broadcast, so they have to be written for NumPy. `positions` gives
    each key another position than its index, and the queries are then the last keys.
    """
    group = q.shape[1] // max(k.shape[1], 1)
    q, k = (x.astype(np.float64) for x in (q, k.repeat(group, 1)))
    queries = q.shape[2]
    keys = k.shape[2]
    position = np.arange(queries)[:, None] + (keys - queries if align == "bottom_right" else 0)
    key_position = np.arange(keys)
    if positions is not None:
        position = positions[keys - queries :, None]
        key_position = positions
    ahead = key_position - position
    left, right = window or (None, None)
    seen = (ahead <= 0) if causal else np.ones_like(ahead, bool)
    if left is not None:
        seen = seen & (ahead >= -left)
    if right is not None:
        seen = seen & (ahead <= right)

    with np.errstate(all="ignore"):
        scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        b, h, _, j = np.ix_(*(np.arange(n) for n in scores.shape[:3]), key_position)
        if score_mod:
            scores = np.broadcast_to(score_mod(scores, b, h, position, j), scores.shape) * 1.0
        if mask_mod:
            seen = seen & mask_mod(b, h, position, j)
        scores = rounded(scores)
        if mask is not None and mask.dtype == bool:
            seen = seen & mask
        elif mask is not None:
            bias = mask.astype(np.float64)
            scores, seen = scores + bias, seen & (bias != -np.inf)
        scores = np.where(seen, scores, -np.inf)
        seen = seen & (scores != -np.inf) if score_mod else seen

        sink = -np.inf if sinks is None else sinks.astype(np.float64)[:, None, None]
        row_max = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
        row_max = np.where(row_max == -np.inf, 0, row_max)
        weights = np.exp(scores - row_max)
        total = weights.sum(-1, keepdims=True) + np.exp(sink - row_max)
        p = np.where(seen.any(-1, keepdims=True), rounded(weights / total), 0)
        return p, (row_max + np.log(total))[..., 0], seen


def attention_backward(
    dout: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    dlse: np.ndarray | float = 0,
    kept: np.ndarray | float = 1,
    **options: Any,
) -> list[np.ndarray]:
    """Returns dq, dk and dv. `kept` is dropout's factor for each pair."""
    rounded = options.get("rounded", lambda exact: exact)
    group = q.shape[1] // k.shape[1]
    p, lse, _ = probabilities(q, k, **options)
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    dout, q, keys, values = (
        x.astype(np.float64) for x in (dout, q, k.repeat(group, 1), v.repeat(group, 1))
    )
    dp = rounded(dout @ values.swapaxes(2, 3)) * kept
    ds = p * (dp - (p * dp).sum(-1, keepdims=True) + np.broadcast_to(dlse, lse.shape)[..., None])
    if cap := options.get("softcap"):
        ds /= np.cosh(q @ keys.swapaxes(2, 3) * scale / cap) ** 2
    ds = rounded(ds) * scale

    def shared(gradient: np.ndarray, like: np.ndarray) -> np.ndarray:
        total = gradient.reshape(len(q), like.shape[1], group, *like.shape[2:]).sum(2)
        return total if len(like) == len(q) else total.sum(0, keepdims=True)

    return [
        ds @ keys,
        shared(ds.swapaxes(2, 3) @ q, k),
        shared((p * kept).swapaxes(2, 3) @ dout, v),
    ]


def varlen_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cu_seqlens_q: np.ndarray,
    cu_seqlens_k: np.ndarray,
    *,
    align: str = "bottom_right",
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    out, lse = np.zeros((*q.shape[:2], v.shape[2])), np.zeros(q.shape[1::-1])
    for (q0, q1), (k0, k1) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        sequence = (x.swapaxes(0, 1)[None] for x in (q[q0:q1], k[k0:k1], v[k0:k1]))
        sequence_out, sequence_lse = attention(*sequence, align=align, **options)
        out[q0:q1] = sequence_out[0].swapaxes(0, 1)
        lse[:, q0:q1] = sequence_lse[0]
    return out, lse


def rotation(width: int) -> np.ndarray:
    """Returns the orthogonal matrix R of a 4-bit cache, which stores `row @ R`."""
    size = width & -width
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    # Coefficient c of each block of `size` columns comes before coefficient c + 1 of any.
    blocks = np.einsum("ab,ic->aicb", np.eye(width // size), hadamard).reshape(width, width)
    signs = [(-1) ** (column & column >> 1).bit_count() for column in range(width)]
    return np.array(signs)[:, None] * blocks / np.sqrt(size)


def cached_values(
    cache: np.ndarray, scale: np.ndarray | float | None = None, blur: int = 0
) -> np.ndarray:
    """Returns the keys or the values that a cache stands for.

    With a seed as `blur`, integers move by up to half a step, as rounding has moved them.
    """
    scale = np.asarray(1 if scale is None else scale, np.float64)
    with np.errstate(all="ignore"):
        levels = cache.astype(np.float64)
        if cache.dtype == np.uint8:
            nibbles = np.stack([cache & 15, cache >> 4], -1)
            levels = nibbles.reshape(*cache.shape[:-1], _head_size(cache)) - 7.5
        if blur and cache.dtype.kind in "iu":
            levels += np.random.default_rng([blur, *levels.shape]).uniform(-0.5, 0.5, levels.shape)
        if cache.dtype != np.uint8:
            return levels * scale[..., None]
        width = levels.shape[-1]
        return levels * scale[..., np.arange(width) // 8 % 4] @ rotation(width).T


def _head_size(cache: np.ndarray) -> int:
    return cache.shape[-1] * (2 if cache.dtype == np.uint8 else 1)


def _gathered(
    cache: np.ndarray, scale: np.ndarray | float | None, page: np.ndarray, slot: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    scales = np.asarray(1 if scale is None else scale)
    scales = np.broadcast_to(scales, cache.shape[:3] + scales.shape[3:])
    return cache[page, :, slot], scales[page, :, slot]


def decode(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    lengths: np.ndarray,
    *,
    page_table: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    k_scale: np.ndarray | float | None = None,
    v_scale: np.ndarray | float | None = None,
    causal: bool = True,
    blur: int = 0,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    out, lse = np.zeros((*q.shape[:3], _head_size(v_cache))), np.zeros(q.shape[:3])
    mods = {name: options[name] for name in ("score_mod", "mask_mod") if options.get(name)}
    for b, length in enumerate(lengths):
        page = np.full(length, b)
        slot = np.arange(length)
        if page_table is not None:
            entry, slot = np.divmod(slot, k_cache.shape[2])
            page = page_table[b, entry]
        k = cached_values(*_gathered(k_cache, k_scale, page, slot), blur)
        v = cached_values(*_gathered(v_cache, v_scale, page, slot), blur)
        if mask is not None:
            options["mask"] = np.broadcast_to(mask, (*q.shape[:3], mask.shape[-1]))[b, ..., :length]
        for name, mod in mods.items():
            options[name] = functools.partial(_in_sequence, mod, b)
        sequence = q[b : b + 1], k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None]
        out[b], lse[b] = attention(*sequence, causal=causal, align="bottom_right", **options)
        # A query that comes before all keys is idle, and has no sink either.
        right = 0 if causal else (options.get("window") or (None, None))[1]
        if right is not None or not length:
            lse[b, :, : max(q.shape[2] - length - (right if length else 0), 0)] = -np.inf
    return out, lse


def paged_attention(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    cu_seqlens_q: np.ndarray,
    lengths: np.ndarray,
    page_table: np.ndarray,
    *,
    tree_mask: np.ndarray | None = None,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    out, lse = np.zeros((*q.shape[:2], _head_size(v_cache))), np.zeros(q.shape[1::-1])
    for b, (start, stop) in enumerate(pairwise(cu_seqlens_q)):
        own: dict[str, Any] = options | {"page_table": page_table[b : b + 1]}
        for name in ("score_mod", "mask_mod"):
            if name in options:
                own[name] = functools.partial(_in_sequence, options[name], b)
        if tree_mask is not None:
            tree = tree_mask[start:stop, : stop - start]
            older = lengths[b] - (stop - start)
            own["mask"] = np.pad(tree, ((0, 0), (older, 0)), constant_values=True)
            own["positions"] = np.concatenate([np.arange(older), older + tree.sum(1) - 1])
            own["causal"] = False
        queries = q[start:stop].swapaxes(0, 1)[None]
        own_out, own_lse = decode(queries, k_cache, v_cache, lengths[b : b + 1], **own)
        out[start:stop] = own_out[0].swapaxes(0, 1)
        lse[:, start:stop] = own_lse[0]
    if options.get("sinks") is not None:  # Unlike in `decode`, no row is idle and without its sink.
        lse = np.maximum(lse, np.asarray(options["sinks"], np.float64)[:, None])
    return out, lse


def _in_sequence(mod: Callable[..., Any], b: int, *arguments: np.ndarray) -> Any:
    """Calls a mod that sees a batch of one with the index of sequence b."""
    *score, batch, head, query, key = arguments
    return mod(*score, batch + b, head, query, key)


def rotary(
    x: np.ndarray, cos: np.ndarray, sin: np.ndarray, positions: np.ndarray, rope: str = "neox"
) -> np.ndarray:
    """`positions` broadcasts to all of `x`'s axes but the last."""
    pairs = np.arange(cos.shape[1])
    result = x.astype(np.float64)
    first, second = (pairs, pairs + len(pairs)) if rope == "neox" else (2 * pairs, 2 * pairs + 1)
    angle = cos[positions].astype(np.float64) + 1j * sin[positions].astype(np.float64)
    rotated = (result[..., first] + 1j * result[..., second]) * angle
    result[..., first], result[..., second] = rotated.real, rotated.imag
    return result


def quantized_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    p_quant: tuple[float, int],
    out_quant: tuple[float, int],
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output, and by how many levels ties in rounding the probabilities may move it."""
    q, k, v = (
        dequantize(x, options.pop(f"{n}_quant")) for x, n in zip((q, k, v), "qkv", strict=True)
    )
    p = probabilities(q, k, **options)[0]
    v = v.repeat(q.shape[1] // max(k.shape[1], 1), 1)
    low, exact, high = (
        dequantize(quantize(p * (1 + nudge), p_quant), p_quant) for nudge in (-_TIE, 0, _TIE)
    )
    return quantize(exact @ v, out_quant), (high - low) @ np.abs(v) / out_quant[0]


def quantize(x: np.ndarray, quant: tuple[float, int]) -> np.ndarray:
    levels = np.round(x.astype(np.float64) / np.float32(quant[0]))
    return (levels + quant[1]).clip(0, 255).astype(np.uint8)


def dequantize(x: np.ndarray, quant: tuple[float, int]) -> np.ndarray:
    return (x.astype(np.float64) - quant[1]) * np.float32(quant[0])


def dynamic_limit(exact: np.ndarray) -> float:
    """Returns the largest error of `quantize="int8"` on unit-normal inputs."""
    return 0.04 * float(np.abs(exact[np.isfinite(exact)]).max(initial=0))


def distance(result: np.ndarray, exact: np.ndarray) -> float:
    """Returns the largest error. A NaN that `exact` lacks makes it NaN, which meets no limit."""
    result = result.astype(np.float64)
    agree = (result == exact) | (np.isnan(result) & np.isnan(exact))
    return float(np.abs(result[~agree] - exact[~agree]).max(initial=0))


def result_and_limit(
    definition: Callable[..., Any], *operands: np.ndarray, **options: Any
) -> tuple[np.ndarray, float]:
    """Returns the exact output, and the largest error that the accuracy rule allows.

    In 16 bits that is twice the error of eager attention with its scores and probabilities rounded
    to the dtype, plus one rounding of the output. Otherwise it is a share of the largest output.
    """
    exact, limit = results_and_limits(
        lambda *x, **y: definition(*x, **y)[:1], *operands, **options
    )[0]
    return exact, limit + integer_allowances(definition, *operands, **options)[0]


def integer_allowances(
    definition: Callable[..., Any], *operands: np.ndarray, **options: Any
) -> list[float]:
    """Returns what integer products may add to the errors of the output and of the lse.

    That is a tenth of what the rounding of an integer cache costs, and otherwise 0.
    """
    if not any(cache.dtype.kind in "iu" for cache in operands[1:3]):
        return [0, 0]
    exact, *draws = (definition(*operands, **options, blur=seed) for seed in range(_BLURS + 1))
    return [max(distance(exact[n], blurred[n]) for blurred in draws) / 10 for n in range(2)]


def results_and_limits(
    definition: Callable[..., Any], *operands: np.ndarray, **options: Any
) -> list[tuple[np.ndarray, float]]:
    """`result_and_limit` for each of a definition's results."""
    dtype = operands[0].dtype
    results = definition(*operands, **options)
    largest = [float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in results]
    if dtype.name in _RELATIVE_ERROR:
        return [
            (x, _RELATIVE_ERROR[dtype.name] * top) for x, top in zip(results, largest, strict=True)
        ]
    eager = definition(*operands, **options, rounded=lambda x: x.astype(dtype).astype(float))
    return [
        (exact, 2 * distance(rough, exact) + _ROUNDING[dtype.name] * top)
        for exact, rough, top in zip(results, eager, largest, strict=True)
    ]
