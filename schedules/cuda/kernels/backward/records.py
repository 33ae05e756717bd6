"""Each row's record, which the backward pass needs beside its products: its lse, and its delta."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.backward.probabilities import Lse
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels.fragments import LOG2_E, QUAD, column_of
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Rows
from tvm_attn.schedules.cuda.kernels.tiles import CHUNK
from tvm_attn.schedules.cuda.space.backward import RECORD_FIELDS
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    WARP,
    across_lanes,
    from_host,
    in_any_lane,
    ptx,
    registers,
    u32,
    unrolled,
    wide,
)

# A row's lse is `ROW_MAX + LOG2_SUM / LOG2_E`. The first part is 0 for an lse of a usual size, and
# infinite for a row that does not count.
ROW_MAX, LOG2_SUM, DELTA = range(RECORD_FIELDS)
_LARGEST_USUAL_LSE = 256  # Holding one this large in one number moves a probability by 3e-5.
# It gives a field of the row that a fragment's entry (r, c) belongs to.
Read = Callable[[int, Expr, Expr], Expr]


class Records:
    """The records that the first walk leaves for the second, in tiles of `size` queries of a head.

    A tile holds one field after another. A sequence's last tile is filled up.
    """

    def __init__(self, context: Context, dout: Operand, size: int) -> None:
        self.context = context
        self.dout = dout
        self.size = size
        args = context.args
        self.memory = ir.memory(args.shared, context.real)
        if context.spec.is_packed:
            self._tiles = from_host("tiles", ir.quotient(args.queries, size) + args.batch)
        else:
            self._tiles = from_host("tiles", ir.ceil_div(args.queries, size) * args.batch)
        self.bytes = let("record_bytes", self._tiles * args.heads * (4 * size * RECORD_FIELDS))

    def start(self, sequence: Sequence, head: Expr) -> Expr:
        """Returns the index of the first tile of a sequence's head."""
        if self.context.spec.is_packed:
            first = ir.quotient(sequence.first_query, self.size) + sequence.batch
        else:
            first = ir.ceil_div(sequence.queries, self.size) * sequence.batch
        return let("records", (head * self._tiles + first) * (self.size * RECORD_FIELDS))

    def make(self, own: OwnRows) -> Buffer:
        """Computes and stores the records of a thread's rows, and returns them by row and field."""
        context = self.context
        lse = Lse(context)
        dlse, deltas = (Operand(context.args, name, [context.real]) for name in ("dlse", "delta"))
        record = registers("record", context.real, own.count, RECORD_FIELDS)
        products = self._dot_outputs(own)
        with unrolled(own.count) as r:
            offset = own.offset(lse.log_sum, r)
            counts = lse.counts(offset, own.exists(r))
            parts = _folded(*(let("part", x) for x in lse.parts(offset, counts)))
            for field, part in zip((ROW_MAX, LOG2_SUM), parts, strict=True):
                assign(record[r, field], part)
            delta = record[r, DELTA]
            assign(delta, tirx.Select(counts, across_lanes(products[r], QUAD), like(delta, 0)))
            with ir.when(tirx.all(counts, dlse.given)):
                assign(delta, delta - dlse.data[offset])
            with ir.when(tirx.all(own.exists(r), (LANE & 3).equal(0))):
                with ir.when(tirx.all(counts, deltas.given)):
                    assign(deltas.data[offset], delta)
                fields = [record[r, n] for n in range(RECORD_FIELDS)]
                self._store(own.rows.sequence, own.head[r], own.query[r], fields)
        self._fill_up(own.rows)
        return record

    def _dot_outputs(self, own: OwnRows) -> Buffer:
        """Returns a thread's part of `dout . out`, for each of its rows."""
        element = self.context.element
        operands = self.dout, self.context.out
        chunks = self.dout.width // CHUNK
        sums = registers("products", "float32", own.count)
        words = registers("words", "uint32", len(operands), 4)

        def value(n: int, c: Expr) -> Expr:
            bits = let("bits", (words[n, c >> 1] >> u32((c & 1) * 16)).astype("uint16"))
            return element.widen(tirx.reinterpret(element.storage, bits))

        with unrolled(own.count) as r:
            starts = [own.offset(x, r) for x in operands]
            assign(sums[r], 0)
            with unrolled(-(-chunks // QUAD)) as step:
                chunk = step * QUAD + (LANE & 3)
                with ir.when(chunks % QUAD == 0 or chunk < chunks):
                    for n, (operand, start) in enumerate(zip(operands, starts, strict=True)):
                        first = tirx.address_of(operand.data[start + wide(chunk * CHUNK)])
                        ptx("ld.global.v4.b32", *(words[n, x] for x in range(4)), first)
                    with unrolled(CHUNK) as c:
                        assign(sums[r], sums[r] + value(0, c) * value(1, c))
        return sums

    def _fill_up(self, rows: Rows) -> None:
        """Makes the block with a sequence's last row store the records past its end."""
        sequence, group = rows.sequence, self.context.group
        query = let("query", sequence.queries + wide(THREAD))
        is_last = (rows.first + rows.count).equal(sequence.rows)
        is_filler = query < ir.round_up(sequence.queries, self.size)
        fields = [math.inf if n == ROW_MAX else 0.0 for n in range(RECORD_FIELDS)]
        with ir.when(tirx.all(is_last, is_filler)), ir.loop("head", group) as n:
            self._store(sequence, rows.pairs.kv_head * group + n, query, fields)

    def _store(self, sequence: Sequence, head: Expr, query: Expr, fields: list[Expr]) -> None:
        origin = ir.round_down(query, self.size)
        first = let("record", self.start(sequence, head) + origin * (RECORD_FIELDS - 1) + query)
        for n, value in enumerate(fields):
            assign(self.memory[first + n * self.size], value)


class RecordTile:
    """Room in shared memory for `stages` tiles of records, which are read two rows at a time."""

    def __init__(self, size: int, stages: int) -> None:
        self.size = size
        self.bytes = 4 * size * RECORD_FIELDS
        self.words = ir.allocate("records", (stages, RECORD_FIELDS, size // 2), "uint64", "shared")

    def field(self, stage: Expr, field: int, pair: Expr, half: Expr) -> Expr:
        """Returns a field of the row `2 * pair + half`."""
        word = self.words[stage, field, pair] >> ir.unsigned(wide(half * 32))
        return tirx.reinterpret("float32", let("bits", u32(word)))

    def by_column(self, stage: Expr) -> Read:
        return lambda field, _, c: self.field(stage, field, column_of(LANE, c & -2) >> 1, c & 1)

    def has_unusual_row(self, stage: Expr) -> Expr:
        """Whether any row's `ROW_MAX` is not 0. All warps come to the same answer."""
        pairs = self.size // 2
        found = tirx.const(0, "uint64")
        for first in range(0, pairs, WARP):
            found |= self.words[stage, ROW_MAX, tirx.min(first + LANE, pairs - 1)]
        return in_any_lane(found != like(found, 0))

    def is_left_out(self, stage: Expr, row: Expr) -> Expr:
        return tirx.Not(counts(self.field(stage, ROW_MAX, row >> 1, row & 1)))


def counts(row_max: Expr) -> Expr:
    return tirx.Not(row_max.equal(like(row_max, math.inf)))


def _folded(row_max: Expr, log_sum: Expr) -> tuple[Expr, Expr]:
    """Returns the fields `ROW_MAX` and `LOG2_SUM`, from the two parts of an lse."""
    lse, zero = let("lse", row_max + log_sum), like(row_max, 0)
    is_usual = let("is_usual", tirx.abs(lse) <= like(lse, _LARGEST_USUAL_LSE))
    is_whole = row_max.equal(zero)
    first = tirx.Select(is_usual, zero, tirx.Select(is_whole, lse, row_max))
    second = tirx.Select(is_usual, lse, tirx.Select(is_whole, zero, log_sum))
    return first, second * like(lse, LOG2_E)
