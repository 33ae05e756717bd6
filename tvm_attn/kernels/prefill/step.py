"""One step of the tiled walk: the logits of a strip of rows against one tile of keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.common.masks import Mask
from tvm_attn.kernels.flex.mods import refuse_poison
from tvm_attn.kernels.flex.over_rows import MaskScreen, StripMod
from tvm_attn.kernels.prefill.products import Products, multiply, rounded_up
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let


class Step:
    """A step is strip `s` against one tile.

    It takes only the `count` keys that any of its rows may see. The first of them has the index
    `slot` in the tile, and the index `first` in the sequence. The products run on to `padded` keys,
    which is `count` rounded up to what the schedule needs. `may_hide` is false if no logit can be
    -inf because of a band, a mask or a mod.
    """

    def __init__(self, products: Products, s: Expr, tile: Tile, keeps_scores: bool = False) -> None:
        self.products = products
        self.s = s
        self.tile = tile
        self.keeps_scores = keeps_scores
        self.rows = rows = products.rows
        self.context = rows.context
        self.strip = rows.strip
        self.tiling = tiling = rows.tiling
        start = ir.clamp(rows.band.start(rows.first_query(s)) - tile.origin, 0, tiling.key_tile)
        stop = ir.clamp(rows.band.stop(rows.last_query(s)) - tile.origin, 0, tiling.key_tile)
        self._screen = None
        if self.context.mask_mod:
            stop = tirx.min(stop, tile.count)
            self._screen = MaskScreen(rows, s, tile.origin, let("start", start), let("stop", stop))
            start, stop = self._screen.start, self._screen.stop
        self.slot = ir.round_down(start, tiling.key_multiple)
        self.first = let("first_key", tile.origin + self.slot)
        self.count = let("keys", stop - self.slot)
        shown = True
        self._is_masked = False
        if mask := self.context.mask:
            self.count = self._without_padding(mask)
            entry = functools.partial(self._mask_entry, mask)
            is_neutral = mask.is_neutral(rows.sequence, self.first, self.count)
            shown, self._is_masked = mask.scan(entry, self.strip, self.count, is_neutral)
        self.padded = ir.round_up(self.count, tiling.key_multiple)
        self.is_visible = tirx.all(self.count > 0, shown)
        self._head, self._tail = self._seen_by_all()
        is_cut = tirx.any(self._head > 0, self._tail < self.padded)
        is_screened = self._screen.hides if self._screen else False
        self.may_hide = tirx.any(is_cut, self._is_masked, is_screened, bool(self.context.score_mod))
        rows.announce(s)

    def logits(self, epilogue: Callable[[Buffer, Expr], None] | None = None) -> Buffer:
        """Returns the logits by row and key. Hidden pairs and the padding have -inf.

        `epilogue` gets them with the first key of each group, before any mask or mod.
        """
        context = self.context
        logits = self._scores(epilogue)
        if self.keeps_scores and (context.score_mod or context.spec.softcap):
            # These are the logits before the mod and the masks, by key and row.
            self.scores = ir.allocate("scores", (self.tiling.key_tile, self.strip), context.real)
            with ir.each("key", self.count) as j, ir.row(self.strip) as i:
                assign(self.scores[j, i], logits[i, j])
        if context.score_mod:
            self.score_mod = mod = StripMod(context.score_mod, self.rows, self.s)
            with ir.each("key", self.count) as j:
                at_row = mod.at_key(self.first + j)
                with context.score_mod.lanes(self.strip) as i:
                    assign(logits[i, j], at_row(i, score=logits[i, j]).logit())
        if context.mask:
            with ir.when(self._is_masked):
                self._apply_mask(context.mask, logits)
        if self._screen:
            self._screen.apply(logits, self.slot, self.count)
        self._apply_band(logits)
        may_fault = self._may_fault()
        if may_fault is not False:
            with ir.when(may_fault):
                refuse_poison(
                    context.status, context.real, self.strip, self.count, lambda i, j: logits[i, j]
                )
        return logits

    def _may_fault(self) -> Expr:
        score_mod = self.context.score_mod
        mask_mod = self.context.mask_mod
        if score_mod and score_mod.can_fault:
            return True
        return self._screen.hides if self._screen and mask_mod and mask_mod.can_fault else False

    def _mask_entry(self, mask: Mask, i: Expr, j: Expr) -> Expr:
        rows = self.rows
        s = self.s
        return mask.entry(rows.sequence, rows.head[s, i], rows.query[s, i], self.first + j)

    def _without_padding(self, mask: Mask) -> Expr:
        """Returns `count`, less the last keys if the mask hides them from all rows alike."""
        count = ir.variable("unpadded")
        assign(count, self.count)
        hidden = tirx.Not(mask.shows(self._mask_entry(mask, 0, count - 1)))
        with (
            ir.when(mask.same_for_all_rows),
            ir.repeat_while(tirx.if_then_else(count > 0, hidden, False)),
        ):
            assign(count, count - 1)
        return let("keys", count)

    def _scores(self, epilogue: Callable[[Buffer, Expr], None] | None) -> Buffer:
        context = self.context
        products = self.products
        strip = self.strip
        group = self.tiling.key_group
        keys = self.tiling.key_tile + self.tiling.spare_keys
        logits = ir.allocate("logits", (strip, keys), context.real)
        prefetch = self.tiling.prefetch(self) if self.tiling.prefetch else None
        with ir.loop("key_group", ir.ceil_div(self.count, group)) as g:
            if prefetch:
                prefetch(g)
            with ir.stage("logits"):
                qk = ir.allocate("qk", (strip, group), products.sum_dtype, "local")
                multiply(
                    "qk",
                    qk,
                    rounded_up(context.q.width, self.tiling.terms),
                    lambda i, d: products.widen(products.q[self.s, i, d]),
                    lambda j, d: products.widen(products.k[self.slot + g * group + j, d]),
                )
                with block("score", strip, group) as (i, j):
                    product = products.real_qk(qk[i, j], self.s, i, self.slot + g * group + j)
                    assign(logits[i, g * group + j], context.score.logit(product))
            if epilogue:
                epilogue(logits, g * group)
        return logits

    def _apply_mask(self, mask: Mask, logits: Buffer) -> None:
        shape = (self.strip, self.tiling.key_tile)
        with ir.stage("mask"):
            staged = ir.allocate("mask_rows", shape, self.context.real)
            bias = ir.allocate("bias", shape, self.context.real)
            with block("load_mask", self.strip, self.count) as (i, j):
                assign(staged[i, j], mask.bias(self._mask_entry(mask, i, j)))
            with block("arrange_mask", *shape) as (i, j):
                assign(bias[i, j], staged[i, j])
            with block("add_mask", self.strip, self.count) as (i, j):
                assign(logits[i, j], mask.apply(logits[i, j], bias[i, j]))

    def _seen_by_all(self) -> tuple[Expr, Expr]:
        """Returns the start and the stop of the step's keys that lie in every row's band."""
        rows = self.rows
        start = rows.band.start(rows.last_query(self.s)) - self.first
        head = let("head", ir.clamp(start, 0, self.padded))
        stop = tirx.min(rows.band.stop(rows.first_query(self.s)) - self.first, self.count)
        return head, let("tail", tirx.max(stop, head))

    def _apply_band(self, logits: Buffer) -> None:
        """Hide the keys outside each row's band, which lie at the step's two ends."""
        rows = self.rows
        head = self._head
        tail = self._tail
        with ir.stage("band"), block("hide", self.strip, head + self.padded - tail) as (i, n):
            j = tirx.Select(n < head, n, n - head + tail)
            seen = tirx.all(j < self.count, rows.band.sees(rows.query[self.s, i], self.first + j))
            logit = logits[i, j]
            assign(logit, tirx.Select(seen, logit, ir.like(logit, -math.inf)))
