"""Copies slots within a cache, as bytes. All sources are read before any target is written."""

from __future__ import annotations

from tvm_attn.kernels.rowwise.claims import Claims
from tvm_attn.kernels.rowwise.rows import RowTiling, each_token
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.parameters import COPIED_TENSORS
from tvm_attn.spec import INDICES


def copy_slots(args: Arguments, real: str, tiling: RowTiling) -> None:
    status = Status(args)
    slots = let("slots", args.pages * args.page_size)
    source, target = Operand(args, "source", INDICES), Operand(args, "target", INDICES)
    tensors = [Operand(args, name, ["bool"]) for name in COPIED_TENSORS]
    widths = [getattr(args, f"{name}_width") for name in COPIED_TENSORS]
    width = let("width", sum(widths))
    claims = Claims(args, status, args.pairs)
    staged = ir.memory(args.shared, "uint8")
    status.need_shared(claims.bytes + args.pairs * args.kv_heads * width)
    with ir.each("pair", args.pairs) as n:
        status.refuse_outside(target.read(n), -1, slots - 1)
        with ir.when(target.read(n) >= 0):
            status.refuse_outside(source.read(n), 0, slots - 1)
    with ir.when(status.is_clear):
        claims.stake(target.read)

    for listed in (source, target):
        pairs = status.if_clear(args.pairs)
        with each_token(pairs, args.kv_heads, width, tiling) as (n, first, heads):
            with ir.when(target.read(n) >= 0), ir.loop("head", heads) as h:
                page, slot = ir.divide(let("listed", listed.read(n)), args.page_size)
                kept = let("kept", claims.bytes + (n * args.kv_heads + first + h) * width)
                for tensor, count in zip(tensors, widths, strict=True):
                    start = let("start", tensor.offset(page, first + h, slot))
                    with ir.row(count) as d:
                        if listed is source:
                            assign(staged[kept + d], tensor.data[start + d])
                        else:
                            assign(tensor.data[start + d], staged[kept + d])
                    kept = let("kept", kept + count)
