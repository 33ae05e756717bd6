"""Converts a new key or value to its cache's format, and computes its scales."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import four_bits
from tvm_attn.kernels.common.cache import is_bad_scale
from tvm_attn.kernels.int8.levels import largest_magnitude
from tvm_attn.kernels.rowwise.rows import Token, load
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import Element
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand, Status, floats
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.spec import FLOAT8, FLOAT_DTYPES, INT4, INT4_GROUPS, MAX_HEAD_DIM, SCALED_DTYPES

_SMALLEST_SCALE = 2.0**-126  # A computed scale stays a normal number in float32.
_FLOAT16_NORMAL = 2.0**-14  # Below this, float16's numbers are _FLOAT16_GAP apart.
_FLOAT16_GAP = 2.0**-24

Place = tuple[Expr, Expr, Expr]  # a page, a head and a slot


class WorkRows:
    """`row` holds the key or the value that is being written."""

    def __init__(self, real: str) -> None:
        self.row = ir.allocate("row", (MAX_HEAD_DIM,), real)
        self.spare = ir.allocate("spare", (MAX_HEAD_DIM,), real)


class CacheSide:
    """A side is the keys or the values: the new rows, the cache and its scales."""

    def __init__(self, args: Arguments, name: str, real: str) -> None:
        self.can_quantize = real == "float32"
        self.new = Operand(args, f"new_{name}", floats(real))
        in_bytes = [dtype for dtype in SCALED_DTYPES if dtype != INT4]
        dtypes = (*floats(real), *in_bytes) if self.can_quantize else floats(real)
        self.stored = Operand(args, name, dtypes)
        self.nibbles = Operand(args, name, [INT4])
        self.is_four_bits = getattr(args, f"{name}_type").equal(TYPE_CODES["uint8"])
        self.scales = Operand(args, f"{name}_scale", FLOAT_DTYPES)
        self.width = getattr(args, f"{name}_width")
        self.computes_scale = getattr(args, f"computes_{name}_scale") != 0
        self.shares_scale = getattr(args, f"shares_{name}_scale") != 0
        self.kv_heads = args.kv_heads
        self.is_written = name == "k" or args.keys_only.equal(0)

    def load(self, rows: WorkRows, token: Token, head: Expr) -> None:
        load(rows.row, self.new, self.new.offset(token.batch, head, token.index), self.width)
        if self.can_quantize:
            with ir.when(self.is_four_bits):
                four_bits.rotate(rows.row, rows.spare, self.width)

    def check(self, rows: WorkRows, token: Token, place: Place, status: Status) -> None:
        """Refuse a bad given scale, and a row that the format or its scale cannot hold."""
        with ir.when(tirx.Not(self.computes_scale)):
            status.refuse(is_bad_scale(self.scales.read(*place, dtype="float32")))
        with ir.when(tirx.any(self.computes_scale, tirx.Not(self.stored.has_dtype(FLOAT8)))):
            self.load(rows, token, place[1])
            largest = largest_magnitude(rows.row, self.width)
            status.refuse(ir.is_nonfinite(largest))
            with ir.when(tirx.all(self.computes_scale, self.scales.has_dtype("float16"))):
                highest = like(largest, four_bits.HIGHEST_LEVEL)
                scale = largest / tirx.Select(
                    self.is_four_bits, highest, self.stored.highest_level()
                )
                status.refuse(scale > tirx.max_value("float16").astype("float32"))

    def largest_of_all_heads(self, rows: WorkRows, token: Token) -> Expr:
        """Returns the largest magnitude in a token if its heads share a scale, or else 0."""
        largest = ir.variable("of_all_heads", "float32")
        assign(largest, 0)
        if self.can_quantize:
            with ir.when(self.shares_scale), ir.loop("head", self.kv_heads) as h:
                load(rows.row, self.new, self.new.offset(token.batch, h, token.index), self.width)
                assign(largest, tirx.max(largest, largest_magnitude(rows.row, self.width)))
        return let("largest", largest)

    def store(self, rows: WorkRows, of_all_heads: Expr, place: Place) -> None:
        row = rows.row
        if not self.can_quantize:
            self.stored.store_row(self.stored.offset(*place), self.width, lambda d: row[d])
            return
        with ir.when(self.is_four_bits):
            self._store_nibbles(rows, place)
        with ir.when(tirx.Not(self.is_four_bits)):
            with ir.when(self.computes_scale):
                largest = tirx.max(largest_magnitude(row, self.width), of_all_heads)
                exact = largest / self.stored.highest_level()
                for element, data in self.scales.cases():
                    assign(data[self.scales.offset(*place)], _stored_scale(exact, element))
            given = self.scales.read(*place, dtype="float32")
            scale = let("scale", tirx.if_then_else(self.scales.given, given, like(given, 1)))
            self.stored.store_row(self.stored.offset(*place), self.width, lambda d: row[d], scale)

    def _store_nibbles(self, rows: WorkRows, place: Place) -> None:
        row = rows.row
        largest = four_bits.largest_of_groups(row, self.width)
        first = let("first_scale", self.scales.offset(*place))
        steps = ir.allocate("steps", (INT4_GROUPS,), "float32")
        for element, data in self.scales.cases():
            with ir.each("group", INT4_GROUPS) as g:
                exact = let("exact", largest[g] / tirx.const(four_bits.HIGHEST_LEVEL, "float32"))
                stored = let("stored", _stored_scale(exact, element))
                assign(data[first + g], stored)
                assign(steps[g], element.widen(stored).astype("float32"))
        start = let("start", self.nibbles.offset(*place))
        with ir.each("byte", ir.quotient(self.width, 2)) as n:
            step = let("step", steps[four_bits.group_of(n >> 2)])
            low, high = (four_bits.nibble(row[2 * n + m] / step) for m in range(2))
            assign(self.nibbles.data[start + n], (low | (high << 4)).astype("uint8"))


def _stored_scale(exact: Expr, element: Element) -> Expr:
    """A scale is never 0. A coarse one is rounded up, since the row would saturate otherwise."""
    if element.storage != "float16":
        return element.narrow(tirx.max(exact, like(exact, _SMALLEST_SCALE)))
    gap = like(exact, _FLOAT16_GAP)
    raised = tirx.max(exact + gap * like(exact, 0.5), gap)
    return element.narrow(tirx.Select(exact < like(exact, _FLOAT16_NORMAL), raised, exact))
