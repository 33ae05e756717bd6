"""Writes new keys and values into a cache.

It first checks all that attending to them will need, so that a step fails before it writes.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.cache import Cache, is_bad_scale
from tvm_attn.kernels.rowwise.rows import RowTiling, Tokens, each_token, load
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand, Status, floats, storable
from tvm_attn.spec import FLOAT_DTYPES, INDICES, MAX_HEAD_DIM

# A computed scale stays a normal number, in its own dtype and in float32.
_SCALE_RANGE = {"float16": (2.0**-14, 65504.0)}
_WIDE_SCALE_RANGE = (2.0**-126, 2.0**127)


class _Side:
    """The keys, or the values."""

    def __init__(self, args: Arguments, name: str, real: str) -> None:
        self.new = Operand(args, f"new_{name}", floats(real))
        self.stored = Operand(args, name, storable(real))
        self.scales = Operand(args, f"{name}_scale", FLOAT_DTYPES)
        self.width = getattr(args, f"{name}_width")
        self.computes_scale = getattr(args, f"computes_{name}_scale") != 0

    def load(self, row: Buffer, b: Expr, h: Expr, index: Expr) -> None:
        load(row, self.new, self.new.offset(b, h, index), self.width)

    def largest(self, row: Buffer) -> Expr:
        """The largest magnitude. As bits, magnitudes keep their order, and NaN is above all."""
        bits = ir.variable("largest", "int32")
        assign(bits, 0)
        with ir.loop("column", self.width) as d:
            assign(bits, tirx.max(bits, tirx.reinterpret("int32", row[d]) & 0x7FFFFFFF))
        return let("largest", tirx.reinterpret("float32", bits))

    def store(self, row: Buffer, *place: Expr) -> None:
        scale = None
        if row.dtype == "float32":
            with ir.when(self.computes_scale):
                step = self.largest(row) / 127
                for element, data in self.scales.cases():
                    bounds = _SCALE_RANGE.get(element.storage, _WIDE_SCALE_RANGE)
                    low, high = (ir.like(step, bound) for bound in bounds)
                    stored = element.narrow(tirx.min(tirx.max(step, low), high))
                    assign(data[self.scales.offset(*place)], stored)
            given = self.scales.read(*place, dtype="float32")
            scale = let("scale", tirx.if_then_else(self.scales.given, given, ir.like(given, 1)))
        self.stored.store_row(self.stored.offset(*place), self.width, lambda d: row[d], scale)


class _Append:
    def __init__(self, args: Arguments, real: str) -> None:
        self.args, self.real, self.status = args, real, Status(args)
        self.cache, self.tokens = Cache(args, self.status), Tokens(args, self.status)
        self.counts = Operand(args, "counts", INDICES)
        self.sides = [_Side(args, name, real) for name in "kv"]

    def extent(self, b: Expr) -> tuple[Expr, Expr, Expr]:
        """The first old token that is still needed, the first new one, and how many are new."""
        start = let("start", self.cache.lengths.read_or(0, b))
        count = let("count", self.counts.read_or(self.tokens.length(b), b))
        return let("needed", tirx.max(start - self.args.left, ir.index(0))), start, count

    def check_places(self) -> None:
        args, status = self.args, self.status
        with ir.each("sequence", args.batch) as b, ir.when(self.cache.is_active(b)):
            needed, start, count = self.extent(b)
            status.refuse_outside(count, 0, self.tokens.length(b))
            status.refuse_outside(start, 0, args.keys - count)
            self.cache.check_tables(b, needed, start + count, start)

    def check_quantization(self) -> None:
        args, cache = self.args, self.cache
        count = tirx.Select(self.sides[0].scales.given, args.batch * args.kv_heads, ir.index(0))
        with ir.when(count > 0), ir.tasks(self.status.if_clear(count)) as task:
            row = ir.allocate("row", (MAX_HEAD_DIM,), self.real)
            b, h = let("b", ir.quotient(task, args.kv_heads)), ir.remainder(task, args.kv_heads)
            needed, start, count = self.extent(b)
            for side in self.sides:
                with ir.when(cache.is_active(b)):
                    stop = tirx.Select(side.computes_scale, start, start + count)
                    with ir.each("token", stop - needed) as n:
                        page, slot = cache.locate(b, needed + n, start)
                        scale = side.scales.read(page, h, slot, dtype=self.real)
                        self.status.refuse(is_bad_scale(scale))
                    with ir.loop("token", count) as t:
                        side.load(row, b, h, self.tokens.first(b) + t)
                        is_finite = side.largest(row) <= tirx.max_value(self.real)
                        self.status.refuse(tirx.Not(is_finite))

    def write(self, tiling: RowTiling) -> None:
        args = self.args
        tokens, width = self.status.if_clear(args.tokens), args.k_width + args.v_width
        with each_token(tokens, args.kv_heads, width, tiling) as (n, first, heads):
            row = ir.allocate("row", (MAX_HEAD_DIM,), self.real)
            token = self.tokens.locate(n)
            b = token.batch
            _, start, count = self.extent(b)
            with ir.when(tirx.all(self.cache.is_active(b), token.position < count)):
                page, slot = self.cache.locate(b, start + token.position, start)
                with ir.loop("head", heads) as h:
                    for side in self.sides:
                        side.load(row, b, first + h, token.index)
                        side.store(row, page, first + h, slot)


def write_cache(args: Arguments, real: str, tiling: RowTiling) -> None:
    append = _Append(args, real)
    append.check_places()
    if "int8" in storable(real):
        append.check_quantization()
    append.write(tiling)
