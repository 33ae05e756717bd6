"""One step of the few-row loop: a strip of rows against a tile of keys.

Logits are indexed by row and key, and lie with the keys along the vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.common.masks import Mask
from tvm_attn.kernels.common.nonfinite import NonFiniteValues, is_hidden
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.decode.operands import HeadTile, Stream, Strips
from tvm_attn.kernels.flex.mods import refuse_poison
from tvm_attn.kernels.flex.over_keys import KeyMods
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Operand

Combine = Callable[[Expr, Expr], Expr]


class FewRowProducts(Protocol):
    """A schedule writes these two products for its target, with the head along the vector.

    The step applies a row's scale, and the products apply the scales of groups.
    """

    lanes: int  # A step's keys are rounded up to a multiple of this.
    spare_keys: int  # So many keys past that may be read.
    value_places: int  # A row's weighted values take so many places.

    def place_of(self, column: Expr) -> Expr:
        """Returns where a column lies among a row's weighted values."""

    def in_order(self, weighted: Buffer, s: Expr, i: Expr) -> Buffer:
        """Returns the weighted values of row i of strip s by column."""

    def load_query(self, s: Expr, i: Expr, start: Expr) -> None:
        """Take row i of strip s from this offset in q."""

    def prefetch(self, element: Expr) -> None:
        """Start to fetch this element, if the schedule prefetches at all."""

    def prefetch_row(self, tensor: Operand, start: Expr) -> None:
        """Do the same for the row at this offset."""

    def multiply_keys(self, step: FewRowStep) -> None:
        """Fill in the step's logits with q.k."""

    def multiply_values(self, step: FewRowStep, values: Stream, factor: Buffer) -> None:
        """Rescale the strip's weighted values by `factor`, and add p.v to them."""

    def across_lanes(self, rows: Buffer, result: Buffer, combine: Combine) -> None:
        """Combine the lanes of each of a strip's rows."""


class FewRowStep:
    """This step takes strip `n` of the task's KV head `h`, which has `height` rows."""

    def __init__(
        self,
        strips: Strips,
        h: Expr,
        n: Expr,
        tile: HeadTile,
        products: FewRowProducts,
        accumulator: Accumulator,
    ) -> None:
        self.strips = strips
        self.tile = tile
        self.products = products
        self.accumulator = accumulator
        self.context = strips.task.context
        self.sequence = strips.task.sequence
        self.n = n
        self.s = let("s", h * strips.of_a_head + n)
        self.height = let("height", strips.height[self.s])
        self.vectors = let("vectors", ir.ceil_div(tile.count, products.lanes))
        self.shape = strips.tiling.strip, strips.tiling.key_tile
        self.logits = ir.allocate("logits", self.shape, self.context.real)
        self.weights = ir.allocate("weights", self.shape, self.context.real)

    def run(self) -> None:
        context = self.context
        mods = KeyMods(self)
        shown = True
        altered = False
        if mask := context.mask:
            is_neutral = mask.is_neutral(self.sequence, self.tile.origin, self.tile.count)
            shown, altered = mask.scan(self._mask_entry, self.height, self.tile.count, is_neutral)
        if context.mask_mod:
            shown = tirx.all(mods.screen(context.mask_mod), shown)
        with ir.when(shown):
            self.products.multiply_keys(self)
            with self.each_logit() as (i, j):
                product = _scaled(self.logits[i, j], context.k, self.tile.k_scales, j)
                assign(self.logits[i, j], context.score.logit(product))
            if context.score_mod:
                mods.apply_score(context.score_mod)
            if context.mask_mod:
                mods.apply_mask()
            if mask:
                with ir.when(altered):
                    self._apply_mask(mask)
            is_cut = self._apply_band()
            if any(mod and mod.can_fault for mod in (context.score_mod, context.mask_mod)):
                self._refuse_poison()
            has_mods = bool(context.score_mod or context.mask_mod)
            self._add_values(self._online_softmax(), tirx.any(is_cut, altered, has_mods))

    def query(self, i: Expr) -> Expr:
        return self.strips.query[self.s, i]

    def head(self, i: Expr) -> Expr:
        return self.strips.head[self.s, i]

    @contextmanager
    def each_key(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields each key and its lane, in whole vectors."""
        lanes = self.products.lanes
        with ir.loop("vector", self.vectors) as n, ir.row(lanes) as lane:
            yield n * lanes + lane, lane

    @contextmanager
    def each_logit(self) -> Iterator[tuple[Expr, Expr]]:
        with ir.loop("row", self.height) as i, self.each_key() as (j, _):
            yield i, j

    def _mask_entry(self, i: Expr, j: Expr) -> Expr:
        assert self.context.mask
        return self.context.mask.entry(
            self.sequence, self.head(i), self.query(i), self.tile.origin + j
        )

    def _apply_mask(self, mask: Mask) -> None:
        with ir.loop("row", self.height) as i, ir.loop("key", self.tile.count) as j:
            bias = mask.bias(self._mask_entry(i, j))
            assign(self.logits[i, j], mask.apply(self.logits[i, j], bias))

    def _apply_band(self) -> Expr:
        """Hide the keys outside each row's band, and the padding. Returns whether the band cuts."""
        band = self.sequence.band
        origin = self.tile.origin
        count = self.tile.count
        starts_later = origin < band.start(self.query(self.height - 1))
        is_cut = let("is_cut", tirx.any(starts_later, origin + count > band.stop(self.query(0))))
        is_padded = count < self.vectors * self.products.lanes
        with ir.when(tirx.any(is_cut, is_padded)), ir.loop("row", self.height) as i:
            query = self.query(i)
            low = let("low", ir.clamp(band.start(query) - origin, 0, count).astype("int32"))
            high = let("high", ir.clamp(band.stop(query) - origin, 0, count).astype("int32"))
            with self.each_key() as (j, _):
                logit = self.logits[i, j]
                is_seen = tirx.all(j >= low, j < high)
                assign(logit, tirx.Select(is_seen, logit, like(logit, -math.inf)))
        return is_cut

    def _refuse_poison(self) -> None:
        context = self.context
        lanes = self.products.lanes
        with ir.loop("row", self.height) as i:
            refuse_poison(
                context.status,
                context.real,
                lanes,
                self.vectors,
                lambda lane, n: self.logits[i, n * lanes + lane],
            )

    def _online_softmax(self) -> Buffer:
        """Store the logits' weights, and return the factors that rescale the rows' older sums."""
        accumulator = self.accumulator
        logits = self.logits
        weights = self.weights
        s = self.s
        new_max = self.over_keys(
            lambda i: accumulator.row_max[s, i], tirx.max, lambda i, j: logits[i, j]
        )

        def weigh(i: Expr, j: Expr) -> Expr:
            weight = let("weight", softmax.weight(logits[i, j], new_max[i]))
            assign(weights[i, j], _scaled(weight, self.context.v, self.tile.v_scales, j))
            return weight

        new_sum = self.over_keys(lambda i: 0, tirx.Add, weigh)
        factor = ir.allocate("factor", self.shape[:1], self.context.real, "local")
        with ir.row(self.shape[0]) as i:
            accumulator.state(s, i).absorb(new_max[i], new_sum[i], factor[i])
        return factor

    def over_keys(self, start: Callable[[Expr], Expr], combine: Combine, term: ir.Entry) -> Buffer:
        """Returns for each row its `start`, combined with the `term` of each of its keys."""
        strip = self.shape[0]
        lanes = self.products.lanes
        real = self.context.real
        by_lane = ir.allocate("by_lane", (strip, lanes), real)
        running = ir.allocate("running", (lanes,), real, "local")
        result = ir.allocate("of_row", (strip,), real, "local")
        with ir.loop("row", strip) as i, ir.row(lanes) as lane:
            assign(by_lane[i, lane], 0)
        with ir.loop("row", self.height) as i:
            with ir.row(lanes) as lane:
                assign(running[lane], start(i))
            with self.each_key() as (j, lane):
                assign(running[lane], combine(running[lane], term(i, j)))
            with ir.row(lanes) as lane:
                assign(by_lane[i, lane], running[lane])
        self.products.across_lanes(by_lane, result, combine)
        return result

    def _add_values(self, factor: Buffer, may_hide: Expr) -> None:
        v = self.context.v
        tile = self.tile
        if not v.element.has_nonfinite:
            self.products.multiply_values(self, tile.v, factor)
            return

        def value(j: Expr, d: Expr) -> Expr:
            return v.element.in_a_tile.widen(tile.v.data[tile.v.start(j) + d])

        nonfinite = NonFiniteValues(value, tile.count, v.width, self.shape[1])
        with ir.when(may_hide):
            self._search_hidden(nonfinite)
        self.products.multiply_values(self, self._finite_values(nonfinite), factor)
        visible = nonfinite.adding_back(self.height, 0, tile.count, lambda i, j: self.logits[i, j])
        with visible as (i, j, d, element):
            weighted = self.accumulator.weighted[self.s, i, self.products.place_of(d)]
            assign(weighted, weighted + self.weights[i, j] * element)

    def _search_hidden(self, nonfinite: NonFiniteValues) -> None:
        hidden = ir.allocate("hidden", self.shape[1:], "int32")
        with self.each_key() as (j, _):
            assign(hidden[j], 0)
        with self.each_logit() as (i, j):
            assign(hidden[j], hidden[j] | is_hidden(self.logits[i, j]).astype("int32"))
        hides = ir.variable("hides", "int32")
        assign(hides, 0)
        with ir.loop("key", self.tile.count) as j:
            assign(hides, hides | hidden[j])
        with ir.when(hides != 0):
            nonfinite.search(lambda j: hidden[j] != 0)

    def _finite_values(self, nonfinite: NonFiniteValues) -> Stream:
        """Returns the tile's values in place or, if some are set aside, a copy without those."""
        v = self.context.v
        tile = self.tile
        storage = v.element.in_a_tile.storage
        copy = ir.allocate("finite_values", (tile.table.room, v.width), storage)
        address = ir.variable("address")
        half = ir.variable("half")
        assign(address, ir.address_of(tile.v.data[tile.v.shift]))
        assign(half, tile.v.half)
        with ir.when(nonfinite.are_present):
            assign(address, ir.address_of(copy[0, 0]))
            assign(half, tile.table.point_at_copy(v))
            with ir.loop("key", tile.table.room) as j, ir.loop("column", v.width) as d:
                stored = tile.v.data[tile.v.start(j) + d]
                assign(copy[j, d], tirx.Select(j < tile.count, stored, like(stored, 0)))
        with nonfinite.setting_aside() as (j, d):
            assign(copy[j, d], 0)
        data = ir.memory_at(address, storage)
        return Stream(data, tile.v.offsets, let("half", half), ir.index(0))


def _scaled(value: Expr, tensor: KVTensor, scales: Buffer | None, j: Expr) -> Expr:
    """A row's scale multiplies its logit or its weight, and not each of its elements."""
    return value if scales is None or tensor.element.groups > 1 else value * scales[j]
