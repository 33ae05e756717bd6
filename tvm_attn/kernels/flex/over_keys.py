"""A user's mods over one step of the split kernel, with the keys along the vector."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common.visibility import Band
from tvm_attn.kernels.decode.streams import TaskRows, Tile
from tvm_attn.kernels.flex.mods import Known, Mod
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like


class SplitMods:
    def __init__(self, rows: TaskRows, top: Expr, tile: Tile, band: Band) -> None:
        self.rows, self.top, self.tile, self.band = rows, top, tile, band
        self.call, self.strip = rows.call, rows.call.tiling.strip

    def screen(self, mod: Mod) -> Expr:
        """Evaluate the mask mod, and say whether it shows any pair."""
        call, tile, blocks = self.call, self.tile, self.call.blocks
        self.bias = ir.allocate("mod_bias", (self.strip, call.tiling.key_tile), call.real)
        shown, may_show = ir.variable("shown", "int32"), True
        assign(shown, 0)
        if blocks:
            stop = tile.first + tile.count
            low, high, _ = blocks.survey(self._block_row, self.strip, tile.first, stop)
            may_show = low < high
        with ir.when(may_show):
            with self._each_pair(mod) as (i, j, known):
                assign(self.bias[i, j], known.given(j=tile.first + j).bias())
            with ir.loop("row", self.strip) as i:
                if blocks:
                    row = let("row", self._block_row(i))
                    with ir.loop("key", tile.count) as j:
                        state = blocks.state(row, ir.quotient(tile.first + j, blocks.size))
                        assign(self.bias[i, j], blocks.bias(let("state", state), self.bias[i, j]))
                with ir.loop("key", tile.count) as j:
                    is_hidden = self.bias[i, j].equal(tirx.const(-math.inf, call.real))
                    assign(shown, shown | tirx.Not(is_hidden).astype("int32"))
        return shown != 0

    def score(self, mod: Mod, logits: Buffer) -> None:
        with self._each_pair(mod) as (i, j, known):
            logit = logits[j * self.strip + i]
            assign(logit, known.given(j=self.tile.first + j, score=logit).logit())

    def hide(self, logits: Buffer) -> None:
        with ir.loop("key", self.tile.count) as j, ir.loop("row", self.strip) as i:
            logit, bias = logits[j * self.strip + i], self.bias[i, j]
            assign(logit, tirx.Select(bias.equal(like(bias, 0)), logit, bias))

    @contextmanager
    def _each_pair(self, mod: Mod) -> Iterator[tuple[Expr, Expr, Known]]:
        rows, known = self.rows, mod.given(b=self.rows.batch)
        with ir.loop("row", self.strip) as i:
            # An idle row's position is negative, and the band hides all its keys.
            position = tirx.max(self.band.first_position + rows.query[self.top + i], ir.index(0))
            of_row = known.given(h=rows.head[self.top + i], i=position)
            with mod.lanes(self.tile.count) as j:
                yield i, j, of_row

    def _block_row(self, i: Expr) -> Expr:
        rows, blocks = self.rows, self.call.blocks
        assert blocks
        return blocks.row(rows.batch, rows.head[self.top + i], rows.query[self.top + i])
