"""ONNX's own attention operators, and the parts that `com.microsoft`'s share with them."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx
from tvm import relax

from tvm_attn.kernels.model.nodes import arithmetic_of
from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.files import dtype_named
from tvm_attn.onnx.frontend.node import Node, converts
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Value, dtype_of, shape_of
from tvm_attn.relax.site import Options, placeholder
from tvm_attn.relax.sizes import Size
from tvm_attn.spec import FLOAT_DTYPES

# A node can have its scores as an output, at any of these stages.
PRODUCT, CAPPED, MASKED, WEIGHTS = range(4)


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """Turns `[B,L,H*D]` into `[B,H,L,D]`."""
    if len(dims := shape_of(x)) != 3:
        raise ValueError(f"got an operand with {len(dims)} axes, expected 3")
    if heads < 1 or (isinstance(dims[2], int) and dims[2] % heads):
        raise ValueError(f"a width of {dims[2]} does not divide into {heads} heads")
    return b.permute(b.reshape(x, [*dims[:2], heads, sizes.simplify(dims[2] // heads)]), 0, 2, 1, 3)


def merge_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, width = shape_of(x)
    return b.reshape(b.permute(x, 0, 2, 1, 3), [batch, tokens, sizes.product((heads, width))])


def scale_for(q: Value, given: float | None) -> float:
    if not isinstance(width := shape_of(q)[-1], int) or width < 1:
        raise ValueError(f"the head size is {width}, expected a positive constant")
    return width**-0.5 if given is None else given


def attend(
    b: Builder, q: Value, k: Value, v: Value, options: Options, **extras: Value | None
) -> Value:
    (_, heads, _, width), (_, kv_heads, _, key_width), _ = _four_axes(q, k, v)
    if all(isinstance(x, int) for x in (heads, kv_heads)) and (not kv_heads or heads % kv_heads):
        raise ValueError(f"{kv_heads} key heads do not divide {heads} query heads")
    if isinstance(key_width, int) and key_width != width:
        raise ValueError(f"the keys have a head size of {key_width}, and the queries of {width}")
    if dtype_of(q) not in FLOAT_DTYPES or dtype_of(k) != dtype_of(q):
        raise ValueError(
            f"got {dtype_of(q)} queries and {dtype_of(k)} keys, expected one float type"
        )
    return b.emit(placeholder(q, k, v, options, **extras))


def _four_axes(*operands: Value) -> list[sizes.Shape]:
    shapes = [shape_of(x) for x in operands]
    if any(len(x) != 4 for x in shapes):
        raise ValueError(f"got q, k and v with {[len(x) for x in shapes]} axes, expected 4")
    return shapes


def positions_from(b: Builder, options: Options, first: Size) -> Value | None:
    """Returns the `positions` that put the first query at the key `first`, if any are needed."""
    is_needed = not sizes.equals(first, 0) and min(options.left, options.right) < UNBOUNDED
    return b.size_tensor(first) if is_needed else None


def lengthened(b: Builder, mask: Value, keys: Size) -> Value:
    """Extends a mask that stops early, so that it hides the remaining keys."""
    *lead, own = shape_of(mask)
    if sizes.same(own, keys):
        return mask
    hidden = 0 if dtype_of(mask) == "bool" else -math.inf
    return b.concat([mask, b.full([*lead, sizes.simplify(keys - own)], hidden, dtype_of(mask))], -1)


def repeated(b: Builder, x: Value, heads: Size) -> Value:
    """Repeats each KV head for the query heads of its group."""
    batch, own, *matrix = shape_of(x)
    if sizes.same(own, heads):
        return x
    spread = b.broadcast(b.unsqueeze(x, 2), [batch, own, sizes.quotient([heads], [own]), *matrix])
    return b.reshape(spread, [batch, heads, *matrix])


def scores(
    b: Builder, q: Value, k: Value, options: Options, stage: int, **extras: Value | None
) -> Value:
    """Computes the `[B,H,L,S]` scores, which no kernel stores, for a node that outputs them."""
    _, heads, queries, _ = shape_of(q)
    keys = shape_of(k)[2]
    real = arithmetic_of(dtype_of(q))
    transposed = b.permute(repeated(b, b.astype(k, real), heads), 0, 1, 3, 2)
    x = b.apply("multiply", b.matmul(b.astype(q, real), transposed), options.scale)
    if stage >= CAPPED and options.softcap:
        x = b.apply(
            "multiply", b.apply("tanh", b.apply("divide", x, options.softcap)), options.softcap
        )
    if stage < MASKED:
        return b.astype(x, dtype_of(q))
    mask, lengths, first = (extras.get(name) for name in ("mask", "lengths", "positions"))
    hidden = []
    key = b.arange(keys)
    if mask is not None and dtype_of(mask) == "bool":
        hidden.append(b.apply("logical_not", mask))
    elif mask is not None:
        x = b.apply("add", x, b.astype(mask, real))
    if lengths is not None:
        hidden.append(b.apply("less", b.apply("subtract", b.unsqueeze(lengths, 1, 2, 3), 1), key))
    ahead = b.apply("subtract", key, b.unsqueeze(b.arange(queries), 1))
    if options.align == "bottom_right":
        first = b.apply(
            "subtract", b.size_tensor(keys) if lengths is None else lengths, b.size_tensor(queries)
        )
    ahead = ahead if first is None else b.apply("subtract", ahead, b.unsqueeze(first, 1, 2, 3))
    hidden += [b.apply("less", ahead, -options.left), b.apply("less", options.right, ahead)]
    for condition in hidden:
        x = b.apply("where", condition, -math.inf, x)
    if stage == WEIGHTS:
        is_empty = b.apply("equal", b.emit(relax.op.max(x, [3], keepdims=True)), -math.inf)
        x = b.apply("where", is_empty, 0, b.emit(relax.op.nn.softmax(x, 3)))
    return b.astype(x, dtype_of(q))


@converts("Attention")
def _attention(node: Node, b: Builder) -> list[Value | None]:
    q, k, v = map(node.tensor, range(3))
    is_flat = len(shape_of(q)) == 3
    dtype = dtype_of(q)
    if is_flat:
        names = "q_num_heads", "kv_num_heads", "kv_num_heads"
        q, k, v = (
            split_heads(b, x, node.attribute(n)) for x, n in zip((q, k, v), names, strict=True)
        )
    _four_axes(q, k, v)
    node.ignore("q_num_heads", "kv_num_heads")
    if node.has(4) != node.has(5) or (node.has(4) and node.has(6)):
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    past = shape_of(node.tensor(4))[2] if node.has(4) else 0
    if node.has(4):
        k, v = b.concat([node.tensor(4), k], 2), b.concat([node.tensor(5), v], 2)
    left, right = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ValueError(f"got window sizes {left} and {right}, expected -1 or more")
    left, right = (UNBOUNDED if x < 0 else min(x, UNBOUNDED) for x in (left, right))
    scale = scale_for(q, node.attribute("scale", None))
    cap = max(node.attribute("softcap", 0.0), 0.0)
    options = Options(scale, cap, left, 0 if node.choice("is_causal", 0, 1) else right)
    positions = positions_from(b, options, past)
    mask, lengths = node.optional(3), node.optional(6)
    if lengths is not None:
        lengths = b.astype(lengths, "int64")
        options = replace(options, align="bottom_right")
    if mask is not None:
        mask = b.astype(mask, dtype) if "int" in dtype_of(mask) else mask
        own = (1, *shape_of(mask))[-1]
        may_broadcast = node.opset < 24 and (own == 1 if isinstance(own, int) else True)
        mask = mask if may_broadcast or not shape_of(mask) else lengthened(b, mask, shape_of(k)[2])
    extras = {"mask": mask, "lengths": lengths, "positions": positions}
    is_double = node.attribute("softmax_precision", None) == onnx.TensorProto.DOUBLE
    wide_q, wide_k, wide_v = (b.astype(x, "float64") if is_double else x for x in (q, k, v))
    out = b.astype(attend(b, wide_q, wide_k, wide_v, options, **extras), dtype)
    stage = node.choice("qk_matmul_output_mode", PRODUCT, CAPPED, MASKED, WEIGHTS)
    shown = scores(b, q, k, options, stage, **extras) if node.wants(3) else None
    return [merge_heads(b, out) if is_flat else out, k, v, shown]


@converts("ai.onnx.preview.FlexAttention")
def _flex_attention(node: Node, b: Builder) -> Value:
    """Emits the definition. Fusing then takes the mods that scale, cap, bias or mask."""
    q, k, v = node.tensors()
    (_, heads, _, _), *_ = _four_axes(q, k, v)
    real = arithmetic_of(dtype_of(q))
    if (precision := node.attribute("softmax_precision", None)) is not None:
        real = dtype_named(precision)

    def modified(x: Value, name: str) -> Value:
        mod = node.attribute(name, None)
        return x if mod is None else b.astype(b.tensor(*node.inline(mod, [x])), real)

    scale = scale_for(q, node.attribute("scale", None))
    k, v = (repeated(b, b.astype(x, real), heads) for x in (k, v))
    logits = b.apply("multiply", b.matmul(b.astype(q, real), b.permute(k, 0, 1, 3, 2)), scale)
    weights = modified(b.emit(relax.op.nn.softmax(modified(logits, "score_mod"), 3)), "prob_mod")
    return b.astype(b.matmul(weights, v), dtype_of(q))


def rotated(
    b: Builder, x: Value, cos: Value, sin: Value, is_interleaved: bool, width: Size = 0
) -> Value:
    """Applies a rotary embedding to `[B,H,L,D]`, with tables of `[B,L,R/2]`."""
    *lead, size = shape_of(x)
    half = shape_of(cos)[-1]
    if not (
        isinstance(half, int) and isinstance(size, int) and 2 * half == (width or 2 * half) <= size
    ):
        raise ValueError(f"tables of width {half} do not rotate {width or size} of a head's {size}")
    cos, sin = (b.unsqueeze(b.astype(table, dtype_of(x)), 1) for table in (cos, sin))
    spans = (
        [(0, 2 * half, 2), (1, 2 * half, 2)] if is_interleaved else [(0, half), (half, 2 * half)]
    )
    first, second = (b.cut(x, 3, *span) for span in spans)
    parts = [
        b.apply("subtract", b.apply("multiply", first, cos), b.apply("multiply", second, sin)),
        b.apply("add", b.apply("multiply", first, sin), b.apply("multiply", second, cos)),
    ]
    if is_interleaved:
        parts = [
            b.reshape(b.concat([b.unsqueeze(part, 4) for part in parts], 4), [*lead, 2 * half])
        ]
    if 2 * half < size:
        parts.append(b.cut(x, 3, 2 * half, size))
    return b.concat(parts, 3)


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node, b: Builder) -> Value:
    x, cos, sin = map(node.tensor, range(3))
    is_flat = len(shape_of(x)) == 3
    heads = node.attribute("num_heads", 0)
    x = split_heads(b, x, heads) if is_flat else x
    if node.has(3):
        cos, sin = (b.take(table, node.tensor(3)) for table in (cos, sin))
    width = node.attribute("rotary_embedding_dim", 0) or shape_of(x)[-1]
    x = rotated(b, x, cos, sin, node.choice("interleaved", 0, 1), width)
    return merge_heads(b, x) if is_flat else x
