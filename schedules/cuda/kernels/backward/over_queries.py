"""The second walk, which gives dk and dv."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.kv import PlainKV
from tvm_attn.kernels.common.tokens import DenseTokens
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.schedules.cuda.kernels.backward.gradients import TilePairs
from tvm_attn.schedules.cuda.kernels.backward.parts import Parts
from tvm_attn.schedules.cuda.kernels.backward.walks import Walks, add_tile, costliest_first
from tvm_attn.schedules.cuda.kernels.backward.warps import Course, Source, Warps
from tvm_attn.schedules.cuda.kernels.fragments import Fragment, column_of
from tvm_attn.schedules.cuda.kernels.pairs import Entries, Pair, Pairs, Span
from tvm_attn.schedules.cuda.kernels.tiles import Walk
from tvm_attn.schedules.cuda.space.backward import BackwardWalk
from tvm_attn.schedules.cuda.threads import (
    LANE,
    WARP,
    forget_thread,
    from_host,
    from_lane,
    grid,
    unrolled,
    wide,
)


class _Keys(NamedTuple):
    """A block's `rows` keys, of one sequence."""

    pairs: Pairs
    number: Expr
    rows: int

    @property
    def span(self) -> Span:
        first = self.number * self.rows
        return first, tirx.min(first + self.rows, self.pairs.sequence.keys)

    def anew(self) -> _Keys:
        """Returns the same keys after a shuffle, which a whole warp has to call.

        Otherwise all that follows from them is hoisted out of the loops, and spills.
        """
        return self._replace(number=wide(from_lane(self.number.astype("int32"), 0)))

    def key(self, row: Expr) -> tuple[Expr, Expr]:
        """Returns a row's key, and whether it exists. If not, it gives the last key."""
        first, stop = self.span
        return tirx.min(first + wide(row), stop - 1), first + wide(row) < stop

    def place(self, row: Expr) -> tuple[Sequence[Expr], Expr]:
        pairs = self.pairs
        key, exists = self.key(row)
        return (pairs.batch, pairs.kv_head, pairs.sequence.first_key + key), exists

    def seen_by(self, start: Expr, stop: Expr) -> Span:
        """Returns the queries that see `start` or a later key, and a key before `stop`."""
        band = self.pairs.band
        edges = start - band.after + 1, stop - band.before
        low, high = (let("edge", ir.clamp(x, 0, self.pairs.sequence.queries)) for x in edges)
        return low, high


class OverQueries:
    """Each of the `plans` is a launch. They differ only in their gradients and stages."""

    def __init__(self, walks: Walks, plans: Sequence[BackwardWalk]) -> None:
        self.walks = walks
        self.context = context = walks.context
        self.plans = plans
        self.rows, self.size = plans[0].rows, plans[0].tile
        args = context.args
        self.survey = walks.survey(self.size * context.group, self.rows)
        # The keys are cut into blocks as the rows are.
        assert isinstance(context.kv, PlainKV)
        self.tokens = context.kv.tokens
        self.batch = self.sequences = ir.index(1)
        self.parts: Parts | None = None
        if not context.spec.is_packed:
            # The gradient of K or V of batch 1 sums over all sequences, which one block then takes.
            is_shared = tirx.any(*(walks.tensors[x].strides[0].equal(0) for x in ("dk", "dv")))
            self.sequences = from_host("sequences", tirx.Select(is_shared, args.batch, ir.index(1)))
            self.batch = tirx.Select(is_shared, ir.index(1), args.batch)
            self.tokens = DenseTokens(self.batch, args.keys)
            self.parts = Parts(walks, plans[0], self.sequences.equal(1))

    def launch(self) -> None:
        if self.survey:
            self.survey.launch()
        for plan in self.plans:
            self._walk(plan)
        if self.parts:
            self._add_parts(self.parts)

    def _walk(self, plan: BackwardWalk) -> None:
        context = self.context
        args = self.context.args
        walks = self.walks
        operands = context.q, walks.tensors["dout"]
        sizes = args.batch, args.heads, args.queries
        team = walks.team(plan, Source(operands, context.spec, sizes, walks.records.memory))
        parts = self.parts.count if self.parts else ir.index(1)
        layout = args.kv_heads * parts, ir.index(1), ir.index(self.rows)
        tasks = let("tasks", self.tokens.count_blocks(*layout))
        with grid("_".join(plan.gradients), tasks, team.threads) as n:

            def each_sequence() -> Iterator[tuple[_Keys, Expr]]:
                """On Hopper this is emitted twice: for the feeder, and for the workers."""
                task = costliest_first(n, tasks, self.batch * layout[0], costs_rise=False)
                # These fit 32 bits, and so take half the registers.
                b, head, number = (
                    wide(x.astype("int32")) for x in self.tokens.locate_block(task, *layout)
                )
                kv_head = let("kv_head", ir.narrow_quotient(head, parts))
                part = let("part", wide((head - kv_head * parts).astype("int32")))
                with (
                    ir.when(number * self.rows < self.tokens.length(b)),
                    ir.loop("sequence", self.sequences) as m,
                    ir.stage("sequence"),
                ):
                    pairs = Pairs(context, context.sequence(let("b", b + m)), kv_head)
                    yield _Keys(pairs, number, self.rows), part

            with team.working(x for own in each_sequence() for x in self._each_head(*own)):
                sums = {x: team.sums(x, walks.tensors[x].width) for x in plan.gradients}
                for keys, part in each_sequence():
                    self._add_queries(team, keys, part, sums)

    def _each_head(self, keys: _Keys, part: Expr) -> Iterator[Course]:
        pairs = keys.pairs
        group = self.context.group
        size = self.size
        sequence = pairs.sequence
        states = self.survey and self.survey.of_keys(pairs, keys.span[0])
        start, stop = keys.seen_by(*keys.span)
        start = let("start", tirx.Select(start < stop, ir.round_down(start, size), stop))
        shows = (lambda origin: states.shows(ir.quotient(origin, size))) if states else None
        walk = Walk(start, stop, size, shows)
        heads = self.parts.heads if self.parts else group
        with ir.loop("member", tirx.min(heads, group - part * heads)) as n, ir.stage("head"):
            head = let("head", pairs.kv_head * group + part * heads + n)
            tokens = sequence.first_query, sequence.queries
            yield Course(walk, pairs.batch, head, *tokens, self.walks.records.start(sequence, head))

    def _add_queries(self, team: Warps, keys: _Keys, part: Expr, sums: dict[str, Fragment]) -> None:
        forget_thread()
        team.hold((self.context.k, self.context.v), keys.anew().place)
        for name, one in sums.items():
            self._restart(name, one)
        team.finish_holding()
        first, stop = keys.span
        states = self.survey and self.survey.of_keys(keys.pairs, first)
        # The band hides no pair of a tile whose origin lies from `low` to `high`.
        low, high = keys.seen_by(stop - 1, first + 1)
        high = let("high", tirx.Select(stop - first < self.rows, ir.index(-1), high - self.size))
        for course in self._each_head(keys, part):
            with team.each_tile(course) as (origin, stage):
                records = team.records
                has_unusual_row = records.has_unusual_row(stage)
                with ir.when(has_unusual_row):
                    team.clear_rows(partial(records.is_left_out, stage))
                tile = TilePairs(
                    keys.pairs,
                    self._entries(keys.anew(), course, origin, next(iter(sums.values()))),
                    records.by_column(stage),
                    tirx.any(origin < low, origin > high),
                    has_unusual_row,
                    states and states.is_altered(ir.quotient(origin, self.size)),
                )
                add_tile(team, tile, by_ds=sums.get("dk"), by_p=sums.get("dv"))
        forget_thread()
        self._finish(keys.anew(), part, sums)
        team.share_writes()

    def _entries(self, keys: _Keys, course: Course, origin: Expr, sums: Fragment) -> Entries:
        """Describes the pairs of a thread's keys with the tile of queries from `origin` on."""

        def pair(r: Expr, c: Expr) -> Pair:
            query = tirx.min(origin + wide(column_of(LANE, c)), course.length - 1)
            return Pair(course.head, query, keys.key(sums.row(r))[0])

        def seen(r: Expr) -> Span:
            j, exists = keys.key(sums.row(r))
            low, high = keys.seen_by(j, j + 1)
            return low - origin, tirx.Select(exists, high, origin) - origin

        return Entries(pair, seen, column_of(LANE, 0), partial(column_of, 0))

    def _restart(self, name: str, sums: Fragment) -> None:
        """Clears a gradient for the next sequence, unless all sequences add to it."""
        is_own = self.walks.tensors[name].strides[0] != 0
        # With a branch around this, or at the loop's end, ptxas would serialise every `wgmma`.
        with sums.each() as place:
            assign(sums[place], tirx.Select(is_own, like(sums[place], 0), sums[place]))

    def _finish(self, keys: _Keys, part: Expr, sums: dict[str, Fragment]) -> None:
        for name, one in sums.items():
            if self.parts:
                with ir.when(self.parts.are_several):
                    self.parts.store(name, one, self._block_number(keys), part)
            with ir.when(not self.parts or tirx.Not(self.parts.are_several)):
                self._store(name, one, keys)

    def _store(self, name: str, sums: Fragment, keys: _Keys) -> None:
        """Stores a gradient, unless the next sequence adds to it."""
        out = self.walks.tensors[name]
        is_last = keys.pairs.batch >= self.sequences - 1
        with ir.when(tirx.any(out.strides[0] != 0, is_last)), ir.stage("store"):
            factor = self.walks.scale if name == "dk" else like(self.walks.scale, 1)
            scaled = Fragment("scaled", sums.rows, sums.columns)
            with sums.each() as place:
                assign(scaled[place], sums[place] * factor)
            with unrolled(sums.rows) as r:
                indices, exists = keys.place(sums.row(r))
                start = let("start", out.offset(*indices))
                scaled.store_wide(r, out, start, self.context.spec.dtype, exists)

    def _block_number(self, keys: _Keys) -> Expr:
        args = self.context.args
        head = keys.pairs.batch * args.kv_heads + keys.pairs.kv_head
        return head * ir.ceil_div(args.keys, self.rows) + keys.number

    def _add_parts(self, parts: Parts) -> None:
        context, plan = self.context, self.plans[0]
        layout = context.args.kv_heads, ir.index(1), ir.index(self.rows)
        tasks = tirx.Select(parts.are_several, self.tokens.count_blocks(*layout), ir.index(0))
        with grid("add_parts", tasks, plan.warps * WARP) as n:
            block = self.tokens.locate_block(n, *layout)
            pairs = Pairs(context, context.sequence(block.batch), block.kv_head)
            for name in ("dk", "dv"):
                sums = Fragment.of(name, plan.row_tiles, self.walks.tensors[name].width)
                parts.gather(name, sums, n)
                self._store(name, sums, _Keys(pairs, block.number, self.rows))
