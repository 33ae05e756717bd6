"""Copies tokens, as bytes, from a padded batch into a packed one, or back."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.rowwise.rows import RowTiling, Tokens, each_item
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status


def padding(args: Arguments, real: str, tiling: RowTiling) -> None:
    status = Status(args)
    tokens = Tokens(args, status)
    padded, packed = (Operand(args, name, ["bool"]) for name in ("padded", "packed"))
    with ir.when(status.is_clear), ir.each("sequence", args.batch) as b:
        status.refuse(tokens.length(b) > args.length)
    with each_item(status.if_clear(args.batch * args.length), args.width, tiling) as n:
        b = let("batch", ir.quotient(n, args.length))
        slot = let("slot", n - b * args.length)
        length = let("length", tokens.length(b))
        position = let("position", slot - args.pads_left * (args.length - length))
        is_token = tirx.all(position >= 0, position < length)
        restores = args.restores != 0
        here = let("here", padded.offset(b, slot))
        there = let("there", packed.offset(tokens.first(b) + position))
        with ir.when(tirx.all(is_token, tirx.Not(restores))), ir.row(args.width) as d:
            assign(packed.data[there + d], padded.data[here + d])
        with ir.when(tirx.all(is_token, restores)), ir.row(args.width) as d:
            assign(padded.data[here + d], packed.data[there + d])
        with ir.when(tirx.all(tirx.Not(is_token), restores)), ir.row(args.width) as d:
            assign(padded.data[here + d], 0)
