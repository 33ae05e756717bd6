"""Checks of numbers, flags and names. Their errors read like those of `checks`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.tensors import dtype_name
from tvm_attn.spec import FLOAT_DTYPES

LAYOUTS = ("bhld", "blhd")
_LARGEST = {"float32": float(np.finfo(np.float32).max), "float64": float(np.finfo(np.float64).max)}


def choice(name: str, value: object, choices: Sequence[str]) -> int:
    """Returns the place of `value` among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: got {value!r}, expected {' or '.join(map(repr, choices))}")
    return choices.index(value)


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}: got {value!r}, expected an integer")
    if int(value) < low or (high is not None and int(value) > high):
        expected = f"{low} or more" if high is None else f"{low} to {high}"
        raise ValueError(f"{name}: got {value}, expected {expected}")
    return int(value)


def partition_size(value: object) -> int:
    """Returns the keys in each split of split-KV, or 0 to let the kernel choose."""
    return 0 if value is None else min(integer("partition_size", value, 1), UNBOUNDED)


def quantization_scale(name: str, value: object) -> float:
    scale = number(name, value, "float32")
    if not np.float32(scale) > 0:
        raise ValueError(f"{name}: got {value!r}, expected a scale above 0")
    return scale


def output_scale(value: object, dtype: str) -> float:
    if dtype == "float64":
        raise TypeError(f"out_scale: got {value!r}, expected None with float64")
    return quantization_scale("out_scale", value)


def result_dtype(dtype: object, source: str) -> str:
    """Names the result's dtype: a float input's own, or for integers the one asked for."""
    allowed = (source,) if source in FLOAT_DTYPES else FLOAT_DTYPES
    name = allowed[0] if dtype is None else dtype_name(dtype)
    if name not in allowed:
        raise TypeError(f"dtype: got {dtype!r}, expected {' or '.join(allowed)} for {source} input")
    return name


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name}: got {value!r}, expected True or False")


def number(name: str, value: Any, real: str = "float64") -> float:
    """Checks that `value` is a real number that is finite in the dtype `real`."""
    if type(value) is not float:
        if getattr(value, "shape", None) == () and not getattr(value, "requires_grad", False):
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name}: got {value!r}, expected a real number")
    if not abs(value) <= _LARGEST[real]:
        raise ValueError(f"{name}: got {value!r}, expected a number that is finite in {real}")
    return float(value)


def scale_and_softcap(
    scale: float | None, value: object, width: int, real: str
) -> tuple[float, float]:
    """Returns the scale and the softcap as a kernel takes them, with 0 for no cap."""
    scale = width**-0.5 if scale is None else number("scale", scale, real)
    if value is None:
        return scale, 0.0
    cap = number("softcap", value, real)
    if cap <= 0:
        raise ValueError(f"softcap: got {value!r}, expected a positive number, or None for no cap")
    number("scale / softcap", scale / cap, real)
    return scale, cap


def dropout(probability: object, seed: object) -> float:
    """Checks both options of dropout, and returns its probability."""
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
        raise TypeError(f"seed: got {seed!r}, expected an integer or None")
    p: float = probability if isinstance(probability, float) else number("dropout_p", probability)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p: got {probability!r}, expected a probability from 0 to 1")
    return p


def seed(value: int) -> int:
    """Returns the seed's low 64 bits, as a signed integer."""
    return (int(value) + 2**63) % 2**64 - 2**63


def band(
    causal: object, window: object, align: object, unequal_lengths: str | None
) -> tuple[int, int, bool]:
    """Returns which keys a query sees, as the kernel's `left`, `right` and `bottom_right`.

    If L and S may differ, `unequal_lengths` says how, for the error that then asks for `align`.
    """
    left = right = UNBOUNDED
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window: got {window!r}, expected a pair (left, right)")
        left, right = _bound(window[0], window), _bound(window[1], window)
    if flag("causal", causal):
        right = 0
    if align is None:
        if unequal_lengths and min(left, right) < UNBOUNDED:
            raise ValueError(
                f"align: got None, but causal or window is on and {unequal_lengths}. Expected "
                "'top_left' (query i is at position i, as in PyTorch) or 'bottom_right' (at "
                "i + S - L: the queries are the last tokens, as with a KV cache)"
            )
    elif not isinstance(align, str) or align not in ("top_left", "bottom_right"):
        raise ValueError(f"align: got {align!r}, expected 'top_left', 'bottom_right' or None")
    return left, right, align == "bottom_right"


def _bound(bound: Any, window: object) -> int:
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
