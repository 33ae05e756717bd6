"""Few KV heads would leave the second walk few blocks, so each takes only part of a head group.

The blocks then leave their sums in float32, and one more launch adds those in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.schedules.cuda.kernels.backward.walks import Walks
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, Fragment
from tvm_attn.schedules.cuda.space.backward import BackwardWalk
from tvm_attn.schedules.cuda.threads import THREAD, WARP, from_host, unrolled, wide

# Parts are made until a sequence has so many blocks, or so many parts of all KV heads together.
_ENOUGH_BLOCKS = 256
_ENOUGH_PARTS = 8
_FEWEST_KEYS = 1024  # With fewer, the sums would cost too much beside the walk.
_ALIGNMENT = 256


class Parts:
    """A head group has `count` parts of so many `heads`.

    That follows from one sequence's sizes, so its bits are the same in any batch.
    """

    def __init__(self, walks: Walks, plan: BackwardWalk, is_allowed: Expr) -> None:
        context = walks.context
        args = context.args
        blocks = ir.ceil_div(args.keys, plan.rows) * args.kv_heads
        wanted = tirx.min(
            ir.ceil_div(_ENOUGH_BLOCKS, tirx.max(blocks, 1)),
            ir.ceil_div(_ENOUGH_PARTS, args.kv_heads),
        )
        wanted = tirx.Select(tirx.all(is_allowed, args.keys >= _FEWEST_KEYS), wanted, ir.index(1))
        self.heads = from_host("part_heads", tirx.max(ir.ceil_div(context.group, wanted), 1))
        self.count = from_host("parts", ir.ceil_div(context.group, self.heads))
        self.are_several = self.count > 1
        self._threads = plan.warps * WARP
        spec = context.spec
        self._first = {"dk": 0, "dv": plan.rows * spec.head_dim}
        self._widths = {"dk": spec.head_dim, "dv": spec.value_dim}
        self._floats = plan.rows * (spec.head_dim + spec.value_dim)  # of a block
        self._memory: Buffer = ir.memory(args.shared, "float32")
        start = let("start", ir.round_up(walks.bytes, _ALIGNMENT))
        self._start = from_host("first_sum", ir.quotient(start, 4))
        size = args.batch * blocks * self.count * (4 * self._floats)
        walks.bytes = tirx.Select(self.are_several, start + size, walks.bytes)

    def store(self, name: str, sums: Fragment, block: Expr, part: Expr) -> None:
        with self._each(name, sums, block, part) as (own, stored):
            assign(stored, own)

    def gather(self, name: str, sums: Fragment, block: Expr) -> None:
        """Sets `sums` to the sum of a block's parts."""
        sums.clear()
        with ir.loop("part", self.count) as n, self._each(name, sums, block, n) as (own, stored):
            assign(own, own + stored)

    @contextmanager
    def _each(
        self, name: str, sums: Fragment, block: Expr, part: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """Gives each register, and its place in memory."""
        columns = self._widths[name] // QUAD
        first = self._start + (block * self.count + part) * self._floats + self._first[name]
        first = let("first", first + wide(THREAD))
        with unrolled(sums.rows) as r, unrolled(columns) as c:
            yield sums[r, c], self._memory[first + wide((r * columns + c) * self._threads)]
