"""The backward pass, in one walk of five products.

As in the forward kernel a task owns some rows, and so their dq. A step recomputes its probabilities
p, and with dp = dout.v the logits' gradient is p * (dp - delta), where delta is a row's dout.out.
"""

from __future__ import annotations

from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.backward.key_gradients import KeyGradient, TileSums
from tvm_attn.kernels.backward.learned import MASK, Copies, Copy, learned_gradients
from tvm_attn.kernels.backward.ordering import DONE, Queue, Turn
from tvm_attn.kernels.backward.probabilities import Normalizers
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.common.tasks import KeyRange
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.flex.derivatives import backpropagate
from tvm_attn.kernels.prefill.products import RealProducts, fill_up, multiply, rounded_up
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.prefill.tiles import Tile, each_tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Operand, SharedMemory
from tvm_attn.spec import KernelSpec


def backward(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    def body(args: ir.Arguments) -> None:
        context = Context(spec, args)
        shared = SharedMemory(args, context.status)
        queue = Queue(context, tiling, shared)
        dk = KeyGradient(context, "dk", spec.head_dim, shared)
        dv = KeyGradient(context, "dv", spec.value_dim, shared)
        learned = learned_gradients(context)
        # A GPU adds to those gradients atomically.
        copies = Copies(queue, learned, shared) if learned and not spec.is_cuda else None
        shared.require()
        tasks = context.status.if_clear(queue.tasks)
        queue.reset(tasks)
        if copies:
            copies.clear()
        with ir.tasks(tasks) as task:
            turn = Turn(queue, task)
            with ir.when(turn.has_work), ir.stage("rows"):
                copy = Copy(copies, turn) if copies else None
                addresses = copy.addresses if copy else {n: x.address for n, x in learned.items()}
                rows = Rows(turn.task, tiling)
                if tiling.prefetch:
                    rows.next_task = Turn(queue, tirx.min(task + args.threads, tasks - 1)).task
                _Task(rows, turn, dk, dv, addresses).run(copy)
        if queue.splits:
            queue.splits.merge()
        if copies:
            copies.add_up()

    return ir.kernel(spec.op, body)


class _Task:
    """A task sums dq for its rows, and adds its part of dk and dv to each tile in its turn."""

    def __init__(
        self, rows: Rows, turn: Turn, dk: KeyGradient, dv: KeyGradient, learned: dict[int, Expr]
    ) -> None:
        self.rows = rows
        self.turn = turn
        self.learned = learned  # The gradients of a mask and of tables have these addresses.
        self.context = rows.context
        context = rows.context
        real = rows.context.real
        self.dout_source = Operand(context.args, "dout", [context.spec.dtype], context.v.width)
        rows.inputs += [context.out, self.dout_source]
        rows.result = Operand(context.args, "dq", [context.spec.dtype], context.q.width)
        rows.key_results = [dk.result, dv.result]
        self.products = RealProducts(rows, sums_values=True)
        self.normalizers = Normalizers(rows)
        self.scale = let("scale", context.args.scale.astype(real))
        self.dk = TileSums(dk, self.products, turn, self.scale)
        self.dv = TileSums(dv, self.products, turn, ir.like(self.scale, 1))
        v = self.products.v
        self.dout = ir.allocate("dout_tile", (*rows.shape, v.shape[1]), v.dtype)
        self.keys = self.products.k
        if self.products.is_narrow:  # q.k sums along a key and dq across keys, so K is held twice.
            shape = rows.tiling.key_tile, rounded_up(context.k.width, rows.tiling.value_multiple)
            self.keys = ir.allocate("across_keys", shape, self.products.element.storage)
        self.dq = ir.allocate("dq_sums", (*rows.shape, context.q.width), real)
        self.delta = ir.allocate("delta", rows.shape, real)

    def run(self, copy: Copy | None) -> None:
        rows = self.rows
        turn = self.turn
        # A task writes the keys for which it is the first or the last, whether it sees them or not.
        ends = [x for sums in (self.dk, self.dv) for x in (sums.firsts, sums.lasts)]
        start, stop = rows.visible_keys()
        for keys in ends:
            has_any = keys.start < keys.stop
            start = ir.opaque("start", tirx.Select(has_any, tirx.min(start, keys.start), start))
            stop = ir.opaque("stop", tirx.Select(has_any, tirx.max(stop, keys.stop), stop))
        with each_tile(rows, KeyRange(start, stop)) as tile:
            passed = let("passed", ir.quotient(tile.origin, self.rows.tiling.key_tile) + 1)
            if copy:
                copy.wait(passed)
            with ir.loop("strip", rows.strips) as s:
                self._visit(tile, s)
            end = tile.origin + tile.count
            has_end = (tirx.max(x.start, tile.origin) < tirx.min(x.stop, end) for x in ends)
            with ir.when(tirx.any(tile.loaded.has_run, *has_end)):
                turn.wait(passed)
                for sums in (self.dk, self.dv):
                    with ir.when(tirx.Not(tile.loaded.has_run)):
                        sums.clear(tile)
                    sums.hand_on(tile)
                turn.passed(passed)
        if copy:
            copy.wait(turn.reach)
        turn.wait(turn.reach)
        turn.passed(DONE)

    def _visit(self, tile: Tile, s: Expr) -> None:
        with ir.when(tile.is_first), ir.stage("begin"):
            self._begin(s)
        with ir.stage("step"):
            step = Step(self.products, s, tile, keeps_scores=True)
            with ir.when(step.is_visible):
                with tile.loaded.first_time():
                    self.products.load_keys(tile)
                    self.products.load_values(tile)
                    self._load_across(tile)
                    self.dk.clear(tile)
                    self.dv.clear(tile)
                with ir.stage("visible"):
                    self._step(step)
        with ir.when(tile.is_last), ir.stage("finish"):
            with ir.when(self.turn.splits.equal(1)):
                self._finish(s)
            if splits := self.turn.queue.splits:
                with ir.when(self.turn.splits > 1):
                    splits.store(self.rows, self.turn.place.split, s, self.dq)

    def _load_across(self, tile: Tile) -> None:
        if self.products.is_narrow:
            k = self.context.k
            count = ir.round_up(tile.count, self.rows.tiling.key_multiple)
            with ir.stage("across"), block("load_across", count, k.width) as (j, d):
                assign(self.keys[j, d], k.data[tile.offset(k, j) + d])

    def _finish(self, s: Expr) -> None:
        context = self.context
        strip = self.rows.strip
        real = let("real", self.rows.real_rows(s))
        # Filler rows are stored over the last real one.
        with ir.each("filler", strip - real) as i, ir.each("column", context.q.width) as d:
            assign(self.dq[s, real + i, d], self.dq[s, real - 1, d])
        dq = self.rows.result
        offsets = self.rows.offsets(dq, s)
        with block("store", strip, context.q.width) as (i, d):
            assign(dq.data[offsets[i] + d], context.element.narrow(self.dq[s, i, d] * self.scale))

    def _begin(self, s: Expr) -> None:
        context = self.context
        rows = self.rows
        args = self.context.args
        width = self.context.v.width
        dout = self.dout_source
        lse, dlse, delta = (
            Operand(args, name, [context.real]) for name in ("lse", "dlse", "delta")
        )
        self.products.load_queries(s)
        with ir.each("row", rows.strip) as i:
            counts = self.normalizers.load(s, i)
            out = let("out", rows.offset(context.out, s, i))
            self.dk.load_row(s, i, context.q, rows.offset(context.q, s, i), counts)
            self.dv.load_row(s, i, dout, rows.offset(dout, s, i), counts)
            total = ir.summed(
                width, context.real, lambda d: self.dv.rows[s, i, d] * context.out.read_at(out + d)
            )
            offset = let("offset", rows.offset(lse, s, i))
            assign(self.delta[s, i], tirx.Select(counts, total, ir.like(total, 0)))
            with ir.when(tirx.all(counts, dlse.given)):
                assign(self.delta[s, i], self.delta[s, i] - dlse.data[offset])
            with ir.when(tirx.all(counts, delta.given)):
                assign(delta.data[offset], self.delta[s, i])
        with block("load_dout", rows.strip, width) as (i, d):
            assign(self.dout[s, i, d], self.products.element.narrow_weight(self.dv.rows[s, i, d]))
        fill_up(self.dout, rows.strip, width, s)
        self.dk.narrow_rows(s)
        self.dv.narrow_rows(s)
        with block("clear_dq", rows.strip, context.q.width) as (i, d):
            assign(self.dq[s, i, d], 0)

    def _step(self, step: Step) -> None:
        context = self.context
        s = step.s
        strip = step.strip
        p = kept = self.normalizers.probabilities(step)
        if draws := context.draws:
            kept = ir.allocate("kept", p.shape, context.real)
            at_key = draws.for_rows(self.rows.sequence.batch, strip, self.rows.place(s))
            with ir.each("key", step.padded) as j:
                factor = at_key(step.first + j)
                with block("drop", strip) as (i,):
                    assign(kept[i, j], p[i, j] * factor(i))
        ds = self._logit_gradients(step, p, kept)
        self.dv.add(step, kept)
        if MASK in self.learned:
            _add_to_mask(step, ds, self.learned[MASK])
        if context.score_mod:
            _through_mod(step, ds, self.learned)
        if context.spec.softcap:
            with ir.each("key", step.count) as j, ir.row(strip) as i:
                assign(ds[i, j], context.score.chain(ds[i, j], step.scores[j, i]))
        self.dk.add(step, ds)
        with ir.stage("queries"):
            widen = self.products.widen
            k = self.keys
            ds = self.products.as_entries("round", ds, step.padded)
            dq = ir.allocate("dq", (strip, int(k.shape[1])), context.real, "local")
            multiply(
                "dq",
                dq,
                step.padded,
                lambda i, j: widen(ds[i, j]),
                lambda d, j: widen(k[step.slot + j, d]),
            )
            with block("add_dq", strip, context.q.width) as (i, d):
                assign(self.dq[s, i, d], self.dq[s, i, d] + dq[i, d])

    def _logit_gradients(self, step: Step, p: Buffer, kept: Buffer) -> Buffer:
        """Returns ds. `kept` is p after dropout, or p itself if there is none."""
        context = self.context
        s = step.s
        strip = step.strip
        group = step.tiling.key_group
        ds = ir.allocate("ds", (strip, step.tiling.key_tile), context.real)
        with ir.loop("key_group", ir.quotient(step.padded, group)) as g, ir.stage("gradients"):
            dp = ir.allocate("dp", (strip, group), context.real, "local")
            multiply(
                "dp",
                dp,
                self.dout.shape[2],
                lambda i, d: self.products.widen(self.dout[s, i, d]),
                lambda j, d: self.products.widen(self.products.v[step.slot + g * group + j, d]),
            )
            with block("ds", strip, group) as (i, n):
                j = g * group + n
                delta = self.delta[s, i]
                if kept is p:
                    assign(ds[i, j], p[i, j] * (dp[i, n] - delta))
                else:
                    assign(ds[i, j], kept[i, j] * dp[i, n] - p[i, j] * delta)
        return ds


def _add_to_mask(step: Step, ds: Buffer, address: Expr) -> None:
    rows = step.rows
    s = step.s
    dmask = Operand(step.context.args, "dmask", [step.context.real])
    total = ir.memory_at(address, step.context.real)
    with ir.when(dmask.given), ir.each("row", rows.real_rows(s)) as i:
        place = rows.sequence.batch, rows.head[s, i], rows.query[s, i], step.first
        start = let("start", dmask.offset(*place))
        with ir.each("key", step.count) as j:
            ir.add_to(total[start + j * dmask.strides[3]], ds[i, j])


class _TableGradient(NamedTuple):
    """For one key, each row of a strip adds a gradient to one place of a captured tensor."""

    address: Expr  # This is 0 if the caller wants no gradient of the tensor.
    gradients: Buffer
    places: Buffer


def _through_mod(step: Step, ds: Buffer, addresses: dict[int, Expr]) -> None:
    """Convert the logits' gradients to the scores', and add to those of the captured tensors."""
    mod = step.score_mod.mod
    real = step.context.real
    strip = step.strip
    tables = {
        n: _TableGradient(
            address=address,
            gradients=ir.allocate("of", (strip,), real),
            places=ir.allocate("of", (strip,), "int64"),
        )
        for n, address in addresses.items()
        if n != MASK
    }
    with ir.loop("key", step.count) as j:
        at_row = step.score_mod.at_key(step.first + j)
        with mod.lanes(strip) as i:
            known = at_row(i, score=step.scores[j, i])
            zero = tirx.const(0, real)
            found = backpropagate(known, ds[i, j])
            for n, (_, gradients, places) in tables.items():
                assign(gradients[i], found.get(n, zero))
                assign(places[i], known.values[n].place)
            of_score = (x for n, x in found.items() if mod.program[n].op == "score")
            assign(ds[i, j], next(of_score, zero))
        for address, gradients, places in tables.values():
            with ir.when(address != 0):
                table = ir.memory_at(address, real)
                # A pair that does not use its load may point into another task's part.
                with ir.each("row", strip) as i, ir.when(tirx.Not(gradients[i].equal(zero))):
                    ir.add_to(table[places[i]], gradients[i])
