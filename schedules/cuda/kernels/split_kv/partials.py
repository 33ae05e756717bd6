"""Where the splits leave their results for the merge."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.schedules.cuda.kernels.split_kv.rule import MOST_RESULTS, Rule
from tvm_attn.spec import ITEM_BYTES


class Partials:
    """Each row's weighted values, maximum and sum, for each of its splits.

    The host sizes them without seeing a length or an offset. Either every row gets room for the
    `most` splits that any sequence has, or every sequence for the most results that the rule
    allows it, whichever takes less. They start at the 64-bit word `first` of the shared memory.
    """

    def __init__(self, context: Context, rule: Rule, first: Expr) -> None:
        self.context = context
        self.rule = rule
        args = context.args
        keys = args.keys
        if context.spec.is_cached:
            keys = tirx.min(keys, args.left + args.right + args.queries)
        self.most = rule.most(let("most_keys", keys))
        rows = context.queries.total * context.group
        room = rows * self.most
        if context.spec.is_packed:
            by_sequence = rows + args.batch * MOST_RESULTS
            self._is_by_row = let("is_by_row", tirx.any(rule.asked > 0, room <= by_sequence))
            room = tirx.Select(self._is_by_row, room, by_sequence)
        self._of_a_head = let("of_a_head", room)
        self.data = ir.memory(args.shared, context.real)
        self.row_size = context.v.width + 2
        self._first = 2 * first
        size = self._first + args.kv_heads * self._of_a_head * self.row_size
        context.status.need_shared(size * ITEM_BYTES[context.real])

    def start(self, sequence: tokens.Sequence, kv_head: Expr, row: Expr, split: Expr) -> Expr:
        context = self.context
        b = sequence.batch
        before = sequence.first_query if context.spec.is_packed else b * sequence.queries
        before = before * context.group
        number = (before + row) * self.most
        if context.spec.is_packed:
            in_sequence = before + b * MOST_RESULTS + row * self.rule.limit(sequence.rows)
            number = tirx.Select(self._is_by_row, number, in_sequence)
        number = kv_head * self._of_a_head + number + split
        return let("result", self._first + number * self.row_size)
