"""The attention operators of `com.microsoft`, with the meanings of ONNX Runtime's CPU kernels."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from tvm import relax

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.onnx.frontend import attention
from tvm_attn.onnx.frontend.attention import attend, merge_heads, rotated, split_heads
from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import MICROSOFT, Node, converts
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Value, constant, dtype_of, shape_of
from tvm_attn.relax.site import Options
from tvm_attn.relax.sizes import Size


def _scale(node: Node, q: Value) -> float:
    return attention.scale_for(q, node.attribute("scale", 0.0) or None)


def _padding(node: Node, b: Builder, mask: Value, q: Value, keys: Size) -> Value:
    """Returns the bias for a mask of ones and zeros, or of ends and perhaps starts."""
    batch = shape_of(q)[0]
    dims = shape_of(mask)
    mask = b.astype(mask, "int64")
    if len(dims) in (2, 3):
        is_seen = b.apply("less", 0, b.unsqueeze(mask, *range(1, 5 - len(dims))))
    elif len(dims) != 1 or sizes.same(dims[0], 3 * batch + 2):
        raise ValueError(f"a mask of shape {list(dims)} is not supported")
    else:
        if not sizes.same(dims[0], batch) and not sizes.same(dims[0], 2 * batch):
            # Only a run can tell whether it has starts. If not, they are 0.
            missing = b.full([sizes.simplify(2 * batch - dims[0])], 0, "int64")
            mask = b.reshape(b.concat([mask, missing], 0), [2 * batch])
        halves = [mask] if sizes.same(dims[0], batch) else b.split(mask, 0, [batch] * 2)
        before = [b.apply("less", b.arange(keys), b.unsqueeze(x, 1, 2, 3)) for x in halves]
        is_seen = before[0]
        if len(before) == 2:
            is_seen = b.apply("logical_and", is_seen, b.apply("logical_not", before[1]))
    filled = constant(node.attribute("mask_filter_value", -10000.0), arithmetic_of(dtype_of(q)))
    return b.apply("where", is_seen, 0, filled)


def _multi_head(
    node: Node,
    b: Builder,
    operands: list[Value],
    past: list[Value],
    mask: Value | None,
    bias: Value | None,
) -> list[Value | None]:
    """Returns the result, the present K and V, and the scores."""
    node.ignore("mask_filter_value")
    q, k, v = operands
    is_causal = node.choice("unidirectional", 0, 1)
    queries = shape_of(q)[2]
    first = shape_of(past[0])[2] if past else 0
    is_self = sizes.same(queries, shape_of(k)[2])
    if past:
        k, v = b.concat([past[0], k], 2), b.concat([past[1], v], 2)
    keys = shape_of(k)[2]
    real = arithmetic_of(dtype_of(q))
    biases = [bias, None if mask is None else _padding(node, b, mask, q, keys)]
    if is_causal and not is_self:  # The last query sees every key, however many are new.
        query = b.unsqueeze(b.arange(queries), 1)
        last = b.size_tensor(queries - 1)
        is_ahead = b.apply("less", b.apply("add", query, b.size_tensor(first)), b.arange(keys))
        is_hidden = b.apply("logical_and", is_ahead, b.apply("less", query, last))
        biases.append(b.apply("where", is_hidden, -math.inf, constant(0, real)))
    biases = [b.astype(x, real) for x in biases if x is not None]
    extras = {
        "mask": functools.reduce(functools.partial(b.apply, "add"), biases) if biases else None
    }
    options = Options(_scale(node, q))
    if is_causal and is_self:
        options = replace(options, right=0, align="bottom_right")
    shown = (
        attention.scores(b, q, k, options, attention.MASKED, **extras) if node.wants(3) else None
    )
    return [merge_heads(b, attend(b, q, k, v, options, **extras)), k, v, shown]


def _unstacked(b: Builder, x: Value, axis: int) -> list[Value]:
    dims = list(shape_of(x))
    count = dims.pop(axis)
    return [b.reshape(part, dims) for part in b.split(x, axis, [1] * count)]


@converts(MICROSOFT + "Attention")
def _attention(node: Node, b: Builder) -> list[Value | None]:
    node.refuse_inputs_from(6)
    widths = node.attribute("qkv_hidden_sizes", [shape_of(node.tensor(1))[1] // 3] * 3)
    operands = [b.matmul(node.tensor(0), w) for w in b.split(node.tensor(1), 1, widths)]
    if node.has(2):
        biases = b.split(node.tensor(2), 0, widths)
        operands = [b.apply("add", *pair) for pair in zip(operands, biases, strict=True)]
    return attend_to_projections(node, b, operands, node.optional(3), node.optional(5))


def attend_to_projections(
    node: Node, b: Builder, operands: list[Value], mask: Value | None, bias: Value | None
) -> list[Value | None]:
    """Finishes `Attention` or `QAttention`. Input 4 is the past, with K and V stacked."""
    node.choice("past_present_share_buffer", 0)
    node.choice("do_rotary", 0)
    node.ignore("rotary_embedding_dim")
    operands = [split_heads(b, x, node.attribute("num_heads")) for x in operands]
    past = _unstacked(b, node.tensor(4), 0) if node.has(4) else []
    out, k, v, _ = _multi_head(node, b, operands, past, mask, bias)
    return [out, b.concat([b.unsqueeze(x, 0) for x in (k, v)], 0) if node.wants(1) else None]


@converts(MICROSOFT + "MultiHeadAttention")
def _multi_head_attention(node: Node, b: Builder) -> list[Value | None]:
    node.refuse_inputs_from(8)
    heads = node.attribute("num_heads")
    parts = []
    for x in (node.tensor(n) for n in range(3) if node.has(n)):
        if len(dims := shape_of(x)) == 5:  # [B,L,H,3,D] or [B,S,H,2,D]
            flat = [*dims[:2], sizes.product((dims[2], dims[4]))]
            parts += [b.reshape(part, flat) for part in _unstacked(b, x, 3)]
        else:
            parts.append(x)
    if len(parts) != 3:
        raise ValueError("its first inputs do not amount to a query, a key and a value")
    # An input with four axes comes from a cache, and has its bias already.
    is_new = [len(shape_of(x)) != 4 for x in parts]
    if node.has(3):
        widths = [
            shape_of(x)[-1] * (1 if new else heads) for x, new in zip(parts, is_new, strict=True)
        ]
        biases = b.split(node.tensor(3), 0, widths)
        parts = [b.apply("add", x, biases[n]) if is_new[n] else x for n, x in enumerate(parts)]
    biased = [split_heads(b, x, heads) if is_new[n] else x for n, x in enumerate(parts)]
    past = [node.tensor(6), node.tensor(7)] if node.has(6) or node.has(7) else []
    return _multi_head(node, b, biased, past, node.optional(4), node.optional(5))


@converts(MICROSOFT + "GroupQueryAttention")
def _group_query_attention(node: Node, b: Builder) -> list[Value | None]:
    node.refuse_inputs_from(12)
    for name, only in (
        ("k_quant_type", "NONE"),
        ("v_quant_type", "NONE"),
        ("sliding_window_cache", 0),
    ):
        node.choice(name, only)
    node.ignore("kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    counts = [node.attribute("num_heads"), *[node.attribute("kv_num_heads")] * 2]
    if node.has(1):
        q, k, v = (split_heads(b, node.tensor(n), count) for n, count in enumerate(counts))
    else:
        q, k, v = b.split(split_heads(b, node.tensor(0), sum(counts)), 1, counts)
    batch, heads, queries, _ = shape_of(q)
    k, v = (_all_or_none(b, x, queries) for x in (k, v))
    lengths = b.apply("add", b.reshape(b.astype(node.tensor(5), "int64"), [batch]), 1)
    # A first prompt may be padded on the right. Every later call's tokens are all real.
    first = b.apply("subtract", lengths, b.size_tensor(queries))
    first = b.apply("where", b.apply("less", first, 0), 0, first)
    is_interleaved = node.choice("rotary_interleaved", 0, 1)
    (total,) = b.sizes(node.tensor(6))
    if node.choice("do_rotary", 0, 1):
        places = b.apply("add", b.unsqueeze(first, 1), b.arange(queries))
        if node.has(9):  # A first prompt uses only the first of the given positions.
            is_first = b.apply("equal", b.size_tensor(total), b.size_tensor(queries))
            start = b.cut(b.cut(node.tensor(9), 0, 0, 1), 1, 0, 1)
            places = b.apply("where", is_first, b.apply("add", places, start), node.tensor(9))
        cos, sin = (b.take(node.tensor(n), places) for n in (7, 8))
        q = rotated(b, q, cos, sin, is_interleaved)
        cos, sin = (b.cut(table, 1, 0, shape_of(k)[2]) for table in (cos, sin))
        k = rotated(b, k, cos, sin, is_interleaved)
    k, v = (_appended(b, node.optional(n), x, first, lengths, total) for n, x in ((3, k), (4, v)))
    window = node.attribute("local_window_size", -1)
    is_causal = node.choice("causal", 1, 0)
    band = window - 1 if window > 0 else UNBOUNDED, 0 if is_causal else UNBOUNDED
    options = Options(_scale(node, q), max(node.attribute("softcap", 0.0), 0.0), *band)
    mask = attention.lengthened(b, node.tensor(10), shape_of(k)[2]) if node.has(10) else None
    extras = {"mask": mask, "lengths": lengths, "positions": first}
    sinks = (
        constant([0] * heads, "float64") if node.choice("smooth_softmax", -1, 0, 1) == 1 else None
    )
    sinks = b.astype(node.tensor(11), "float64") if node.has(11) else sinks
    node.choice("qk_output", 0)
    return [merge_heads(b, attend(b, q, k, v, options, **extras, sinks=sinks)), k, v]


def _all_or_none(b: Builder, new: Value, queries: Size) -> Value:
    """Each query brings a new key, or none does, in a layer that reads another one's cache."""
    batch, heads, count, width = shape_of(new)
    if sizes.same(count, queries):
        return new
    return b.reshape(new, [batch, heads, sizes.simplify(queries * sizes.smaller(count, 1)), width])


def _appended(
    b: Builder, past: Value | None, new: Value, first: Value, lengths: Value, total: Size
) -> Value:
    """Returns the past cache with the new rows from `first` on, grown by zeros to `total`.

    Unused slots keep what they held, because the present cache may be the past one's memory.
    """
    batch, heads, count, width = shape_of(new)
    old_slots = 0 if past is None else shape_of(past)[2]
    if b.keeps_cache and past is not None:
        gaps = b.apply("abs", b.apply("subtract", first, b.size_tensor(old_slots)))
        gap = b.apply("multiply", b.emit(relax.op.sum(gaps)), b.size_tensor(count))
        problem = "every sequence has to go on at the end of a kept cache, with no padding between"
        b.emit(relax.op.assert_op(b.reshape(b.apply("equal", gap, 0), ()), format=problem))
        return b.concat([past, new], 2)
    capacity = sizes.larger(old_slots, total)
    zeros_place = b.size_tensor(count)
    slot = b.arange(capacity)
    first = b.unsqueeze(first, 1, 2)
    lengths = b.unsqueeze(lengths, 1, 2)
    # The old rows come last, so that a length beyond them is an index out of range.
    is_old = b.apply(
        "logical_or",
        b.apply("less", slot, b.size_tensor(old_slots)),
        b.apply("less", slot, lengths),
    )
    place = b.apply("where", is_old, b.apply("add", slot, b.size_tensor(count + 1)), zeros_place)
    row = b.apply("subtract", slot, first)
    is_new = b.apply("logical_and", b.apply("less", -1, row), b.apply("less", row, zeros_place))
    place = b.apply("where", is_new, row, place)
    rows = [new, b.full([batch, heads, 1, width], 0, dtype_of(new))]
    if past is not None:
        rows.append(past)
    indices = b.unsqueeze(b.broadcast(place, [batch, heads, capacity]), 3)
    return b.emit(relax.op.gather_nd(b.concat(rows, 2), indices, 2))


@converts(MICROSOFT + "RotaryEmbedding")
def _rotary_embedding(node: Node, b: Builder) -> Value:
    node.choice("is_packed_batching", 0)
    node.choice("scale", 1.0)
    x, places, cos, sin = node.tensors()
    dims = shape_of(x)
    heads = node.attribute("num_heads", 0)
    if len(dims) == 3:
        x = split_heads(b, x, heads or sizes.quotient(dims[2:], [2, shape_of(cos)[1]]))
    if len(shape_of(places)) < 2:  # Only the first token's position is given.
        places = b.unsqueeze(b.apply("add", b.arange(shape_of(x)[2]), places), 0)
    width = node.attribute("rotary_embedding_dim", 0)
    x = rotated(
        b, x, b.take(cos, places), b.take(sin, places), node.choice("interleaved", 0, 1), width
    )
    return merge_heads(b, x) if len(dims) == 3 else x
