"""The inputs on which each family's candidates are checked and timed. None is the benchmark's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_attn import reference
from tvm_attn.parameters import PARAMETERS, TYPE_CODES, UNBOUNDED
from tvm_attn.runtime.recording import Shape
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import INT4, INT4_GROUPS, SCALED_DTYPES, KernelSpec, cached_bytes
from tvm_attn.tuning.slices import slice_of

_INT8_SCALE = 1 / 32
_INT4_SCALE = 1 / 4
# A larger tensor repeats its draws, since drawing would take longer than timing.
_MOST_DRAWS = 1_000_003
# Each timed decoding problem reads this much, so that together they outgrow a CPU's caches.
_UNCACHED_BYTES = 24 << 20


class Problem:
    """One call of a kernel, with its parameters by name. Those left out are null or 0.

    `result_and_limit` computes the exact result and the error that is allowed.
    """

    def __init__(
        self,
        spec: KernelSpec,
        result_and_limit: Callable[[], tuple[np.ndarray, float]],
        tensors: dict[str, np.ndarray],
        **values: float,
    ) -> None:
        self.result_and_limit = result_and_limit
        self.tensors = tensors
        self.out = tensors["out"]
        for name, array in tensors.items():
            values |= {name: array.ctypes.data, f"{name}_type": TYPE_CODES[array.dtype.name]}
            values |= {
                f"{name}_stride{n}": x // array.itemsize for n, x in enumerate(array.strides)
            }
        self.by_name = values
        self.parameters = PARAMETERS[spec.op]
        self.values = [values.get(name, 0) for name, _ in self.parameters]


def problems(spec: KernelSpec, threads: int, shapes: Sequence[Shape]) -> list[Problem]:
    """Returns the problem to check a candidate on, followed by those to time it on."""
    more = (threads + 1) // 2  # More threads get larger batches.
    if spec.family == "rows":
        return [
            _rotary(spec, L=33, D=26),
            _rotary(spec, L=2000 * more, D=64),
            _rotary(spec, L=200, D=128),
        ]
    if spec.family == "decode":
        row_bytes = cached_bytes(spec.dtype, spec.head_dim) + cached_bytes(
            spec.v_dtype, spec.value_dim
        )
        keys = _UNCACHED_BYTES // row_bytes // 8
        checked = Shape(batch=2, heads=6, kv_heads=2, queries=3, keys=1531, causal=True)
        usual = [
            Shape(batch=2 * more, heads=16, kv_heads=4, queries=1, keys=keys, causal=True),
            Shape(batch=2 * more, heads=4, kv_heads=4, queries=1, keys=keys, causal=True),
            Shape(batch=4 * more, heads=8, kv_heads=2, queries=1, keys=keys, causal=True),
            Shape(batch=2 * more, heads=12, kv_heads=2, queries=2, keys=keys, causal=True),
            Shape(batch=more, heads=16, kv_heads=1, queries=1, keys=keys, causal=True),
            Shape(batch=more, heads=3, kv_heads=1, queries=100, keys=1000, causal=True),
        ]
        if spec.is_cuda:
            usual = [
                Shape(batch=1, heads=28, kv_heads=4, queries=1, keys=5 * keys, causal=True),
                Shape(batch=48, heads=16, kv_heads=4, queries=1, keys=keys // 4, causal=True),
                Shape(batch=3, heads=12, kv_heads=12, queries=1, keys=keys // 2, causal=True),
                Shape(batch=2, heads=16, kv_heads=4, queries=1, keys=700, causal=True),
                Shape(batch=6, heads=24, kv_heads=4, queries=5, keys=keys, causal=True),
            ]
    else:
        checked = Shape(batch=2, heads=6, kv_heads=2, queries=203, keys=531, causal=True)
        usual = [
            Shape(batch=6 * more, heads=8, kv_heads=8, queries=160, keys=160),
            Shape(batch=more, heads=6, kv_heads=6, queries=448, keys=448),
            Shape(batch=more, heads=2, kv_heads=1, queries=1400, keys=1400, causal=True),
            Shape(batch=more, heads=8, kv_heads=8, queries=32, keys=1000),
        ]
        if spec.is_cuda:
            usual = [
                Shape(batch=8, heads=16, kv_heads=16, queries=1000, keys=1000),
                Shape(batch=1, heads=24, kv_heads=6, queries=6000, keys=6000, causal=True),
            ]
    make = {"quantized": _quantized, "backward": _backward}.get(spec.family, _attention)
    timed = dict.fromkeys(slice_of(shape, spec, threads) for shape in shapes or usual)
    first = (
        _backward(spec, *checked, is_checked=True) if make is _backward else make(spec, *checked)
    )
    return [first, *(make(spec, *shape) for shape in timed)]


def further_checks(spec: KernelSpec) -> list[Problem]:
    """Returns the problems that reach a loop which the first of `problems` does not."""
    return [_attention(spec, B=1, H=6, Hkv=2, L=29, S=531, causal=True)] if spec.is_cached else []


def _normal(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    generator = np.random.default_rng(shape)
    if dtype == INT4:
        return generator.integers(256, size=(*shape[:-1], shape[-1] // 2), dtype=np.uint8)
    values = generator.standard_normal(min(math.prod(shape), _MOST_DRAWS), "float32")
    if dtype == "int8":
        values = (values / _INT8_SCALE).round().clip(-127, 127)
    return np.resize(values.astype(numpy_dtype(dtype)), shape)


def _attention(
    spec: KernelSpec, B: int, H: int, Hkv: int, L: int, S: int, causal: bool = False
) -> Problem:
    q = _normal((B, H, L, spec.head_dim), "float32" if spec.dtype in SCALED_DTYPES else spec.dtype)
    k = _normal((B, Hkv, S, spec.head_dim), spec.dtype)
    v = _normal((B, Hkv, S + 1, spec.value_dim), spec.v_dtype)[:, :, :S]
    out = np.empty((B, H, L, spec.value_dim), q.dtype)
    tensors = {"q": q, "k": k, "v": v, "out": out, "lengths": np.full(B, S)}
    scales: dict[str, Any] = {}
    for name, dtype in ("k_scale", spec.dtype), ("v_scale", spec.v_dtype):
        if dtype == "int8":
            scales[name] = np.full((B, Hkv, S), _INT8_SCALE, "float32")
        if dtype == INT4:
            scales[name] = np.full((B, Hkv, S, INT4_GROUPS), _INT4_SCALE, "float16")
    tensors |= scales

    def result_and_limit() -> tuple[np.ndarray, float]:
        if spec.is_cached:
            cache = k, v, tensors["lengths"]
            return reference.result_and_limit(reference.decode, q, *cache, causal=causal, **scales)
        options = {"causal": causal, "align": "bottom_right"}
        exact, limit = reference.result_and_limit(reference.attention, q, k, v, **options)
        return exact, reference.dynamic_limit(exact) if spec.family == "dynamic" else limit

    sizes = _sizes(B, H, Hkv, L, S, causal)
    return Problem(spec, result_and_limit, tensors, **sizes, scale=spec.head_dim**-0.5)


def _backward(
    spec: KernelSpec,
    B: int,
    H: int,
    Hkv: int,
    L: int,
    S: int,
    causal: bool = False,
    is_checked: bool = False,
) -> Problem:
    """The three gradients are parts of one array, which is checked as a whole."""
    tensors = _attention(spec, B, H, Hkv, L, S, causal).tensors
    operands = [tensors[x] for x in "qkv"]
    options: dict[str, Any] = {"causal": causal, "align": "bottom_right"}
    # The time does not depend on these, so a timed problem goes without the real ones.
    out = np.zeros(tensors["out"].shape)
    lse = np.full((B, H, L), np.log(S))
    if is_checked:
        out, lse = reference.attention(*operands, **options)
    tensors["out"][...] = out
    dout = _normal((1, *out.shape), spec.dtype)[0]  # The first axis gives it a seed of its own.
    gradients = np.empty(sum(x.size for x in operands), dout.dtype)
    parts = np.split(gradients, np.cumsum([x.size for x in operands[:2]]))
    tensors |= {
        f"d{x}": part.reshape(tensors[x].shape) for x, part in zip("qkv", parts, strict=True)
    }
    tensors |= {"dout": dout, "lse": lse.astype(spec.real)}

    def result_and_limit() -> tuple[np.ndarray, float]:
        found = reference.results_and_limits(
            reference.attention_backward, dout, *operands, **options
        )
        return np.concatenate([x.ravel() for x, _ in found]), max(limit for _, limit in found)

    sizes = _sizes(B, H, Hkv, L, S, causal)
    problem = Problem(spec, result_and_limit, tensors, **sizes, scale=spec.head_dim**-0.5)
    problem.out = gradients
    return problem


def _sizes(B: int, H: int, Hkv: int, L: int, S: int, causal: bool) -> dict[str, int]:
    sizes = {
        "batch": B,
        "heads": H,
        "kv_heads": Hkv,
        "queries": L,
        "keys": S,
        "page_size": S,
        "pages": B,
    }
    return sizes | {"left": UNBOUNDED, "right": 0 if causal else UNBOUNDED, "bottom_right": 1}


def _quantized(
    spec: KernelSpec, B: int, H: int, Hkv: int, L: int, S: int, causal: bool = False
) -> Problem:
    # Each tensor has a scale and a zero point.
    pairs = {"q": (2**-5, 120), "k": (2**-5, 131), "v": (2**-5, 140), "p": (2**-10, 0)}
    pairs |= {"out": (2**-8, 128)}
    shapes = (B, H, L, spec.head_dim), (B, Hkv, S, spec.head_dim), (B, Hkv, S, spec.value_dim)
    tensors = {
        x: reference.quantize(_normal(shape, "float32"), pairs[x])
        for x, shape in zip("qkv", shapes, strict=True)
    }

    def result_and_limit() -> tuple[np.ndarray, float]:
        options: dict[str, Any] = {f"{x}_quant": pair for x, pair in pairs.items()}
        options |= {"causal": causal, "align": "bottom_right"}
        exact, ties = reference.quantized_attention(*map(tensors.__getitem__, "qkv"), **options)
        return exact, 1 + float(ties.max())

    tensors["out"] = np.empty((B, H, L, spec.value_dim), np.uint8)
    values = _sizes(B, H, Hkv, L, S, causal) | {f"{x}_zero": pairs[x][1] for x in pairs}
    scales = {"scale": spec.head_dim**-0.5 * 2**-10, "p_scale": 2**-10, "out_factor": 2**-7}
    return Problem(spec, result_and_limit, tensors, **values, **scales)


def _rotary(spec: KernelSpec, L: int, D: int, H: int = 12) -> Problem:
    x = _normal((1, H, L, D), "float64" if spec.real == "float64" else "bfloat16")
    cos, sin = _normal((2, L, D // 2), "float32")
    tensors = {"x": x, "out": np.empty(x.shape, spec.real), "cos": cos, "sin": sin}

    def result_and_limit() -> tuple[np.ndarray, float]:
        exact = reference.rotary(x, cos, sin, np.arange(L))
        return exact, 1e-5 * float(np.abs(exact).max())

    sizes = {"batch": 1, "heads": H, "rotated_heads": H, "width": D, "tokens": L, "length": L}
    return Problem(spec, result_and_limit, tensors, **sizes, max_positions=L, parts=1, pairs=D // 2)
