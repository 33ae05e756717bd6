"""The KV source: where a sequence's keys and values are, and how they become real numbers."""

from __future__ import annotations

from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.cache import Cache
from tvm_attn.kernels.common.tokens import Sequence, Tokens
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Arguments, Expr, let
from tvm_attn.kernels.tir.operands import Operand, Status
from tvm_attn.spec import FLOAT_DTYPES, INDICES, INT4, SCALED_DTYPES


class KVTensor(Operand):
    """This is K or V. With `scales`, an element stands for itself times its scale."""

    def __init__(self, args: Arguments, name: str, dtype: str, width: int) -> None:
        super().__init__(args, name, [dtype], width)
        self.element = ELEMENTS[dtype]
        self.is_four_bits = dtype == INT4
        self.scales: Operand | None = None
        if dtype in SCALED_DTYPES:
            self.scales = Operand(args, f"{name}_scale", FLOAT_DTYPES)

    @property
    def is_token_major(self) -> Expr:
        """Whether the KV heads of a token lie together, and not the tokens of a KV head."""
        return self.strides[1] < self.strides[2]


class Place(NamedTuple):
    """A place holds a key's indices on the first and the third axis of K and V."""

    page: Expr
    slot: Expr
    adjacent: Expr  # So many keys, this one included, lie in consecutive slots.


class PlainKV:
    """`attention` and `varlen_attention` have this source, whose keys lie in order."""

    def __init__(self, args: Arguments, tokens: Tokens) -> None:
        self.args = args
        self.tokens = tokens

    def check_offsets(self) -> None:
        self.tokens.check()

    def check(self, sequence: Sequence) -> None:
        pass

    def length(self, b: Expr) -> Expr:
        return self.tokens.length(b)

    def first(self, b: Expr) -> Expr:
        return self.tokens.first(b)

    def first_position(self, b: Expr, queries: Expr, keys: Expr) -> Expr:
        return self.args.bottom_right * (keys - queries)

    def locate(self, sequence: Sequence, key: Expr) -> Place:
        return Place(sequence.batch, sequence.first_key + key, sequence.keys - key)

    def is_idle(self, sequence: Sequence, query: Expr) -> Expr:
        return tirx.const(False, "bool")


class CachedKV:
    """This source is a dense, paged or beam cache. A sequence's queries are its last tokens."""

    def __init__(
        self, args: Arguments, status: Status, checks_reads: bool, is_packed: bool
    ) -> None:
        self.args = args
        self.is_packed = is_packed
        self.status = status
        self.cache = Cache(args, status, checks_reads)
        self.later = Operand(args, "later", INDICES)

    def check_offsets(self) -> None:
        pass

    def check(self, sequence: Sequence) -> None:
        """Refuse a bad length, and a bad table entry for any key that a query may see."""
        args = self.args
        cache = self.cache
        b = sequence.batch
        with ir.when(cache.is_active(b)):
            self.status.refuse_outside(cache.lengths.read(b), 0, args.keys - args.appended)
            self.status.refuse(tirx.all(args.holds_queries != 0, sequence.keys < sequence.queries))
            with ir.when(sequence.queries > 0):
                start = sequence.band.start(0)
                new = sequence.keys - args.appended
                cache.check_tables(b, start, sequence.keys, new)

    def length(self, b: Expr) -> Expr:
        args = self.args
        cache = self.cache
        keys = ir.variable("keys")
        room = tirx.Select(args.pages > 0, args.keys, ir.index(0))
        ir.assign(keys, 0)
        with ir.when(cache.is_active(b)):
            old = cache.within(cache.lengths.read(b), room - args.appended)
            ir.assign(keys, old + args.appended)
        return let("keys", keys)

    def first(self, b: Expr) -> Expr:
        return ir.index(0)

    def first_position(self, b: Expr, queries: Expr, keys: Expr) -> Expr:
        return keys + self.later.read_or(0, b) - queries

    def locate(self, sequence: Sequence, key: Expr) -> Place:
        page, slot = self.cache.locate(sequence.batch, key, sequence.keys - self.args.appended)
        has_beams = self.cache.beam_table.given
        return Place(page, slot, tirx.Select(has_beams, ir.index(1), self.args.page_size - slot))

    def is_idle(self, sequence: Sequence, query: Expr) -> Expr:
        """A query that comes before all keys is padding. It gets zeros, and not even a sink.

        Packed queries have no padding.
        """
        if self.is_packed:
            return tirx.const(False, "bool")
        return sequence.band.stop(query).equal(0)
