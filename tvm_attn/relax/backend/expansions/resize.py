"""Resizes an image one axis at a time, as a weighted sum of gathers."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.relax.backend.expansions.table import expands
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, constant, dtype_of, shape_of
from tvm_attn.relax.sizes import Size

COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric")
COORDINATES += ("align_corners",)  # type: ignore[assignment]
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


class Resampling(NamedTuple):
    """These are the attributes of ONNX's `Resize`."""

    mode: str  # "nearest", "linear" or "cubic"
    coordinates: str
    rounding: str
    cubic_a: float
    excludes_outside: bool


def resized(
    b: Builder, x: Value, axis: int, count: Size, how: Resampling, scale: float | None = None
) -> Value:
    """Gives the axis `count` entries. The scale is by default their ratio to the old ones."""
    size = shape_of(x)[axis]
    source = _source_places(b, size, count, how.coordinates, scale)
    last = b.size_tensor(size - 1)

    def inside(places: Value) -> Value:
        return b.apply("maximum", b.apply("minimum", b.astype(places, "int64"), last), 0)

    if how.mode == "nearest":
        return b.take(x, inside(_rounded(b, source, how.rounding)), axis)
    if "float" not in dtype_of(x):
        raise ValueError(f"{how.mode} resizing of {dtype_of(x)} is not supported, only nearest")
    floor = b.apply("floor", source)
    taps = [b.apply("add", floor, n) for n in (range(-1, 3) if how.mode == "cubic" else range(2))]
    weights = [_weight(b, b.apply("abs", b.apply("subtract", source, tap)), how) for tap in taps]
    add = functools.partial(b.apply, "add")
    if how.excludes_outside:
        kept = [b.apply("equal", inside(tap), b.astype(tap, "int64")) for tap in taps]
        weights = [b.apply("where", *pair, 0) for pair in zip(kept, weights, strict=True)]
        total = functools.reduce(add, weights)
        weights = [b.apply("divide", weight, total) for weight in weights]
    real = arithmetic_of(dtype_of(x))
    after = range(1, len(shape_of(x)) - axis)
    terms = [
        b.apply(
            "multiply",
            b.astype(b.take(x, inside(tap), axis), real),
            b.unsqueeze(b.astype(weight, real), *after),
        )
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return b.astype(functools.reduce(add, terms), dtype_of(x))


def _source_places(
    b: Builder, size: Size, count: Size, coordinates: str, scale: float | None
) -> Value:
    """These are in float32, so that ties fall as they do in ONNX Runtime."""
    old, new = (b.astype(b.size_tensor(x), "float32") for x in (size, count))
    ratio = b.apply("divide", new, old) if scale is None else constant(scale, "float32")
    places = b.astype(b.arange(count), "float32")
    if coordinates == "asymmetric":
        return b.apply("divide", places, ratio)
    if coordinates == "align_corners":
        gaps = b.apply("maximum", b.apply("subtract", new, 1), 1)
        return b.apply("divide", b.apply("multiply", places, b.apply("subtract", old, 1)), gaps)
    places = b.apply("subtract", b.apply("divide", b.apply("add", places, 0.5), ratio), 0.5)
    if coordinates == "pytorch_half_pixel":
        return b.apply("where", b.apply("greater", new, 1), places, 0)
    if coordinates == "half_pixel_symmetric":
        spare = b.apply("subtract", old, b.apply("divide", new, ratio))
        return b.apply("add", places, b.apply("multiply", spare, 0.5))
    return places


def _rounded(b: Builder, places: Value, rounding: str) -> Value:
    if rounding == "round_prefer_floor":
        return b.apply("ceil", b.apply("subtract", places, 0.5))
    if rounding == "round_prefer_ceil":
        return b.apply("floor", b.apply("add", places, 0.5))
    return b.apply(rounding, places)


def _weight(b: Builder, distance: Value, how: Resampling) -> Value:
    def polynomial(*coefficients: float) -> Value:
        value = constant(coefficients[0], "float32")
        for coefficient in coefficients[1:]:
            value = b.apply("add", b.apply("multiply", value, distance), coefficient)
        return value

    if how.mode == "linear":
        return polynomial(-1, 1)
    a = how.cubic_a
    near, far = polynomial(a + 2, -a - 3, 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    return b.apply("where", b.apply("less_equal", distance, 1), near, far)


def _interpolates(call: Value) -> bool:
    """TVM's nearest neighbours have rules of their own, and so keep its code."""
    attrs = call.attrs
    is_known = attrs.layout == "NCHW" and attrs.coordinate_transformation_mode in COORDINATES
    return is_known and attrs.method in ("linear", "cubic") and "float" in dtype_of(call)


@expands("image.resize2d", when=_interpolates)
def _resize(b: Builder, call: Value) -> Value:
    x, attrs = call.args[0], call.attrs
    coordinates = attrs.coordinate_transformation_mode
    how = Resampling(attrs.method, coordinates, "", attrs.cubic_alpha, bool(attrs.cubic_exclude))
    for axis in (2, 3):
        x = resized(b, x, axis, shape_of(call)[axis], how)
    return b.astype(x, dtype_of(call))
