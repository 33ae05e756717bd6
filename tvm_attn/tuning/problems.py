"""The inputs on which each family's candidates are checked and timed. None is the benchmark's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_attn import reference
from tvm_attn.parameters import PARAMETERS, TYPE_CODES, UNBOUNDED
from tvm_attn.runtime.recording import Shape
from tvm_attn.runtime.tensors import numpy_dtype
from tvm_attn.spec import KernelSpec

_INT8_STEP = 1 / 32
_MOST_EXACT_PAIRS, _MOST_ELEMENTS = 2**21, 2**27
_UNCACHED_BYTES = 24 << 20  # for each timed decode; together they outgrow a CPU's caches


class Problem:
    """A call's arguments by name. Those left out are null or 0."""

    def __init__(
        self,
        spec: KernelSpec,
        result_and_limit: Callable[[], tuple[np.ndarray, float]],
        tensors: dict[str, np.ndarray],
        **values: float,
    ) -> None:
        self.result_and_limit, self.tensors, self.out = result_and_limit, tensors, tensors["out"]
        for name, array in tensors.items():
            values |= {name: array.ctypes.data, f"{name}_type": TYPE_CODES[array.dtype.name]}
            values |= {
                f"{name}_stride{n}": x // array.itemsize for n, x in enumerate(array.strides)
            }
        self.by_name, self.parameters = values, PARAMETERS[spec.op]
        self.values = [values.get(name, 0) for name, _ in self.parameters]


def problems(spec: KernelSpec, threads: int, shapes: Sequence[Shape]) -> list[Problem]:
    """The one to check, then those to time."""
    more = (threads + 1) // 2
    if spec.family == "rows":
        return [_rotary(spec, *sizes) for sizes in ((33, 26), (2000 * more, 64), (200, 128))]
    if spec.family == "decode":
        row_bytes = (spec.head_dim + spec.value_dim) * numpy_dtype(spec.dtype).itemsize
        keys, checked = _UNCACHED_BYTES // row_bytes // 8, Shape(2, 6, 2, 3, 1531, True)
        rows = (2, 16, 4, 1), (2, 4, 4, 1), (4, 8, 2, 1), (2, 12, 2, 2)
        usual = [Shape(B * more, H, Hkv, L, keys, True) for B, H, Hkv, L in rows]
        usual += [Shape(more, 16, 1, 1, keys, True), Shape(more, 3, 1, 100, 1000, True)]
    else:
        checked = Shape(2, 6, 2, 203, 531, True)
        usual = [Shape(6 * more, 8, 8, 160, 160), Shape(more, 6, 6, 448, 448)]
        usual += [Shape(more, 2, 1, 1400, 1400, True), Shape(more, 8, 8, 32, 1000)]
        if spec.is_cuda:
            usual = [Shape(8, 16, 16, 1000, 1000), Shape(1, 24, 6, 6000, 6000, True)]
    make = {"quantized": _quantized, "backward": _backward}.get(spec.family, _attention)
    return [make(spec, *_bounded(shape, spec)) for shape in (checked, *(shapes or usual))]


def further_checks(spec: KernelSpec) -> list[Problem]:
    """Those that reach a loop which the first of `problems` does not."""
    return [_attention(spec, *Shape(1, 6, 2, 29, 531, True))] if spec.is_cached else []


def _bounded(shape: Shape, spec: KernelSpec) -> Shape:
    """With a smaller batch, if its tensors would be huge."""
    rows = shape.heads * shape.queries + shape.kv_heads * shape.keys
    most = _MOST_ELEMENTS // (rows * (spec.head_dim + spec.value_dim))
    return shape._replace(batch=min(shape.batch, max(most, 1)))


def _normal(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    values = np.random.default_rng(shape).standard_normal(shape, "float32")
    if dtype == "int8":
        values = (values / _INT8_STEP).round().clip(-127, 127)
    return values.astype(numpy_dtype(dtype))


def _attention(
    spec: KernelSpec, B: int, H: int, Hkv: int, L: int, S: int, causal: bool = False
) -> Problem:
    is_int8 = spec.dtype == "int8"
    q = _normal((B, H, L, spec.head_dim), "float32" if is_int8 else spec.dtype)
    k = _normal((B, Hkv, S, spec.head_dim), spec.dtype)
    v = _normal((B, Hkv, S + 1, spec.value_dim), spec.dtype)[:, :, :S]
    out = np.empty((B, H, L, spec.value_dim), q.dtype)
    tensors = {"q": q, "k": k, "v": v, "out": out, "lengths": np.full(B, S)}
    if is_int8:
        tensors["k_scale"] = tensors["v_scale"] = np.full((B, Hkv, S), _INT8_STEP, "float32")

    def result_and_limit() -> tuple[np.ndarray, float]:
        real = (x * _INT8_STEP if is_int8 else x for x in (k, v))
        options = {"causal": causal, "align": "bottom_right"}
        exact, limit = reference.result_and_limit(reference.attention, q, *real, **options)
        return exact, reference.dynamic_limit(exact) if spec.family == "dynamic" else limit

    sizes = _sizes(B, H, Hkv, L, S, causal)
    return Problem(spec, result_and_limit, tensors, **sizes, scale=spec.head_dim**-0.5)


def _backward(
    spec: KernelSpec, B: int, H: int, Hkv: int, L: int, S: int, causal: bool = False
) -> Problem:
    """The three gradients are parts of one array, which is checked as a whole."""
    tensors = _attention(spec, B, H, Hkv, L, S, causal).tensors
    operands = [tensors[x] for x in "qkv"]
    options: dict[str, Any] = {"causal": causal, "align": "bottom_right"}
    # The time does not depend on these, so a large problem goes without the real ones.
    out, lse = np.zeros(tensors["out"].shape), np.full((B, H, L), np.log(S))
    if B * H * L * S <= _MOST_EXACT_PAIRS:
        out, lse = reference.attention(*operands, **options)
    tensors["out"][...], dout = out, _normal(out.shape[::-1], spec.dtype).T.copy()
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
