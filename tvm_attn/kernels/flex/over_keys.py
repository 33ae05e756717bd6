"""A user's mods over one step of the few-row loop, with the keys along the vector."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tvm import tirx

from tvm_attn.kernels.flex.mods import Known, Mod
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like

if TYPE_CHECKING:
    from tvm_attn.kernels.decode.step import FewRowStep


class KeyMods:
    def __init__(self, step: FewRowStep) -> None:
        self.step = step
        self.context = step.context
        self.tile = step.tile

    def screen(self, mod: Mod) -> Expr:
        """Evaluate the mask mod, and say whether it shows any pair."""
        step = self.step
        tile = self.tile
        blocks = self.context.blocks
        self.bias = ir.allocate("mod_bias", step.shape, self.context.real)
        shown = ir.variable("shown", "int32")
        may_show = True
        assign(shown, 0)
        if blocks:
            seen = blocks.survey(
                self._block_row, step.height, tile.origin, tile.origin + tile.count
            )
            may_show = seen.start < seen.stop
        with ir.when(may_show):
            with self._each_pair(mod) as (i, j, known):
                assign(self.bias[i, j], known.given(j=self._position(j)).bias())
            with ir.loop("row", step.height) as i:
                if blocks:
                    row = let("row", self._block_row(i))
                    with ir.loop("key", tile.count) as j:
                        state = blocks.state(row, blocks.of_key(tile.origin + j))
                        assign(self.bias[i, j], blocks.bias(let("state", state), self.bias[i, j]))
                with ir.loop("key", tile.count) as j:
                    is_hidden = self.bias[i, j].equal(like(self.bias[i, j], -math.inf))
                    assign(shown, shown | tirx.Not(is_hidden).astype("int32"))
        return shown != 0

    def apply_score(self, mod: Mod) -> None:
        with self._each_pair(mod) as (i, j, known):
            logit = self.step.logits[i, j]
            assign(logit, known.given(j=self._position(j), score=logit).logit())

    def apply_mask(self) -> None:
        """Hide the pairs that `screen` has found hidden."""
        with ir.loop("row", self.step.height) as i, ir.row(self.tile.count) as j:
            logit = self.step.logits[i, j]
            bias = self.bias[i, j]
            assign(logit, tirx.Select(bias.equal(like(bias, 0)), logit, bias))

    @contextmanager
    def _each_pair(self, mod: Mod) -> Iterator[tuple[Expr, Expr, Known]]:
        step = self.step
        known = mod.given(b=self.step.sequence.batch)
        with ir.loop("row", step.height) as i:
            position = self.context.query_position(step.sequence, step.query(i))
            of_row = known.given(h=step.head(i), i=position)
            with mod.lanes(self.tile.count) as j:
                yield i, j, of_row

    def _position(self, j: Expr) -> Expr:
        return self.context.key_position(self.step.sequence, self.tile.origin + j)

    def _block_row(self, i: Expr) -> Expr:
        step = self.step
        blocks = self.context.blocks
        assert blocks
        return blocks.row(step.sequence.batch, step.head(i), step.query(i))
