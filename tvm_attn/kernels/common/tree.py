"""A tree of draft tokens, as in speculative decoding. Each new token sees its ancestors.

A new token's position is the count of older keys plus its depth. Positions then no longer rise with
the index, so no band can hold a window, and this mask applies it instead.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common.band import Band
from tvm_attn.kernels.common.masks import BoolMask
from tvm_attn.kernels.common.tokens import Sequence
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let
from tvm_attn.kernels.tir.operands import Status
from tvm_attn.parameters import UNBOUNDED


class TreeMask(BoolMask):
    """The mask's tensor is indexed by packed query and by new token.

    Each query's position is kept in the first `words` 64-bit words of the shared memory.
    """

    def __init__(self, args: Arguments, real: str) -> None:
        super().__init__(args, "bool", real)
        self.args = args
        self.words = args.queries
        self.same_for_all_rows = tirx.const(False, "bool")
        self._positions = ir.memory(args.shared, "int64")

    def band(self, older: Expr, keys: Expr) -> Band:
        """Returns a band that holds every key that any of the sequence's queries may see."""
        lowest = let("lowest", tirx.max(older - self.args.left, ir.index(0)))
        return Band(lowest, keys, ir.index(-UNBOUNDED), ir.index(UNBOUNDED))

    def find_positions(self, sequence: Sequence, status: Status) -> None:
        status.refuse(sequence.queries > self.args.tree_width)
        with ir.when(status.is_clear), ir.each("query", sequence.queries) as i:
            depth = ir.variable("depth")
            assign(depth, -1)
            with ir.loop("token", sequence.queries) as n:
                assign(depth, depth + self.shows(self._listed(sequence, i, n)).astype("int64"))
            # The window of a query that sees no new token would start before the band.
            status.refuse(tirx.all(depth < 0, self.args.left < UNBOUNDED))
            assign(self._positions[sequence.first_query + i], sequence.first_position + depth)

    def position(self, sequence: Sequence, key: Expr) -> Expr:
        n = key - sequence.first_position
        kept = self._positions[sequence.first_query + tirx.max(n, ir.index(0))]
        return tirx.Select(n < 0, key, kept)

    def entry(self, sequence: Sequence, head: Expr, query: Expr, key: Expr) -> Expr:
        n = key - sequence.first_position
        is_listed = self.shows(self._listed(sequence, query, tirx.max(n, ir.index(0))))
        behind = self._positions[sequence.first_query + query] - self.position(sequence, key)
        is_near = tirx.all(behind <= self.args.left, -behind <= self.args.right)
        return tirx.all(tirx.any(n < 0, is_listed), is_near).astype("uint8")

    def is_neutral(self, sequence: Sequence, first: Expr, count: Expr) -> Expr:
        are_old = first + count <= sequence.first_position
        return tirx.all(are_old, first >= sequence.keys - self.args.left)

    def _listed(self, sequence: Sequence, query: Expr, token: Expr) -> Expr:
        """Returns the mask's entry for a query and one of its sequence's new tokens."""
        return self.tensor.data[self.tensor.offset(0, 0, sequence.first_query + query, token)]
