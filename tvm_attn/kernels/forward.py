"""Flash attention: for a block of query rows, walk the tiles of keys with a running softmax.

A task owns several strips of rows. It loads a tile once, and each strip then takes one step over
the part of the tile that it sees.

Rows never mix and tiles start at multiples of their size, so a row's bits depend neither on its
neighbours nor on how the rows were dealt into tasks.
"""

from __future__ import annotations

import functools
import math

from tvm import tirx

from tvm_attn.kernels import ir, softmax
from tvm_attn.kernels.call import Call, Tiling
from tvm_attn.kernels.ir import Buffer, Expr, assign, block, let
from tvm_attn.kernels.sources import Sequence
from tvm_attn.kernels.tiles import KeyTile, Rows
from tvm_attn.kernels.visibility import Band, Mask
from tvm_attn.spec import KernelSpec


def forward(spec: KernelSpec, tiling: Tiling) -> tirx.PrimFunc:
    return ir.kernel(spec.op, lambda args: _share_rows(Call(spec, tiling, args)))


def _share_rows(call: Call) -> None:
    tasks = let("tasks", call.source.count_tasks(call.task_rows))
    with ir.tasks(tasks) as task:
        # Last rows first: under `causal` they cost most, so the cheap tasks fill the gaps.
        sequence = call.source.locate(tasks - 1 - task, call.task_rows)
        first = let("first_row", sequence.block * call.task_rows)
        count = let("count", tirx.min(sequence.queries * call.group - first, call.task_rows))
        with ir.when(count > 0), ir.stage("rows"):
            _walk(call, sequence, Rows(call, sequence, first, count))


def _walk(call: Call, sequence: Sequence, rows: Rows) -> None:
    band = Band.aligned(call.args, sequence.queries, sequence.keys)
    size = call.tiling.key_tile
    first_tile = let("first_tile", ir.quotient(band.start(rows.first_query(0)), size))
    stop = let("stop", band.stop(rows.last_query(rows.strips - 1)))
    # Rows that see no key still begin and finish, on one tile that they skip.
    tiles = let("tiles", tirx.max(ir.ceil_div(stop, size) - first_tile, ir.index(1)))
    with ir.loop("tile", tiles) as t, ir.stage("tile"):
        tile = KeyTile(call, sequence, let("origin", (first_tile + t) * size), stop)
        is_first, is_last = t.equal(0), t.equal(tiles - 1)
        with ir.loop("strip", rows.strips) as s:
            with ir.when(is_first):
                rows.begin(s)
            with ir.stage("step"):
                _Step(rows, s, tile, band, is_first, is_last).run()
            with ir.when(is_last):
                rows.finish(s)


class _Step:
    """One strip of rows against the keys of one tile that any of them sees."""

    def __init__(
        self, rows: Rows, s: Expr, tile: KeyTile, band: Band, is_first: Expr, is_last: Expr
    ) -> None:
        self.rows, self.s, self.tile, self.band = rows, s, tile, band
        self.is_first, self.is_last = is_first, is_last
        self.call, self.strip = rows.call, rows.strip
        self.tiling = tiling = rows.call.tiling
        start = ir.clamp(band.start(rows.first_query(s)) - tile.origin, 0, tiling.key_tile)
        stop = ir.clamp(band.stop(rows.last_query(s)) - tile.origin, 0, tiling.key_tile)
        self.slot = let("skipped", ir.quotient(start, tiling.key_multiple)) * tiling.key_multiple
        self.first = let("first_key", tile.origin + self.slot)
        self.count = let("keys", stop - self.slot)
        if self.call.mask:
            self.count = self._without_padding(self.call.mask)
        self.padded = ir.round_up(self.count, tiling.key_multiple)

    def run(self) -> None:
        mask = self.call.mask
        shown, altered = True, False
        if mask:
            entry = functools.partial(self._mask_entry, mask)
            shown, altered = mask.scan(entry, self.strip, self.count)
        with ir.when(tirx.all(self.count > 0, shown)):
            self.tile.load_once()
            with ir.stage("visible"):
                logits = self._logits()
                if mask:
                    with ir.when(altered):
                        self._apply_mask(mask, logits)
                self._apply_band(logits)
                self._accumulate(logits)

    def _mask_entry(self, mask: Mask, i: Expr, j: Expr) -> Expr:
        rows, s = self.rows, self.s
        return mask.entry(rows.sequence.batch, rows.head[s, i], rows.query[s, i], self.first + j)

    def _without_padding(self, mask: Mask) -> Expr:
        """The count, less the last keys if the mask hides them from all rows alike."""
        count = ir.variable("unpadded")
        assign(count, self.count)
        hidden = tirx.Not(mask.shows(self._mask_entry(mask, 0, count - 1)))
        with (
            ir.when(mask.same_for_all_rows),
            ir.repeat_while(tirx.if_then_else(count > 0, hidden, False)),
        ):
            assign(count, count - 1)
        return let("keys", count)

    def _logits(self) -> Buffer:
        call, strip, group = self.call, self.strip, self.tiling.key_group
        widen = call.tile_element.widen
        logits = ir.allocate("logits", (strip, self.tiling.key_tile + group), call.real)
        with ir.loop("key_group", ir.ceil_div(self.count, group)) as g:
            if self.tiling.prefetch:
                self._prefetch(g)
            with ir.stage("logits"):
                qk = ir.allocate("qk", (strip, group), call.real, "local")
                with block("qk", strip, group, call.q.width, reduces=True) as (i, j, d):
                    key = self.tile.k[self.slot + g * group + j, d]
                    term = widen(key) * widen(self.rows.q[self.s, i, d])
                    ir.reduce_into(qk[i, j], 0, qk[i, j] + term)
                with block("score", strip, group) as (i, j):
                    assign(logits[i, g * group + j], call.score.logit(qk[i, j]))
        return logits

    def _prefetch(self, g: Expr) -> None:
        """Ask for a few of the rows needed next with each group of keys. A burst would stall."""
        call, rows, tile, tiling, s = self.call, self.rows, self.tile, self.tiling, self.s
        with ir.when(tirx.all(tirx.Not(self.is_last), s < tiling.key_group)):
            key = tile.origin + tiling.key_tile + g * tiling.key_group + s
            for operand in (call.k, call.v):
                operand.prefetch(tile.offset(operand, key))
        share = math.ceil(self.strip * tiling.key_group / tiling.key_tile)
        with ir.loop("ahead", tirx.min(self.strip - g * share, ir.index(share))) as n:
            with ir.when(tirx.all(self.is_first, s + 1 < rows.strips)):
                call.q.prefetch(rows.offset(call.q, s + 1, g * share + n))
            with ir.when(self.is_last):
                call.out.prefetch(rows.offset(call.out, s, g * share + n))

    def _apply_mask(self, mask: Mask, logits: Buffer) -> None:
        shape = (self.strip, self.tiling.key_tile)
        with ir.stage("mask"):
            staged = ir.allocate("mask_rows", shape, self.call.real)
            bias = ir.allocate("bias", shape, self.call.real)
            with block("load_mask", self.strip, self.count) as (i, j):
                assign(staged[i, j], mask.bias(self._mask_entry(mask, i, j)))
            with block("arrange_mask", *shape) as (i, j):
                assign(bias[i, j], staged[i, j])
            with block("add_mask", self.strip, self.count) as (i, j):
                assign(logits[i, j], mask.apply(logits[i, j], bias[i, j]))

    def _apply_band(self, logits: Buffer) -> None:
        """Hide keys at the two ends of the step. Every row sees those between."""
        rows, s, band = self.rows, self.s, self.band
        head = let("head", ir.clamp(band.start(rows.last_query(s)) - self.first, 0, self.padded))
        stop = tirx.min(band.stop(rows.first_query(s)) - self.first, self.count)
        tail = let("tail", tirx.max(stop, head))
        with ir.stage("band"), block("hide", self.strip, head + self.padded - tail) as (i, n):
            j = tirx.Select(n < head, n, n - head + tail)
            seen = tirx.all(j < self.count, band.sees(rows.query[s, i], self.first + j))
            logit = logits[i, j]
            assign(logit, tirx.Select(seen, logit, ir.like(logit, -math.inf)))

    def _accumulate(self, logits: Buffer) -> None:
        call, rows, s, strip, keys = self.call, self.rows, self.s, self.strip, self.padded
        element, shape = call.tile_element, (strip, self.tiling.key_tile)
        peak, mass, factor = (
            ir.allocate(name, (strip,), call.real, "local") for name in ("peak", "mass", "factor")
        )
        weights = ir.allocate("weights", shape, call.real)
        with ir.stage("softmax"):
            with block("max", strip, keys, reduces=True) as (i, j):
                ir.reduce_into(peak[i], rows.maximum[s, i], tirx.max(peak[i], logits[i, j]))
            with block("exp", strip, keys) as (i, j):
                assign(weights[i, j], softmax.weight(logits[i, j], peak[i]))
            with block("sum", strip, keys, reduces=True) as (i, j):
                ir.reduce_into(mass[i], 0, mass[i] + weights[i, j])
        with ir.stage("state"), block("absorb", strip) as (i,):
            rows.state(s, i).absorb(peak[i], mass[i], factor[i])
        if self.tiling.narrow:
            exact, weights = weights, ir.allocate("rounded", shape, element.storage)
            with ir.stage("rounding"), block("round", strip, keys) as (i, j):
                assign(weights[i, j], element.narrow_weight(exact[i, j]))
        with ir.stage("weighting"):
            pv = ir.allocate("pv", (strip, self.tile.columns), call.real, "local")
            with block("pv", strip, self.tile.columns, keys, reduces=True) as (i, d, j):
                term = element.widen(self.tile.v[self.slot + j, d]) * element.widen(weights[i, j])
                ir.reduce_into(pv[i, d], 0, pv[i, d] + term)
            with block("merge", strip, call.out.width) as (i, d):
                weighted = rows.weighted[s, i, d]
                assign(weighted, softmax.merge(weighted, factor[i], pv[i, d]))
