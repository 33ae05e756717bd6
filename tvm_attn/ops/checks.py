"""Argument checks. Each error names the argument, what came and what was expected."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_attn.ops.memory import copied, device_of, require_device
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.tensors import View, describe, overlap, overlaps_itself
from tvm_attn.spec import FLOAT_DTYPES, MAX_HEAD_DIM

Ints = tuple[int, ...]

INDICES = ("int32", "int64")
LAYOUTS = ("bhld", "blhd")
SEED_IN_GRAPH = (
    "seed: got None with dropout while a graph is captured, expected a seed: every replay would "
    "drop the same pairs"
)
_FLOATS = "float32, bfloat16, float16 or float64"
_LARGEST = {"float32": float(np.finfo(np.float32).max), "float64": float(np.finfo(np.float64).max)}


def operands(q: Any, k: Any, v: Any, axes: str, dtypes: Sequence[str]) -> tuple[View, View, View]:
    """Views of q, k and v, of one of the dtypes, with one axis for each letter of `axes`."""
    views = query, key, value = describe("q", q), describe("k", k), describe("v", v)
    if query.dtype not in dtypes:
        expected = _FLOATS if dtypes is FLOAT_DTYPES else " or ".join(dtypes)
        raise TypeError(f"q: got dtype {query.dtype}, expected {expected}")
    for name, view in (("q", query), ("k", key), ("v", value)):
        if view.dtype != query.dtype:
            raise TypeError(f"{name}: got dtype {view.dtype}, expected q's {query.dtype}")
        if len(view.shape) != len(axes):
            expected = f"{len(axes)} axes, [{', '.join(axes.upper())}]"
            raise ValueError(f"{name}: got shape {tuple(view.shape)}, expected {expected}")
        if not 1 <= view.shape[-1] <= MAX_HEAD_DIM:
            head_size(name, view)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"k: got head size {key.shape[-1]}, expected q's {query.shape[-1]}")
    return views


def tensor(
    name: str, value: Any, dtypes: Sequence[str], axes: str = "", *sizes: int | None
) -> View:
    """A view. If `axes` names them, it has an axis for each of `sizes`, where None allows any."""
    view = describe(name, value)
    if view.dtype not in dtypes:
        raise TypeError(f"{name}: got dtype {view.dtype}, expected {' or '.join(dtypes)}")
    if axes and view.shape != sizes and not _fits(view.shape, sizes):
        known = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name}: got shape {view.shape}, expected {axes} = ({known})")
    return view


@functools.lru_cache
def _fits(shape: Ints, sizes: tuple[int | None, ...]) -> bool:
    return len(shape) == len(sizes) and all(
        b in (a, None) for a, b in zip(shape, sizes, strict=True)
    )


def head_size(name: str, view: View) -> int:
    if not 1 <= view.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name}: got head size {view.shape[-1]}, expected 1 to {MAX_HEAD_DIM}")
    return view.shape[-1]


def choice(name: str, value: Any, choices: Sequence[str]) -> int:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: got {value!r}, expected {' or '.join(map(repr, choices))}")
    return choices.index(value)


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}: got {value!r}, expected an integer")
    if int(value) < low or (high is not None and int(value) > high):
        expected = f"{low} or more" if high is None else f"{low} to {high}"
        raise ValueError(f"{name}: got {value}, expected {expected}")
    return int(value)


def partition_size(value: Any) -> int:
    """As a kernel takes it: 0 lets it choose."""
    return 0 if value is None else min(integer("partition_size", value, 1), UNBOUNDED)


def quantization_step(name: str, value: Any) -> float:
    step = number(name, value, "float32")
    if not np.float32(step) > 0:
        raise ValueError(f"{name}: got {value!r}, expected a scale above 0")
    return step


def output_step(value: Any, dtype: str) -> float:
    if dtype == "float64":
        raise TypeError(f"out_scale: got {value!r}, expected None with float64")
    return quantization_step("out_scale", value)


def is_scale(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        narrowed = values.astype(np.float32, copy=False)
    return (narrowed > 0) & (narrowed < np.inf)


def can_read(view: View) -> bool:
    """Whether its values can be checked here, without a wait that the caller has not asked for."""
    return not view.device or view.device.waits


def scale_values(name: str, view: View) -> None:
    if not can_read(view):
        return
    values = view.numpy()
    for bad in values[~is_scale(values)][:1]:
        raise ValueError(f"{name}: got {bad}, expected finite scales above 0")


def counts(name: str, view: View) -> None:
    values = view.numpy().astype(np.int64)
    for bad in values[(values < 0) | (values > UNBOUNDED)][:1]:
        raise ValueError(f"{name}: got {bad}, expected counts of 0 or more")


def result_dtype(dtype: Any, source: str) -> str:
    """An integer input's result has the float dtype asked for, and any other input's its own."""
    allowed = (source,) if source in FLOAT_DTYPES else FLOAT_DTYPES
    name = allowed[0] if dtype is None else getattr(dtype, "__name__", str(dtype))
    if name.removeprefix("torch.") not in allowed:
        raise TypeError(f"dtype: got {dtype!r}, expected {' or '.join(allowed)} for {source} input")
    return name.removeprefix("torch.")


def kv_heads(name: str, count: int, heads: int) -> None:
    if heads % count if count else heads:
        raise ValueError(f"{name}: got {count} heads, expected a divisor of q's {heads} heads")


def head_groups(heads: int, k_heads: int, v_heads: int, k_tokens: int, v_tokens: int) -> None:
    kv_heads("k", k_heads, heads)
    if v_heads != k_heads:
        raise ValueError(f"v: got {v_heads} heads, expected k's {k_heads}")
    if v_tokens != k_tokens:
        raise ValueError(f"v: got {v_tokens} tokens, expected k's {k_tokens}")


def batch(name: str, view: View, size: int) -> None:
    if view.shape[0] not in (1, size):
        raise ValueError(f"{name}: got a batch of {view.shape[0]}, expected q's {size} or 1")


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name}: got {value!r}, expected True or False")


def number(name: str, value: Any, real: str = "float64") -> float:
    """A real number that is finite in the dtype `real`."""
    if type(value) is not float:
        if getattr(value, "shape", None) == () and not getattr(value, "requires_grad", False):
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name}: got {value!r}, expected a real number")
    if not abs(value) <= _LARGEST[real]:
        raise ValueError(f"{name}: got {value!r}, expected a number that is finite in {real}")
    return float(value)


def scale_and_softcap(scale: Any, value: Any, width: int, real: str) -> tuple[float, float]:
    """As a kernel takes them: a cap of 0 is none."""
    scale = width**-0.5 if scale is None else number("scale", scale, real)
    if value is None:
        return scale, 0.0
    cap = number("softcap", value, real)
    if cap <= 0:
        raise ValueError(f"softcap: got {value!r}, expected a positive number, or None for no cap")
    number("scale / softcap", scale / cap, real)
    return scale, cap


def dropout(probability: Any, seed: Any) -> float:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
        raise TypeError(f"seed: got {seed!r}, expected an integer or None")
    p: float = probability if isinstance(probability, float) else number("dropout_p", probability)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p: got {probability!r}, expected a probability from 0 to 1")
    return p


def seed(value: Any) -> int:
    """Its low 64 bits, as a signed integer."""
    return (int(value) + 2**63) % 2**64 - 2**63


def band(causal: Any, window: Any, align: Any, lengths: str | None) -> tuple[int, int, bool]:
    """(left, right, bottom_right). `lengths` says how L and S differ, if they may."""
    left = right = UNBOUNDED
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window: got {window!r}, expected a pair (left, right)")
        left, right = _bound(window[0], window), _bound(window[1], window)
    if flag("causal", causal):
        right = 0
    if align is None:
        if lengths and min(left, right) < UNBOUNDED:
            raise ValueError(
                f"align: got None, but causal or window is on and {lengths}. Expected 'top_left' "
                "(query i is at position i, as in PyTorch) or 'bottom_right' (at i + S - L: the "
                "queries are the last tokens, as with a KV cache)"
            )
    elif not isinstance(align, str) or align not in ("top_left", "bottom_right"):
        raise ValueError(f"align: got {align!r}, expected 'top_left', 'bottom_right' or None")
    return left, right, align == "bottom_right"


def _bound(bound: Any, window: Any) -> int:
    if bound is None:
        return UNBOUNDED
    if type(bound) is not int and (
        isinstance(bound, bool) or not isinstance(bound, numbers.Integral)
    ):
        raise TypeError(f"window: got {window!r}, expected each side to be an integer or None")
    if bound < 0:
        raise ValueError(
            f"window: got {window!r}, expected sides of 0 or more, or None for no bound"
        )
    return min(int(bound), UNBOUNDED)


def mask(tensor: Any, rows: Ints, keys: int | None) -> tuple[View, Ints]:
    """The mask's view, and its strides once broadcast. With None, it may cover any keys."""
    view = describe("mask", tensor)
    if view.dtype != "bool" and view.dtype not in FLOAT_DTYPES:
        raise TypeError(f"mask: got dtype {view.dtype}, expected bool, {_FLOATS}")
    scores = (*rows, (1, *view.shape)[-1] if keys is None else keys)
    return view, broadcast("mask", view.shape, view.strides, scores, "[B, H, L, S]")


@functools.lru_cache
def broadcast(name: str, shape: Ints, strides: Ints, full: Ints, axes: str) -> Ints:
    """A tensor's strides once it is broadcast to `full`."""
    result = [0] * len(full)
    for axis, size in enumerate(shape, -len(shape)):
        if axis < -len(full) or size not in (1, full[axis]):
            expected = f"one that broadcasts to {axes} = {tuple(full)}"
            raise ValueError(f"{name}: got shape {tuple(shape)}, expected {expected}")
        if size > 1:
            result[axis] = strides[axis]
    return tuple(result)


def sinks(tensor: Any, heads: int) -> tuple[View, View]:
    """The sinks' view, and the dense float64 form that the kernel reads."""
    view = describe("sinks", tensor)
    if view.dtype not in FLOAT_DTYPES:
        raise TypeError(f"sinks: got dtype {view.dtype}, expected {_FLOATS}")
    if tuple(view.shape) != (heads,):
        raise ValueError(f"sinks: got shape {tuple(view.shape)}, expected [H] = ({heads},)")
    return view, copied(view, "float64")


def offsets(name: str, tensor: Any) -> View:
    view = describe(name, tensor)
    if view.dtype not in INDICES:
        raise TypeError(f"{name}: got dtype {view.dtype}, expected int32 or int64")
    if len(view.shape) != 1 or view.shape[0] < 1:
        raise ValueError(f"{name}: got shape {tuple(view.shape)}, expected [sequences + 1]")
    return view


def offset_values(name: str, view: View, tokens: int) -> None:
    """The kernel makes this check itself, quicker. This one says what is wrong."""
    values = view.numpy()
    if values[0] != 0:
        raise ValueError(f"{name}: got a first offset of {values[0]}, expected 0")
    for n in np.flatnonzero(values[1:] < values[:-1])[:1]:
        fall = f"{values[n]} then {values[n + 1]} at index {n + 1}"
        raise ValueError(f"{name}: got {fall}, expected offsets that never fall")
    if values[-1] != tokens:
        raise ValueError(f"{name}: got a last offset of {values[-1]}, expected the {tokens} tokens")


def out(tensor: Any, shape: Ints, dtype: str, inputs: Mapping[str, View]) -> View:
    view = describe("out", tensor)
    if view.dtype != dtype:
        raise TypeError(f"out: got dtype {view.dtype}, expected {dtype}")
    if tuple(view.shape) != shape:
        raise ValueError(f"out: got shape {tuple(view.shape)}, expected {shape}")
    require_device("out", view, next(iter(inputs)), device_of(inputs))
    writable("out", view, inputs)
    for other in (view, *inputs.values()):
        if other.tracks_gradient():
            raise ValueError("out: got a tensor beside one that requires grad, expected None then")
    return view


def writable(name: str, view: View, inputs: Mapping[str, View]) -> None:
    if not view.is_writable():
        raise ValueError(f"{name}: got a read-only tensor, expected a writable one")
    if overlaps_itself(view.shape, view.strides):
        raise ValueError(f"{name}: got a tensor whose elements overlap, expected distinct ones")
    for other_name, other in inputs.items():
        if other is not view and overlap(view, other):
            raise ValueError(
                f"{name}: got a tensor that overlaps {other_name}, expected separate memory"
            )
