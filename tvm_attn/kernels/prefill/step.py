"""One strip of rows against the keys of one tile that any of them sees: their logits."""

from __future__ import annotations

import functools
import math

from tvm import tirx

from tvm_attn.kernels.common.visibility import Mask
from tvm_attn.kernels.flex.mods import refuse_poison
from tvm_attn.kernels.flex.over_rows import BlockScreen, StripMod
from tvm_attn.kernels.prefill.products import Products, multiply, whole
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Status


class Step:
    """Its `count` keys start at the tile's `slot`, which is the sequence's key `first`."""

    def __init__(self, products: Products, s: Expr, tile: Tile, keeps_scores: bool = False) -> None:
        self.products, self.s, self.tile, self.keeps_scores = products, s, tile, keeps_scores
        self.rows = rows = products.rows
        self.call, self.strip = rows.call, rows.strip
        self.tiling = tiling = rows.call.tiling
        start = ir.clamp(rows.band.start(rows.first_query(s)) - tile.origin, 0, tiling.key_tile)
        stop = ir.clamp(rows.band.stop(rows.last_query(s)) - tile.origin, 0, tiling.key_tile)
        self._screen = None
        if self.call.blocks:
            stop = tirx.min(stop, tile.count)
            self._screen = BlockScreen(rows, s, tile.origin, let("start", start), let("stop", stop))
            start, stop = self._screen.start, self._screen.stop
        self.slot = ir.round_down(start, tiling.key_multiple)
        self.first = let("first_key", tile.origin + self.slot)
        self.count = let("keys", stop - self.slot)
        shown, self._is_masked = True, False
        if mask := self.call.mask:
            self.count = self._without_padding(mask)
            entry = functools.partial(self._mask_entry, mask)
            shown, self._is_masked = mask.scan(entry, self.strip, self.count)
        self.padded = ir.round_up(self.count, tiling.key_multiple)
        self.is_visible = tirx.all(self.count > 0, shown)

    def logits(self) -> Buffer:
        """Indexed by row and key. Hidden pairs, and the padding, have -inf."""
        call, logits = self.call, self._scores()
        if self.keeps_scores and (call.score_mod or call.spec.softcap):
            # As they were before the mod and the masks, by key and row.
            self.scores = ir.allocate("scores", (self.tiling.key_tile, self.strip), call.real)
            with ir.each("key", self.count) as j, ir.row(self.strip) as i:
                assign(self.scores[j, i], logits[i, j])
        if call.score_mod:
            self.score_mod = mod = StripMod(call.score_mod, self.rows, self.s)
            with ir.each("key", self.count) as j:
                at_row = mod.at_key(self.first + j)
                with call.score_mod.lanes(self.strip) as i:
                    assign(logits[i, j], at_row(i, score=logits[i, j]).logit())
        if call.mask:
            with ir.when(self._is_masked):
                self._apply_mask(call.mask, logits)
        if self._screen:
            self._screen.apply(logits, self.slot, self.count)
        self._apply_band(logits)
        if (may_fault := self._may_fault()) is not False:
            with ir.when(may_fault):
                status = Status(call.args)
                refuse_poison(status, call.real, self.strip, self.count, lambda i, j: logits[i, j])
        return logits

    def _may_fault(self) -> Expr:
        score_mod, mask_mod = self.call.score_mod, self.call.mask_mod
        if score_mod and score_mod.can_fault:
            return True
        return self._screen.hides if self._screen and mask_mod and mask_mod.can_fault else False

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

    def _scores(self) -> Buffer:
        call, products, strip, group = self.call, self.products, self.strip, self.tiling.key_group
        keys = self.tiling.key_tile + self.tiling.spare_keys
        logits = ir.allocate("logits", (strip, keys), call.real)
        with ir.loop("key_group", ir.ceil_div(self.count, group)) as g:
            if self.tiling.prefetch:
                self._prefetch(g)
            with ir.stage("logits"):
                qk = ir.allocate("qk", (strip, group), products.sum_dtype, "local")
                multiply(
                    "qk",
                    qk,
                    whole(call.q.width, self.tiling.terms),
                    lambda i, d: products.widen(products.q[self.s, i, d]),
                    lambda j, d: products.widen(products.k[self.slot + g * group + j, d]),
                )
                with block("score", strip, group) as (i, j):
                    product = products.real_qk(qk[i, j], self.s, i, self.slot + g * group + j)
                    assign(logits[i, g * group + j], call.score.logit(product))
        return logits

    def _prefetch(self, g: Expr) -> None:
        """Ask for a few of the rows needed next with each group of keys. A burst would stall."""
        call, rows, tile, tiling, s = self.call, self.rows, self.tile, self.tiling, self.s
        key = ir.variable("ahead")  # the strips take turns along the group
        assign(key, s)
        with ir.repeat_while(key < tiling.key_group):
            j = g * tiling.key_group + key
            for operand in (call.k, call.v):
                operand.prefetch(tile.offset_ahead(operand, j), tiling.prefetch)
            assign(key, key + rows.strips)
        share = math.ceil(self.strip * tiling.key_group / tiling.key_tile)
        with ir.loop("ahead", tirx.min(self.strip - g * share, ir.index(share))) as n:
            with ir.when(tirx.all(tile.is_first, s + 1 < rows.strips)):
                call.q.prefetch(rows.offset(call.q, s + 1, g * share + n), tiling.prefetch)
            with ir.when(tile.is_last):
                call.out.prefetch(rows.offset(call.out, s, g * share + n), tiling.prefetch)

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
        rows, s, band = self.rows, self.s, self.rows.band
        head = let("head", ir.clamp(band.start(rows.last_query(s)) - self.first, 0, self.padded))
        stop = tirx.min(band.stop(rows.first_query(s)) - self.first, self.count)
        tail = let("tail", tirx.max(stop, head))
        with ir.stage("band"), block("hide", self.strip, head + self.padded - tail) as (i, n):
            j = tirx.Select(n < head, n, n - head + tail)
            seen = tirx.all(j < self.count, band.sees(rows.query[s, i], self.first + j))
            logit = logits[i, j]
            assign(logit, tirx.Select(seen, logit, ir.like(logit, -math.inf)))
