"""A user's mods over one step of a tiled kernel, with the rows along the vector."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.flex.blocks import Blocks
from tvm_attn.kernels.flex.mods import Known, Mod
from tvm_attn.kernels.prefill.tiles import Rows
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like


class StripMod:
    def __init__(self, mod: Mod, rows: Rows, s: Expr) -> None:
        self.mod, self.strip, self._known = mod, rows.strip, mod.given(b=rows.sequence.batch)
        self._of_row = self._known.for_rows(
            rows.strip, lambda i: {"h": rows.head[s, i], "i": rows.query[s, i]}
        )

    def at_key(self, key: Expr) -> Callable[..., Known]:
        """Gives a function of a row of the strip and, for a score mod, its `score`."""
        known = self._known.given(j=key)
        return lambda i, **score: known.given(self._of_row(i), **score)


class BlockScreen:
    """Narrows a step's keys to those that its block mask shows, and hides the pairs between."""

    def __init__(self, rows: Rows, s: Expr, origin: Expr, start: Expr, stop: Expr) -> None:
        """`start` and `stop` count from the tile's `origin`, as do the narrowed ones."""
        call, self.rows, self.s, self.origin = rows.call, rows, s, origin
        assert call.blocks and call.mask_mod
        self.blocks: Blocks = call.blocks
        self.bias = ir.allocate("block_bias", (call.tiling.key_tile, rows.strip), call.real)
        low, high, hides = rows.survey(s, origin + start, origin + stop)
        # A step starts on a multiple, so it may begin with hidden keys.
        start = ir.round_down(low - origin, call.tiling.key_multiple)
        self.hides = let("hides", tirx.all(low < high, tirx.any(hides, start != low - origin)))
        self.start, self.stop = ir.variable("start"), ir.variable("stop")
        assign(self.start, start)
        assign(self.stop, tirx.Select(low < high, high - origin, start))
        with ir.when(self.hides):
            self._evaluate(StripMod(call.mask_mod, rows, s), origin + start, high)

    def apply(self, logits: Buffer, slot: Expr, count: Expr) -> None:
        with ir.when(self.hides), ir.each("key", count) as j, ir.row(self.rows.strip) as i:
            bias = self.bias[slot + j, i]
            assign(logits[i, j], tirx.Select(bias.equal(like(bias, 0)), logits[i, j], bias))

    def _evaluate(self, mod: StripMod, start: Expr, stop: Expr) -> None:
        rows, blocks, strip, size = self.rows, self.blocks, self.rows.strip, self.blocks.size
        state, low, high = (ir.allocate(x, (strip,), "int32") for x in ("state", "low", "high"))
        with ir.row(strip) as i:
            assign(low[i], rows.call.tiling.key_tile)
            assign(high[i], 0)
        first = let("first_block", ir.quotient(start, size))
        with ir.loop("block", ir.ceil_div(stop, size) - first) as n:
            with ir.each("row", strip) as i:
                assign(state[i], blocks.state(rows.block_row[self.s, i], first + n))
            edge = let("edge", tirx.max((first + n) * size, start))
            with ir.loop("key", tirx.min((first + n + 1) * size, stop) - edge) as m:
                slot, at_row = let("slot", edge + m - self.origin), mod.at_key(edge + m)
                with mod.mod.lanes(strip) as i:
                    bias = let("bias", blocks.bias(state[i], at_row(i).bias()))
                    assign(self.bias[slot, i], bias)
                    is_hidden, j = bias.equal(like(bias, -math.inf)), slot.astype("int32")
                    assign(low[i], tirx.Select(is_hidden, low[i], tirx.min(low[i], j)))
                    assign(high[i], tirx.Select(is_hidden, high[i], j + 1))
        assign(self.start, rows.call.tiling.key_tile)
        assign(self.stop, 0)
        with ir.loop("row", strip) as i:
            assign(self.start, tirx.min(self.start, low[i].astype("int64")))
            assign(self.stop, tirx.max(self.stop, high[i].astype("int64")))
