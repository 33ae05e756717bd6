"""How split-KV cuts a sequence's keys on a GPU.

The splits follow from a sequence's own sizes. Only their places in a launch look at the batch.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.splits import asked_size
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.schedules.cuda.space.limits import MMA_ROWS
from tvm_attn.schedules.cuda.space.split_kv import SplitDecisions
from tvm_attn.schedules.cuda.threads import from_host, wide

_MOST_SPLITS = 128
MOST_RESULTS = 2048  # This limits rows times splits, for one KV head.
_SHORTEST_SPLIT_BITS = 7
_SPLIT_MULTIPLE = 64


@dataclass(frozen=True)
class Splits:
    """A sequence's `keys` from `start` on are cut into splits of `size`."""

    start: Expr
    keys: Expr
    size: Expr

    def count(self) -> Expr:
        return ir.opaque("splits", ir.ceil_div(self.keys, self.size))

    def has(self, number: Expr) -> Expr:
        return number * self.size < self.keys


def _limit(rows: Expr) -> Expr:
    share = ir.narrow_quotient(ir.index(MOST_RESULTS), ir.clamp(rows, 1, MOST_RESULTS))
    return tirx.min(share, ir.index(_MOST_SPLITS))


class Rule:
    """Long sequences get splits of the tuned size, and shorter ones enough to fill the chip."""

    def __init__(self, context: Context, decisions: SplitDecisions) -> None:
        self.context = context
        self.partition = decisions.partition
        self.asked = asked_size(context)
        args = context.args
        self._spread = from_host("spread", ir.ceil_div(decisions.spread, args.kv_heads))
        self._fewest_rows = context.group * (1 if context.spec.is_packed else args.queries)
        self._highest_limit = from_host("limit", _limit(self._fewest_rows))

    def limit(self, rows: Expr) -> Expr:
        """Returns the most splits for a sequence that has so many rows for each KV head."""
        return _limit(rows) if self.context.spec.is_packed else self._highest_limit

    def most(self, keys: Expr) -> Expr:
        """Bounds the splits of every sequence of the call, if none has more keys than these."""
        as_asked = ir.ceil_div(keys, tirx.max(self.asked, ir.index(1)))
        if not self.context.spec.is_cached:
            as_asked = tirx.min(as_asked, self._highest_limit)
        most = tirx.Select(self.asked > 0, as_asked, self._wanted(keys, self._fewest_rows))
        return from_host("most", tirx.max(most, ir.index(1)))

    def splits(self, sequence: tokens.Sequence) -> Splits:
        band = sequence.band
        start = let("start", band.start(0))
        keys = let("keys", tirx.max(band.stop(sequence.queries - 1) - start, 0))
        share = ir.ceil_div(tirx.max(keys, ir.index(1)), self._wanted(keys, sequence.rows))
        own = ir.round_up(let("share", share), _SPLIT_MULTIPLE)
        # A cache's caller gets just what it asks for, since a shared prefix's rows are a batch.
        given = self.asked
        if not self.context.spec.is_cached:
            given = tirx.max(given, ir.ceil_div(keys, self.limit(sequence.rows)))
        size = tirx.if_then_else(self.asked > 0, given, own)
        return Splits(start, keys, ir.opaque("split_size", size))

    def _wanted(self, keys: Expr, rows: Expr) -> Expr:
        """Each split leaves a partial result for each row, so splits grow with the rows."""

        def pieces(bits: Expr) -> Expr:
            return ((keys - 1) >> bits) + 1

        has_some, has_many = (wide(rows > n) for n in (MMA_ROWS // 2, MMA_ROWS))
        to_fill = tirx.min(self._spread, pieces(has_some + has_many + _SHORTEST_SPLIT_BITS))
        wanted = tirx.max(pieces(has_many + self.partition.bit_length() - 1), to_fill)
        return ir.opaque("wanted", ir.clamp(wanted, 1, self.limit(rows)))
