"""Split-KV: how a sequence's keys are cut into splits that run as separate tasks.

The edges follow from the sequence's own sizes and the call's options. So its bits depend neither on
the batch, the cache's capacity nor the number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import KeyRange, evened
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let

_FREE_ROWS = 16  # The partial results of so few rows cost next to nothing.
_KEYS_PER_ROW = 32  # Each further row asks for so many keys in a split.
_LONG_SPLIT = 1024  # The partial results of a split with so many keys take little time.
_KEYS_PER_RESULT = 8  # A longer split has so many keys for each row, which bounds their memory.


@dataclass(frozen=True)
class SplitRule:
    """Each split leaves a partial result for each row, which these limits keep small."""

    keys: int  # A split has so many keys, unless a limit below asks for more.
    most_splits: int
    most_results: int  # This limits rows times splits, for one KV head.

    def limit(self, rows: Expr) -> Expr:
        """Returns the most splits for a sequence that has so many rows for each KV head."""
        shares = ir.quotient(self.most_results, tirx.max(rows, ir.index(1)))
        return ir.clamp(shares, 1, self.most_splits)


def asked_size(context: Context) -> Expr:
    """Returns the caller's `partition_size`, or 0 where the kernel chooses the splits."""
    can_ask = context.spec.is_cached or context.spec.op == "flex_attention"
    return context.args.partition_size if can_ask else ir.index(0)


class Splits:
    """A sequence has `count` splits of `size` keys.

    Unless the caller asks for a size, it is a multiple of `key_tile`.
    """

    def __init__(
        self, context: Context, sequence: Sequence, rule: SplitRule, key_tile: Expr
    ) -> None:
        band = sequence.band
        asked = asked_size(context)
        self._start = let("start", band.start(0))
        self.keys = let("keys", tirx.max(band.stop(sequence.queries - 1) - self._start, 0))
        long_split = tirx.max(sequence.rows * _KEYS_PER_RESULT, ir.index(_LONG_SPLIT))
        fewest = let("fewest", tirx.min((sequence.rows - _FREE_ROWS) * _KEYS_PER_ROW, long_split))
        share = let("share", ir.ceil_div(self.keys, rule.limit(sequence.rows)))
        own = tirx.max(share, ir.index(rule.keys))
        own = ir.ceil_div(evened(self.keys, tirx.max(own, fewest)), key_tile) * key_tile
        # A cache's caller gets just what it asks for, since a shared prefix's rows are a batch.
        given = asked if context.spec.is_cached else tirx.max(asked, tirx.max(share, fewest))
        self.size = ir.opaque("split_size", tirx.Select(asked > 0, given, own))
        self.count = ir.opaque("splits", ir.ceil_div(self.keys, self.size))

    def range_of(self, number: Expr) -> KeyRange:
        """The last range may pass the sequence's end."""
        start = ir.opaque("edge", self._start + number * self.size)
        return KeyRange(start, ir.opaque("end", start + self.size))
