"""The Relax operators that are written as simpler ones, which then fuse with their neighbours."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tvm_attn.relax import sizes
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, constant, dtype_of, shape_of

# An expansion takes the call, and returns its result.
Expansion = Callable[[Builder, Value], Value]
EXPANSIONS: dict[str, Expansion] = {}


def expands(*names: str) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(names, expansion))
        return expansion

    return register


@expands("clip")
def _clip(b: Builder, call: Value) -> Value:
    x, low, high = call.args
    for op, bound in (("maximum", low.value), ("minimum", high.value)):
        if "float" not in dtype_of(x):  # A bound may lie outside an integer's range.
            limits = np.iinfo(dtype_of(x))
            bound = min(max(bound, limits.min), limits.max)
        x = b.apply(op, x, bound)
    return x


@expands("sign")
def _sign(b: Builder, call: Value) -> Value:
    """Zeros and NaN stay as they are."""
    (x,) = call.args
    capped = b.apply("where", b.apply("greater", x, 0), 1, x)
    if dtype_of(x).startswith("uint"):
        return capped
    return b.apply("where", b.apply("less", x, 0), -1, capped)


@expands("nn.leakyrelu")
def _leaky_relu(b: Builder, call: Value) -> Value:
    (x,) = call.args
    return b.apply("where", b.apply("less", x, 0), b.apply("multiply", x, call.attrs.alpha), x)


@expands("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d")
def _max_pool(b: Builder, call: Value) -> Value:
    """Pools one axis at a time. TVM's own code drops NaN, and never gives -inf."""
    (x,), attrs = call.args, call.attrs
    if not attrs.layout.startswith("NC") or attrs.out_layout != attrs.layout:
        raise ValueError(f"the layout {attrs.layout} is not supported, only channels first")
    lowest = -math.inf if "float" in dtype_of(x) else np.iinfo(dtype_of(x)).min
    for n, count in enumerate(shape_of(call)[2:]):
        axis = 2 + n
        stride = int(attrs.strides[n])
        before = int(attrs.padding[n])
        starts = [tap * int(attrs.dilation[n]) for tap in range(int(attrs.pool_size[n]))]
        span = (count - 1) * stride + 1
        after = sizes.larger(sizes.simplify(starts[-1] + span - before - shape_of(x)[axis]), 0)
        x = b.pad(x, axis, [before, after], constant(lowest, dtype_of(x)))
        taps = [b.cut(x, axis, start, sizes.simplify(start + span), stride) for start in starts]
        x = functools.reduce(functools.partial(b.apply, "maximum"), taps)
    return x
