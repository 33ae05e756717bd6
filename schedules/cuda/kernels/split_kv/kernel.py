"""Split-KV on a GPU: a block takes some rows and one split of their keys, and a launch merges them.

Lengths and tables are checked where they are read, and results are written only after all of that.
The launches form a chain, in which each starts while the one before is still running.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvm_attn.kernels.common import tokens
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda import chain
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.pairs import Pairs
from tvm_attn.schedules.cuda.kernels.split_kv.merge import merge_row
from tvm_attn.schedules.cuda.kernels.split_kv.partials import Partials
from tvm_attn.schedules.cuda.kernels.split_kv.plan import Plan
from tvm_attn.schedules.cuda.kernels.split_kv.rule import Rule
from tvm_attn.schedules.cuda.kernels.split_kv.split import Loop, Split
from tvm_attn.schedules.cuda.space.split_kv import SplitDecisions
from tvm_attn.schedules.cuda.threads import THREAD, WARP, from_host, grid, synchronize, u32, wide
from tvm_attn.spec import KernelSpec, cached_bytes

# The host sees only a cache's capacity, and a block for each split of that might mostly be idle.
# So past this many for each worker, a block takes several splits.
_BLOCKS_PER_WORKER = 8
_FEWEST_SHARES = 8  # A long sequence among short ones still gets so many blocks for each KV head.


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
    partials = Partials(context, rule, ir.index(0))
    mods = context.score_mod, context.mask_mod
    rows = from_host("rows", args.queries * context.group)
    if context.spec.is_cached or any(x and x.can_fault for x in mods):
        with ir.when(chain.owns_status(args)), grid("clear", ir.index(1), WARP):
            context.status.clear()
    for loop in loops:
        blocks = from_host("row_blocks", ir.ceil_div(rows, loop.rows))
        units = let("units", args.batch * args.kv_heads * blocks)
        shares = ir.ceil_div(args.threads * _BLOCKS_PER_WORKER, tirx.max(units, ir.index(1)))
        shares = from_host("shares", ir.clamp(shares, _FEWEST_SHARES, partials.most))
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
                loop.work(Split(partials, loop, pairs, splits, block, let("number", number)))
                assign(number, number + shares)
                synchronize()
    with ir.tasks(args.batch * args.heads * args.queries) as task:
        b, number = ir.divide(task, args.heads * args.queries)
        merge_row(partials, context.sequence(b), number)


def _packed(context: Context, rule: Rule, loops: Sequence[Loop]) -> None:
    """Each sequence takes a loop by its own rows, and a plan numbers the tasks."""
    args = context.args
    status = context.status
    plan = Plan(context, len(loops) + 1, context.tree.words if context.tree else ir.index(0))
    partials = Partials(context, rule, plan.stop)

    def tasks(sequence: tokens.Sequence) -> list[Expr]:
        _check_length(context, sequence)
        splits = rule.splits(sequence)
        count = splits.count()
        own, merged = [], sequence.rows
        for loop in loops:
            takes = loop.takes(args, sequence.rows)
            own.append(ir.ceil_div(sequence.rows, loop.rows) * count * wide(takes))
            merged = merged * wide(tirx.Not(tirx.all(takes, loop.is_final(context, splits))))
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
        count = from_host("count", tirx.min(units * partials.most, most_blocks))
        with (
            grid("splits", count, loop.threads, loop.resident) as task,
            chain.unless_refused(context),
        ):
            with plan.each(column, task, count) as (b, number):
                sequence = context.sequence(b)
                blocks = let("row_blocks", ir.ceil_div(sequence.rows, loop.rows))
                number, kv_head = ir.divide(number, args.kv_heads)
                number, block = ir.divide(number, blocks)
                # Last rows go first. Under `causal` they cost most.
                pairs, block = Pairs(context, sequence, kv_head), blocks - 1 - block
                loop.work(Split(partials, loop, pairs, rule.splits(sequence), block, number))
                synchronize()
            for later in loops[column + 1 :]:
                if later.can_finish:
                    _check_pages(context, later, count - 1 - task, count, loop.threads)
    count = let("count", tirx.min(args.queries * args.heads, most_blocks))
    with ir.tasks(count) as task:
        chain.wait(context.spec.target)
        with plan.each(len(loops), task, count) as (b, number):
            merge_row(partials, context.sequence(b), number)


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
