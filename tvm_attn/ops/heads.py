"""`split_qkv` and `apply_rotary`, which prepare a prompt's heads for attention."""

from __future__ import annotations

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import Tokens, operand
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import dense_rows, device_of
from tvm_attn.ops.projection import PROJECTED, Projection, Rotary, finish_heads
from tvm_attn.ops.results import finish, hand_over, make_output
from tvm_attn.runtime.tensors import View, describe
from tvm_attn.spec import FLOAT_DTYPES, real_of


def split_qkv(
    qkv: Tensor,
    kv_heads: int,
    *,
    qkv_bias: Tensor | None = None,
    qkv_scale: Tensor | None = None,
    dtype: object = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rope: str = "neox",
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    layout: str = "bhld",
) -> tuple[Tensor, Tensor, Tensor]:
    """Add the bias to a fused projection, rotate its q and k, and return q, k and v.

    Args:
        qkv: `[B,L,H+2*Hkv,D]`, or `[T,H+2*Hkv,D]` with `cu_seqlens`.
        qkv_bias, qkv_scale: `[H+2*Hkv,D]`. An int32 `qkv` is multiplied by the scales.
        dtype: of the results, if `qkv` is int32. By default float32.
        layout: of the results, unless they are packed.

    The other arguments are those of `apply_rotary`.
    """
    fused = checks.tensor("qkv", qkv, PROJECTED)
    inputs = {"qkv": fused}
    tokens = Tokens("qkv", fused, "blhd", cu_seqlens)
    scalars.choice("layout", layout, scalars.LAYOUTS)
    by_head = layout == "bhld" and not tokens.offsets
    kv_heads = scalars.integer("kv_heads", kv_heads, 1)
    heads = tokens.heads - 2 * kv_heads
    if heads <= 0 or heads % kv_heads:
        expected = f"H + 2 * kv_heads, where H is a multiple of kv_heads, {kv_heads}"
        raise ValueError(f"qkv: got {tokens.heads} heads, expected {expected}")
    projection = Projection(inputs, "qkv", fused.shape[-2:], qkv_scale, qkv_bias, "qkv_bias")
    rotary = Rotary(inputs, cos, sin, rope, positions, tokens.batch, tokens.shape, tokens.width)
    result_dtype = scalars.result_dtype(dtype, fused.dtype)
    source = dense_rows(fused)

    def take(first: int, count: int, rotated: int) -> Tensor:
        shape = (*tokens.shape, count, tokens.width)
        if by_head:
            shape = (tokens.batch, count, tokens.length, tokens.width)
        result = fused.empty(shape, result_dtype)
        x = tokens.operand(source.from_index(len(shape) - 2, first))
        out = operand(result, 3) if by_head else tokens.operand(result)
        real = real_of(result_dtype)
        chosen = range(first, first + count)
        finish_heads(device_of(inputs), tokens, x, out, real, projection, rotary, chosen, rotated)
        return hand_over(result, fused, inputs)

    q = take(first=0, count=heads, rotated=heads)
    k = take(first=heads, count=kv_heads, rotated=kv_heads)
    v = take(first=heads + kv_heads, count=kv_heads, rotated=0)
    return q, k, v


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rope: str = "neox",
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    layout: str = "bhld",
    out: Tensor | None = None,
) -> Tensor:
    """Rotate each token's heads by the angles of its position.

    Args:
        x: `[B,H,L,D]`, or `[T,H,D]` with `cu_seqlens`.
        cos, sin: `[max_positions,R/2]`, which rotate a head's first R elements, or
            `[max_positions,D]`, with a column for each element. With a first axis of B, each
            sequence has its own.
        rope: "neox" pairs i with `i + R/2`, and "interleaved" 2i with `2i + 1`.
        positions: broadcasts to `[B,L]` or `[T]`; by default each sequence counts from 0. With one
            more axis, of size 2, each half of the head has its own position.
        out: a tensor to write the result into, which may be `x` itself.
    """
    source = checks.tensor("x", x, FLOAT_DTYPES)
    scalars.choice("layout", layout, scalars.LAYOUTS)
    inputs = {"x": source}
    tokens = Tokens("x", source, layout, cu_seqlens)
    checks.tensor("cos", cos, FLOAT_DTYPES)  # The tables are not optional here.
    rotary = Rotary(inputs, cos, sin, rope, positions, tokens.batch, tokens.shape, tokens.width)
    # The kernel loads a whole row before it stores it, so x itself may take the result.
    target = source if out is not None and _is_same(describe("out", out), source) else out
    result, written = make_output(target, source, source.shape, source.dtype, inputs)
    dense = dense_rows(source)
    heads = range(tokens.heads)
    operands = tokens.operand(dense), tokens.operand(written)
    finish_heads(
        device_of(inputs), tokens, *operands, real_of(source.dtype), None, rotary, heads, len(heads)
    )
    return finish(out, result, written, source, inputs)


def _is_same(out: View, x: View) -> bool:
    """Whether `out` is x, or another untracked view of just its elements."""
    if out.tensor is x.tensor:
        return True
    places = [(one.device, one.pointer, one.shape, one.strides, one.dtype) for one in (out, x)]
    return places[0] == places[1] and out.is_writable() and not out.tracks_gradient()
