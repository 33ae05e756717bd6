"""Split-KV on a GPU: a block takes some rows and one split of their keys, and a launch merges them.

Lengths and tables are checked where they are read, and results are written only after all of that.
The launches form a chain, in which each starts while the one before is still running.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.merge import Merged
from tvm_attn.kernels.decode.partials import finish_row
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.parameters import ALIGNMENT, TYPE_CODES
from tvm_attn.schedules.cuda import chain
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import exp
from tvm_attn.schedules.cuda.kernels.pairs import Pairs
from tvm_attn.schedules.cuda.kernels.rows import Rows
from tvm_attn.schedules.cuda.kernels.split_plan import MOST_RESULTS, Plan, Rule, Splits
from tvm_attn.schedules.cuda.kernels.tiles import Walk
from tvm_attn.schedules.cuda.space import SplitDecisions
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    WARP,
    across_lanes,
    forget_thread,
    from_host,
    from_lane,
    grid,
    registers,
    synchronize,
    u32,
    unrolled,
    wide,
)
from tvm_attn.spec import ITEM_BYTES, KernelSpec, cached_bytes

# The host sees only a cache's capacity, and a block for each split of that might mostly be idle.
# So past this many for each worker, a block takes several splits.
_BLOCKS_PER_WORKER = 8
_FEWEST_SHARES = 8  # A long sequence among short ones still gets so many blocks for each KV head.
_MOST_MERGING_THREADS = 512


class Loop(NamedTuple):
    """One launch. Its blocks have `rows` rows each, of the sequences whose rows it `takes`.

    If it `can_finish`, it stores the output of rows that have a single split itself.
    """

    rows: int
    threads: int
    work: Callable[[Split], None]
    takes: Callable[[ir.Arguments, Expr], Expr] = lambda *_: tirx.const(True, "bool")
    can_finish: bool = False
    resident: int = 1  # So many of its blocks are to fit a multiprocessor's registers.


class Split(Rows):
    """A block's rows and one split of their keys."""

    def __init__(
        self, results: Results, loop: Loop, pairs: Pairs, splits: Splits, block: Expr, number: Expr
    ) -> None:
        forget_thread()
        self.results = results
        self.loop = loop
        self.number = number
        self.is_final = results.is_final(loop, splits)
        first = let("first_row", block * loop.rows)
        count = let("count", tirx.min(pairs.sequence.rows - first, ir.index(loop.rows)))
        if pairs.context.spec.is_packed:  # Beside a plan's state, its upper half would spill.
            count = wide(let("count", u32(count)))
        super().__init__(pairs, first, count)
        edge = let("edge", splits.start + number * splits.size)
        start, stop = self.keys
        self.keys = (
            let("start", tirx.max(edge, start)),
            let("stop", tirx.min(edge + splits.size, stop)),
        )

    def walk(self, size: int) -> Walk:
        return self.walk_from(self.keys[0], size)

    def locate(self, key: Expr) -> tuple[Expr, Expr, Expr]:
        page, slot, _ = self.context.kv.locate(self.sequence, let("key", key))
        return page, self.pairs.kv_head, slot

    def result(self, row: Expr) -> Expr:
        """Returns where a row's partial result over this split starts."""
        row = self.first + wide(row)
        return self.results.start(self.sequence, self.pairs.kv_head, row, self.number)


class Results:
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

    def is_final(self, loop: Loop, splits: Splits) -> Expr:
        """Whether this loop stores the rows' output, so that they need no merge."""
        if not loop.can_finish:
            return tirx.const(False, "bool")
        args = self.context.args
        return tirx.all(
            splits.has(0),
            tirx.Not(splits.has(1)),
            args.out_type.equal(TYPE_CODES[self.context.spec.dtype]),
            tirx.Not(Operand(args, "earlier", [self.context.real]).given),
        )


def merging_threads(spec: KernelSpec) -> int:
    return min(_padded(spec.value_dim), _MOST_MERGING_THREADS)


def split_kv(spec: KernelSpec, decisions: SplitDecisions, *loops: Loop) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = Context(spec, args, checks_reads=True)
        sides = (context.k, spec.dtype), (context.v, spec.v_dtype)
        tiles.require_aligned(
            *(x for x, own in sides if cached_bytes(own, x.width) % ALIGNMENT == 0)
        )
        context.group = from_host("group", context.group)
        launches = _packed if spec.is_packed else _dense
        launches(context, Rule(context, decisions), loops)

    return ir.kernel(spec.op, body)


def _dense(context: Context, rule: Rule, loops: Sequence[Loop]) -> None:
    """All sequences have the same rows, so the host picks the one loop that runs."""
    args = context.args
    results = Results(context, rule, ir.index(0))
    mods = context.score_mod, context.mask_mod
    rows = from_host("rows", args.queries * context.group)
    if context.spec.is_cached or any(x and x.can_fault for x in mods):
        with ir.when(chain.owns_status(args)), grid("clear", ir.index(1), WARP):
            context.status.clear()
    for loop in loops:
        blocks = from_host("row_blocks", ir.ceil_div(rows, loop.rows))
        units = let("units", args.batch * args.kv_heads * blocks)
        shares = ir.ceil_div(args.threads * _BLOCKS_PER_WORKER, tirx.max(units, ir.index(1)))
        shares = from_host("shares", ir.clamp(shares, _FEWEST_SHARES, results.most))
        with (
            ir.when(loop.takes(args, rows)),
            grid("splits", units * shares, loop.threads, loop.resident) as task,
        ):
            b, task = _divide(task, args.kv_heads * blocks * shares)
            task, kv_head = _divide(task, args.kv_heads)
            first, block = _divide(task, blocks)
            sequence = context.sequence(b)
            _check_length(context, sequence)
            splits = rule.splits(sequence)
            number = ir.variable("number")
            assign(number, first)
            with ir.repeat_while(splits.has(number)), ir.stage("split"):
                pairs = Pairs(context, sequence, kv_head)
                loop.work(Split(results, loop, pairs, splits, block, let("number", number)))
                assign(number, number + shares)
                synchronize()
    with ir.tasks(args.batch * args.heads * args.queries) as task:
        b, number = ir.divide(task, args.heads * args.queries)
        _merge(results, context.sequence(b), number)


def _packed(context: Context, rule: Rule, loops: Sequence[Loop]) -> None:
    """Each sequence takes a loop by its own rows, and a plan numbers the tasks."""
    args = context.args
    status = context.status
    plan = Plan(context, len(loops) + 1, context.tree.words if context.tree else ir.index(0))
    results = Results(context, rule, plan.stop)

    def tasks(sequence: tokens.Sequence) -> list[Expr]:
        _check_length(context, sequence)
        splits = rule.splits(sequence)
        count = splits.count()
        own, merged = [], sequence.rows
        for loop in loops:
            takes = loop.takes(args, sequence.rows)
            own.append(ir.ceil_div(sequence.rows, loop.rows) * count * wide(takes))
            merged = merged * wide(tirx.Not(tirx.all(takes, results.is_final(loop, splits))))
        return [n * args.kv_heads for n in (*own, merged)]

    with ir.when(chain.owns_status(args)):
        status.clear()
    synchronize()
    context.check_offsets()
    if context.tree:
        with ir.when(status.is_clear), ir.loop("sequence", args.batch) as b:
            context.tree.find_positions(context.sequence(b), status)
    plan.write(tasks)
    most_blocks = args.threads * _BLOCKS_PER_WORKER
    for column, loop in enumerate(loops):
        units = (ir.quotient(args.queries * context.group, loop.rows) + args.batch) * args.kv_heads
        count = from_host("count", tirx.min(units * results.most, most_blocks))
        with grid("splits", count, loop.threads, loop.resident) as task, _unless_refused(context):
            with plan.each(column, task, count) as (b, number):
                sequence = context.sequence(b)
                blocks = let("row_blocks", ir.ceil_div(sequence.rows, loop.rows))
                number, kv_head = ir.divide(number, args.kv_heads)
                number, block = ir.divide(number, blocks)
                # Last rows go first. Under `causal` they cost most.
                pairs, block = Pairs(context, sequence, kv_head), blocks - 1 - block
                loop.work(Split(results, loop, pairs, rule.splits(sequence), block, number))
                synchronize()
            for later in loops[column + 1 :]:
                if later.can_finish:
                    _check_pages(context, later, count - 1 - task, count, loop.threads)
    count = let("count", tirx.min(args.queries * args.heads, most_blocks))
    with ir.tasks(count) as task:
        chain.wait(context.spec.target)
        with plan.each(len(loops), task, count) as (b, number):
            _merge(results, context.sequence(b), number)


def _divide(block: Expr, by: Expr) -> tuple[Expr, Expr]:
    """A block's number fits 32 bits, and such divisions need no branch and run side by side."""
    whole = let("quotient", wide(tirx.truncdiv(u32(block), u32(by))))
    return whole, let("remainder", block - whole * by)


def _check_length(context: Context, sequence: tokens.Sequence) -> None:
    if context.spec.is_cached:
        is_short = sequence.keys < sequence.queries
        context.status.refuse(tirx.all(context.args.holds_queries != 0, is_short))


def _check_pages(context: Context, loop: Loop, first: Expr, step: Expr, threads: int) -> None:
    """Reads the tables of the sequences that a later loop takes, as that one writes results."""
    args = context.args
    with ir.loop("share", ir.ceil_div(args.batch - first, step)) as n:
        sequence = context.sequence(first + n * step)
        start, stop = sequence.band.start(0), sequence.band.stop(sequence.queries - 1)
        with ir.when(tirx.all(loop.takes(args, sequence.rows), start < stop)):
            gap = let(
                "gap", tirx.Select(tirx.isnullptr(args.beam_table), args.page_size, ir.index(1))
            )
            with ir.loop("pass", ir.ceil_div(ir.ceil_div(stop - start, gap) + 1, threads)) as m:
                key = tirx.min(start + (m * threads + wide(THREAD)) * gap, stop - 1)
                context.kv.locate(sequence, let("key", key))


@contextmanager
def _unless_refused(context: Context) -> Iterator[None]:
    """Waits for the launches before. The body runs if none of them has refused the call."""
    chain.wait(context.spec.target)
    with ir.when(chain.is_clear(context.args) if context.spec.is_cached else True):
        yield


def _merge(results: Results, sequence: tokens.Sequence, number: Expr) -> None:
    """Merges the splits of one of a sequence's rows, and finishes it.

    A warp loads 32 splits at once. Each lane weighs one of them, and sums a column of all.
    """
    forget_thread()
    context = results.context
    data = results.data
    width = context.v.width
    kv_head, row = ir.divide(number, sequence.rows)
    first = results.start(sequence, kv_head, row, 0)
    parts = results.rule.splits(sequence).count()
    place = context.head_and_query(kv_head, row)
    merged = Merged(context.real, width, width)
    state = ir.allocate("state", (2,), context.real)
    row_max, row_sum, total = (ir.variable(x, context.real) for x in ("most", "sum", "total"))
    values = registers("values", context.real, WARP)
    lowest = tirx.min_value(context.real)
    zero = like(lowest, 0)
    with _unless_refused(context):
        with ir.row(_padded(width)) as d:
            assign(row_max, lowest)
            assign(row_sum, 0)
            assign(total, 0)
            with ir.loop("parts", ir.ceil_div(parts, WARP)) as n:
                start = let("start", first + n * WARP * results.row_size)
                left = let("left", tirx.min(parts - n * WARP, ir.index(WARP)).astype("int32"))

                def read(p: Expr, column: Expr, absent: Expr = zero) -> Expr:
                    element = data[start + column + wide(p * results.row_size)]
                    return tirx.if_then_else(p < left, element, absent)

                own_max = let("own_max", read(LANE, width, lowest))
                own_sum = let("own_sum", read(LANE, width + 1))
                column = let("column", tirx.min(d, ir.index(width - 1)))
                with unrolled(WARP) as p:
                    assign(values[p], read(p, column))
                new_max = across_lanes(tirx.max(own_max, row_max), WARP, tirx.max)
                factor, share = exp(row_max - new_max), exp(own_max - new_max)
                assign(row_max, new_max)
                assign(row_sum, row_sum * factor + across_lanes(own_sum * share, WARP))
                assign(total, total * factor)
                with unrolled(WARP) as p:
                    assign(total, total + values[p] * from_lane(share, p))
            with ir.when(d < width):
                assign(merged.weighted[d], total)
            with ir.when(d.equal(0)):
                assign(state[0], row_max)
                assign(state[1], row_sum)
        assign(merged.state.row_max, state[0])
        assign(merged.state.row_sum, state[1])
        finish_row(context, merged, sequence, *place)


def _padded(width: int) -> int:
    return -(-width // WARP) * WARP
