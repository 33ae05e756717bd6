"""One strip of rows against one tile of keys, for the split kernel.

Logit n belongs to key `n // strip` and row `n % strip`, so that even one row fills a vector.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.visibility import Band, Mask
from tvm_attn.kernels.decode.streams import TaskRows, Tile
from tvm_attn.kernels.flex.mods import refuse_poison
from tvm_attn.kernels.flex.over_keys import SplitMods
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, block, let


class Step:
    def __init__(self, rows: TaskRows, s: Expr, tile: Tile, band: Band) -> None:
        self.rows, self.tile, self.band, self.call = rows, tile, band, rows.call
        self.tiling = tiling = rows.call.tiling
        self.strip, self.top = tiling.strip, let("top", s * tiling.strip)
        self.run_length = tiling.key_group * tiling.strip  # the logits of one group of keys
        self.padded = ir.round_up(tile.count, math.lcm(tiling.key_group, tiling.value_group))
        self.groups = let("groups", ir.quotient(self.padded, tiling.key_group))
        self.logits = ir.allocate("logits", (tiling.key_tile * self.strip,), self.call.real)

    def run(self) -> None:
        call, mods = self.call, SplitMods(self.rows, self.top, self.tile, self.band)
        mask, shown, altered = call.mask, True, False
        if mask:
            entry = functools.partial(self._mask_entry, mask)
            shown, altered = mask.scan(entry, self.strip, self.tile.count)
        if call.mask_mod:
            shown = tirx.all(mods.screen(call.mask_mod), shown)
        with ir.when(shown):
            self._multiply_keys()
            if call.score_mod:
                mods.score(call.score_mod, self.logits)
            if call.mask_mod:
                mods.hide(self.logits)
            if mask:
                with ir.when(altered):
                    self._apply_mask(mask)
            self._apply_band()
            if any(mod and mod.can_fault for mod in (call.score_mod, call.mask_mod)):
                length, logits = self.run_length, self.logits
                refuse_poison(
                    call.status, call.real, length, self.groups, lambda n, g: logits[g * length + n]
                )
            self._multiply_values(self._softmax())

    def _multiply_keys(self) -> None:
        call, tiling, tile, strip = self.call, self.tiling, self.tile, self.strip
        group, head, length = tiling.key_group, tiling.head, self.run_length
        lanes, steps = head.lanes, head.vectors
        with ir.loop("key_group", self.groups) as g, ir.stage("logits"):
            qk = ir.allocate("qk", (length, lanes), call.real, "local")
            sums = ir.allocate("sums", (length,), call.real, "local")
            with block("clear_qk", length, lanes) as (n, lane):
                assign(qk[n, lane], 0)
            with ir.loop("part", head.passes) as part, ir.stage("products"):
                if tiling.prefetch:
                    tile.during_qk.advance(group, tiling.prefetch)
                with block("qk", group, strip, lanes, steps, reduces=True) as (j, i, lane, step):
                    vector, partial = part * steps + step, qk[j * strip + i, lane]
                    d = head.read_at(vector, lane)
                    key = call.element.widen(tile.k.read(g * group + j, d))
                    term = head.if_fresh(vector, lane, key * self.rows.q[self.top + i, d])
                    assign(partial, partial + term)
            with block("fold", length, lanes, reduces=True) as (n, lane):
                ir.reduce_into(sums[n], 0, sums[n] + qk[n, lane])
            with ir.row(length) as n:
                product = self._dequantized(sums[n], 0, g * length + n)
                assign(self.logits[g * length + n], call.score.logit(product))

    def _dequantized(self, value: Expr, operand: int, n: Expr) -> Expr:
        """An int8 row's scale multiplies its logit or its weight, not each of its elements."""
        scales = self.tile.scales
        return value * scales[operand][n] if scales else value

    def _mask_entry(self, mask: Mask, i: Expr, j: Expr) -> Expr:
        rows, row = self.rows, self.top + i
        return mask.entry(rows.batch, rows.head[row], rows.query[row], self.tile.first + j)

    def _apply_mask(self, mask: Mask) -> None:
        with ir.loop("row", self.strip) as i, ir.loop("key", self.tile.count) as j:
            logit = self.logits[j * self.strip + i]
            assign(logit, mask.apply(logit, mask.bias(self._mask_entry(mask, i, j))))

    def _apply_band(self) -> None:
        band, tile, query = self.band, self.tile, self.rows.query
        is_partial = tirx.any(
            tile.count < self.padded,
            tile.first < band.start(query[self.top + self.strip - 1]),
            tile.first + tile.count > band.stop(query[self.top]),
        )
        with ir.when(is_partial), ir.loop("key", self.padded) as j, ir.loop("row", self.strip) as i:
            seen = tirx.all(j < tile.count, band.sees(query[self.top + i], tile.first + j))
            logit = self.logits[j * self.strip + i]
            assign(logit, tirx.Select(seen, logit, ir.like(logit, -math.inf)))

    def _softmax(self) -> ir.Buffer:
        """Turn the logits into weights. Returns the factors that update the rows' older sums."""
        strip, length, logits = self.strip, self.run_length, self.logits
        peaks, masses, factor = (
            ir.allocate(name, (size,), self.call.real, "local")
            for name, size in (("peaks", length), ("masses", length), ("factor", strip))
        )
        with ir.row(length) as n:
            assign(peaks[n], self.rows.maximum[self.top + ir.remainder(n, strip)])
            assign(masses[n], 0)
        with ir.loop("key_group", self.groups) as g, ir.row(length) as n:
            assign(peaks[n], tirx.max(peaks[n], logits[g * length + n]))
        self._fold_rows(peaks, tirx.max)
        with ir.loop("key_group", self.groups) as g, ir.row(length) as n:
            assign(logits[g * length + n], softmax.weight(logits[g * length + n], peaks[n]))
            assign(masses[n], masses[n] + logits[g * length + n])
            if self.tile.scales:
                at = g * length + n
                assign(logits[at], self._dequantized(logits[at], 1, at))
        self._fold_rows(masses, lambda a, b: a + b)
        with ir.row(strip) as i:
            self.rows.state(self.top + i).absorb(peaks[i], masses[i], factor[i])
        return factor

    def _fold_rows(self, run: ir.Buffer, combine: Callable[[Expr, Expr], Expr]) -> None:
        """Give every entry of a run the combination of all those of its row."""
        halves = [self.strip << n for n in range(self.tiling.key_group.bit_length() - 1)]
        for half in reversed(halves):
            with ir.row(half) as n:
                assign(run[n], combine(run[n], run[n + half]))
        for half in halves:
            with ir.row(half) as n:
                assign(run[n + half], run[n])

    def _multiply_values(self, factor: ir.Buffer) -> None:
        call, tiling, tile, strip = self.call, self.tiling, self.tile, self.strip
        group, columns = tiling.value_group, tiling.value
        shape = strip, columns.vectors, columns.lanes
        with ir.loop("pass", columns.passes) as c, ir.stage("weighting"):
            pv = ir.allocate("pv", shape, call.real, "local")
            with block("clear_pv", *shape) as place:
                assign(pv[*place], 0)
            with ir.loop("value_group", ir.quotient(self.padded, group)) as g, ir.stage("values"):
                if tiling.prefetch:
                    tile.during_pv.advance(group, tiling.prefetch)
                with block("pv", *shape, group, reduces=True) as (i, n, lane, j):
                    d, total = columns.read_at(c * columns.vectors + n, lane), pv[i, n, lane]
                    value = call.element.widen(tile.v.read(g * group + j, d))
                    assign(total, total + value * self.logits[(g * group + j) * strip + i])
            with block("merge", *shape) as (i, n, lane):
                d = (c * columns.vectors + n) * columns.lanes + lane
                weighted = self.rows.weighted[self.top + i, d]
                assign(weighted, softmax.merge(weighted, factor[i], pv[i, n, lane]))
