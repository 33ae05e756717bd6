"""Convolution and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions.table import expands
from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value, constant, dtype_of, shape_of
from tvm_attn.relax.sizes import Size


class Walk(NamedTuple):
    """How a window moves along one axis."""

    stride: int
    dilation: int
    padding: Sequence[Size]  # before and after


def convolved(b: Builder, x: Value, weights: Value, walks: Sequence[Walk], groups: int) -> Value:
    """Emits one matrix product, in which each window is a row. Channels come first."""
    filters, channels, *window = shape_of(weights)
    rank = len(window)
    for n, walk in reversed([*enumerate(walks)]):
        x = b.pad(x, 2 + n, walk.padding, constant(0, dtype_of(x)))
        span = (window[n] - 1) * walk.dilation + 1
        count = sizes.simplify((shape_of(x)[2 + n] - span) // walk.stride + 1)
        starts = b.unsqueeze(b.apply("multiply", b.arange(count), walk.stride), 1)
        taps = constant(np.arange(window[n]) * walk.dilation)
        x = b.take(x, b.apply("add", starts, taps), 2 + n)
    batch, places = shape_of(x)[0], shape_of(x)[2::2]
    terms = sizes.product([channels, *window])
    x = b.permute(x, 0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 2 + 2 * rank, 2))
    x = b.reshape(x, [batch, sizes.product(places), groups, terms])
    weights = b.permute(b.reshape(weights, [groups, filters // groups, terms]), 0, 2, 1)
    weights = b.reshape(weights, [terms, filters]) if groups == 1 else weights
    out = b.permute(b.matmul(b.permute(x, 0, 2, 1, 3), weights), 0, 1, 3, 2)
    return b.reshape(out, [batch, filters, *places])


def _has_channels_first(call: Value) -> bool:
    attrs = call.attrs
    layouts = attrs.data_layout, attrs.out_layout, attrs.kernel_layout.replace("OI", "NC")
    return len(set(layouts)) == 1 and layouts[0] in ("NCW", "NCHW", "NCDHW")


@expands("nn.conv1d", "nn.conv2d", "nn.conv3d", when=_has_channels_first)
def _conv(b: Builder, call: Value) -> Value:
    attrs = call.attrs
    rank = len(attrs.strides)
    padding = [*map(int, attrs.padding)]
    walks = [
        Walk(int(attrs.strides[n]), int(attrs.dilation[n]), padding[n::rank]) for n in range(rank)
    ]
    x, weights = (b.astype(one, dtype_of(call)) for one in call.args)
    return convolved(b, x, weights, walks, int(attrs.groups))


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
