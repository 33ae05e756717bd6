"""`Resize`. TVM's converter takes no symbolic sizes, and forgets the scales once it has sizes."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import Node, axis_in, converts
from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions.resize import COORDINATES, ROUNDINGS, Resampling, resized
from tvm_attn.relax.graph import Value, shape_of
from tvm_attn.relax.sizes import Size


@converts("Resize")
def _resize(node: Node, b: Builder) -> Value:
    if node.opset < 11:
        raise ValueError("before opset 11, it is not supported")
    node.choice("antialias", 0)
    node.choice("keep_aspect_ratio_policy", "stretch")
    node.ignore("extrapolation_value")  # It only concerns cropping.
    how = Resampling(
        node.choice("mode", "nearest", "linear", "cubic"),
        node.choice("coordinate_transformation_mode", *COORDINATES),
        node.choice("nearest_mode", *ROUNDINGS),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("exclude_outside", 0)),
    )
    x = node.tensor(0)
    dims = shape_of(x)
    axes = [axis_in(n, len(dims)) for n in node.attribute("axes", range(len(dims)))]
    counts = node.sizes(3)
    factors = [] if counts else node.constants(2) or []
    scales = factors or [None] * len(counts or ())
    counts = counts or [_scaled(dims[n], factor) for n, factor in zip(axes, factors, strict=False)]
    if len(scales) != len(axes):
        raise ValueError(f"it has {len(scales)} sizes or scales for {len(axes)} axes")
    for axis, count, scale in zip(axes, counts, scales, strict=True):
        if scale not in (None, 1) or not sizes.same(count, dims[axis]):
            x = resized(b, x, axis, count, how, scale)
    return x


def _scaled(size: Size, scale: float) -> Size:
    """ONNX Runtime rounds the product to float32 first, so that 10 times 0.7 is 7."""
    if not 0 < scale < np.inf:
        raise ValueError(f"a scale is {scale}, expected a positive number")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(1000)
    ratio = ratio if np.float32(ratio) == scale else Fraction(scale)
    return sizes.simplify(size * ratio.numerator // ratio.denominator)
