"""Finishes a projection's heads: scales, bias, and a rotary embedding of the first ones."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.rowwise.rows import Projection, RowTiling, Token, Tokens, each_token, load
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status, floats
from tvm_attn.spec import FLOAT_DTYPES, INDICES, MAX_HEAD_DIM


def rotary(args: Arguments, real: str, tiling: RowTiling) -> None:
    status = Status(args)
    projection = Projection(args, real)
    tokens = Tokens(args, status)
    out = Operand(args, "out", floats(real))
    tables = [Operand(args, name, FLOAT_DTYPES) for name in ("cos", "sin")]
    by_sequence = args.table_stride0, args.table_stride1
    columns = let("columns", args.pairs * (args.full_width + 1))
    positions = Operand(args, "positions", INDICES)
    active = Operand(args, "active", ["bool"])

    def position(token: Token, part: Expr) -> Expr:
        return positions.read_or(token.position, token.batch, token.index, part)

    with ir.when(status.is_clear), ir.each("sequence", args.batch) as b:
        with ir.when(active.read_or(1, b) != 0), ir.each("token", tokens.length(b)) as t:
            with ir.loop("part", args.parts) as part:
                token = Token(b, t, tokens.first(b) + t)
                status.refuse_outside(position(token, part), 0, args.max_positions - 1)

    count = status.if_clear(args.tokens)
    with each_token(count, args.heads, args.width, tiling) as (n, first, heads):
        cos, sin, row = (ir.allocate(x, (MAX_HEAD_DIM,), real) for x in ("cos", "sin", "head"))
        token = tokens.locate(n)
        with ir.when(active.read_or(1, token.batch) != 0):
            with ir.loop("part", args.parts) as part:
                for angles, table, stride in zip((cos, sin), tables, by_sequence, strict=True):
                    start = table.offset(position(token, part), part * args.table_step)
                    load(angles, table, start + token.batch * stride, columns, at=part * columns)
            with ir.loop("head", heads) as m:
                h = first + m
                place = token.batch, h, token.index
                projection.load(row, projection.x.offset(*place), h, args.width)
                with ir.when(h < args.rotated_heads), ir.loop("part", args.parts) as part:
                    _rotate(args, part, part * columns, row, cos, sin)
                out.store_row(out.offset(*place), args.width, lambda d: row[d])


def _rotate(
    args: Arguments, part: Expr, first_angle: Expr, row: Buffer, cos: Buffer, sin: Buffer
) -> None:
    start = let("start", part * ir.quotient(args.width, args.parts))
    first_angle = let("angle", first_angle)

    def rotate_pairs(stride: int, gap: Expr, angle_stride: int, angle_gap: Expr) -> None:
        """Pair i starts at column `i * stride`, and its second column lies `gap` further on.

        The same goes for their angles in the tables.
        """
        with ir.row(args.pairs) as i:
            first, second = row[start + i * stride], row[start + i * stride + gap]
            x, y = let("x", first), let("y", second)
            angle = first_angle + i * angle_stride
            assign(first, x * cos[angle] - y * sin[angle])
            assign(second, y * cos[angle + angle_gap] + x * sin[angle + angle_gap])

    is_interleaved = args.interleaved != 0
    with ir.when(tirx.all(is_interleaved, args.full_width.equal(0))):
        rotate_pairs(stride=2, gap=1, angle_stride=1, angle_gap=0)
    with ir.when(tirx.all(is_interleaved, args.full_width != 0)):
        rotate_pairs(stride=2, gap=1, angle_stride=2, angle_gap=1)
    with ir.when(tirx.Not(is_interleaved)):
        angle_gap = let("angle_gap", args.pairs * args.full_width)
        rotate_pairs(stride=1, gap=args.pairs, angle_stride=1, angle_gap=angle_gap)
