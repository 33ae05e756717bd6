"""A user's mods over one step of the tiled walk, with the rows along the vector."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from tvm_attn.kernels.flex.blocks import Survey
from tvm_attn.kernels.flex.mods import Known, Mod
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let, like
from tvm_attn.parameters import HIDES, SHOWS


class StripMod:
    """This evaluates, once for each row of a strip, all of a mod that depends on the row alone."""

    def __init__(self, mod: Mod, rows: Rows, s: Expr) -> None:
        self.mod = mod
        self.rows = rows
        self._known = mod.given(b=rows.sequence.batch)

        def inputs(i: Expr) -> dict[str, Expr]:
            position = rows.context.query_position(rows.sequence, rows.query[s, i])
            return {"h": rows.head[s, i], "i": position}

        self._of_row = self._known.for_rows(rows.strip, inputs)

    def at_key(self, key: Expr) -> Callable[..., Known]:
        """Returns a function of a row of the strip and, for a score mod, of its `score`."""
        known = self._known.given(j=self.rows.context.key_position(self.rows.sequence, key))
        return lambda i, **score: known.given(self._of_row(i), **score)


class MaskScreen:
    """A screen narrows a step to the keys that its mask mod shows, and hides pairs among them.

    `start` and `stop` count from the tile's `origin`. `hides` says whether any pair between them is
    hidden.
    """

    def __init__(self, rows: Rows, s: Expr, origin: Expr, start: Expr, stop: Expr) -> None:
        context = rows.context
        self.rows = rows
        self.s = s
        self.origin = origin
        assert context.mask_mod
        self.bias = ir.allocate("mod_bias", (rows.tiling.key_tile, rows.strip), context.real)
        mod = None
        if context.blocks:
            seen = rows.survey(s, origin + start, origin + stop)
        else:
            mod = StripMod(context.mask_mod, rows, s)
            seen = self._survey_pairs(mod, origin + start, origin + stop)
        # A step starts on a multiple, so it may begin with hidden keys.
        start = ir.round_down(seen.start - origin, rows.tiling.key_multiple)
        shows = seen.start < seen.stop
        self.hides = let(
            "hides", tirx.all(shows, tirx.any(seen.hides, start != seen.start - origin))
        )
        self.start, self.stop = ir.variable("start"), ir.variable("stop")
        assign(self.start, start)
        assign(self.stop, tirx.Select(shows, seen.stop - origin, start))
        with ir.when(self.hides):
            self._evaluate(mod or StripMod(context.mask_mod, rows, s), origin + start, seen.stop)

    def apply(self, logits: Buffer, slot: Expr, count: Expr) -> None:
        with ir.when(self.hides), ir.each("key", count) as j, ir.row(self.rows.strip) as i:
            bias = self.bias[slot + j, i]
            # Without the sum this would be a masked store, which is slow on AMD CPUs. But a GPU's
            # sum would lose the mark of a faulty pair's NaN.
            shown = logits[i, j] if self.rows.context.spec.is_cuda else logits[i, j] + bias
            assign(logits[i, j], tirx.Select(bias.equal(like(bias, 0)), shown, bias))

    def _survey_pairs(self, mod: StripMod, start: Expr, stop: Expr) -> Survey:
        """Without a block mask, a quick pass over the pairs sorts the step as one block."""
        strip = self.rows.strip
        shown = ir.allocate("shown", (strip,), "int32", "local")
        state = ir.variable("state", "int32")
        with ir.row(strip) as i:
            assign(shown[i], 0)
        with ir.loop("key", stop - start) as j:
            at_row = mod.at_key(start + j)
            with mod.mod.lanes(strip) as i:
                result = at_row(i).result
                found = tirx.Select(result.expr, like(state, SHOWS), like(state, HIDES))
                if result.fault is not None:
                    found = tirx.Select(result.fault, like(state, SHOWS | HIDES), found)
                assign(shown[i], shown[i] | found)
        assign(state, 0)
        with ir.loop("row", strip) as i:
            assign(state, state | shown[i])
        first = let("first_shown", tirx.Select((state & SHOWS) != 0, start, stop))
        return Survey(first, stop, let("hides", (state & HIDES) != 0))

    def _evaluate(self, mod: StripMod, start: Expr, stop: Expr) -> None:
        """Store each pair's bias, and narrow the step to the keys that any row sees."""
        rows = self.rows
        blocks = self.rows.context.blocks
        strip = self.rows.strip
        low, high = ir.allocate("low", (strip,), "int32"), ir.allocate("high", (strip,), "int32")
        with ir.row(strip) as i:
            assign(low[i], rows.tiling.key_tile)
            assign(high[i], 0)

        def over_keys(first: Expr, end: Expr, decide: ir.Entry) -> None:
            with ir.loop("key", end - first) as n:
                slot = let("slot", first + n - self.origin)
                at_row = mod.at_key(first + n)
                with mod.mod.lanes(strip) as i:
                    bias = let("bias", decide(i, at_row(i).bias()))
                    assign(self.bias[slot, i], bias)
                    is_hidden = bias.equal(like(bias, -math.inf))
                    j = slot.astype("int32")
                    assign(low[i], tirx.Select(is_hidden, low[i], tirx.min(low[i], j)))
                    assign(high[i], tirx.Select(is_hidden, high[i], j + 1))

        if blocks:
            state = ir.allocate("state", (strip,), "int32")
            first = let("first_block", blocks.of_key(start))
            with ir.loop("block", ir.ceil_div(stop, blocks.size) - first) as n:
                with ir.each("row", strip) as i:
                    assign(state[i], blocks.state(rows.block_row[self.s, i], first + n))
                edge = let("edge", tirx.max((first + n) * blocks.size, start))
                end = tirx.min((first + n + 1) * blocks.size, stop)
                over_keys(edge, end, lambda i, of_mod: blocks.bias(state[i], of_mod))
        else:
            over_keys(start, stop, lambda i, of_mod: of_mod)
        assign(self.start, rows.tiling.key_tile)
        assign(self.stop, 0)
        with ir.loop("row", strip) as i:
            assign(self.start, tirx.min(self.start, low[i].astype("int64")))
            assign(self.stop, tirx.max(self.stop, high[i].astype("int64")))
