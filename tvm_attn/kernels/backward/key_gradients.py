"""dk and dv: a task sums them for a tile, and adds that to the other tasks' sums in its turn."""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.backward.ordering import Turn
from tvm_attn.kernels.common.context import Context
from tvm_attn.kernels.prefill.products import RealProducts, multiply, rounded_up
from tvm_attn.kernels.prefill.step import Step
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let
from tvm_attn.kernels.tir.operands import Operand, SharedMemory


class KeyGradient:
    """This is dk or dv. In 16 bits, its sums wait in shared memory as float32."""

    def __init__(self, context: Context, name: str, width: int, shared: SharedMemory) -> None:
        self.context = context
        self.name = name
        args = context.args
        self.result = Operand(args, name, [context.spec.dtype], width)
        self.is_narrow = context.spec.dtype != context.real
        keys = args.kv_heads * args.keys * (1 if context.spec.is_packed else args.batch)
        self.held = self.result.data
        if self.is_narrow:
            self.held = shared.take("held", keys * width, context.real)

    def held_at(self, tile: Tile, j: Expr) -> Expr:
        """Returns where the sums of the tile's key j lie in `held`."""
        if not self.is_narrow:
            return tile.offset(self.result, j)
        args = self.context.args
        sequence = tile.rows.sequence
        b = tirx.Select(self.result.strides[0].equal(0), ir.index(0), sequence.batch)
        key = (
            (b * args.kv_heads + tile.rows.task.kv_head) * args.keys
            + sequence.first_key
            + tile.origin
        )
        return (key + j) * self.result.width


class TileSums:
    """A task sums one gradient here for a tile: weights by row and key, times its `rows`."""

    def __init__(
        self, gradient: KeyGradient, products: RealProducts, turn: Turn, scale: Expr
    ) -> None:
        self.products = products
        rows = products.rows
        context = rows.context
        self.gradient = gradient
        self.scale = scale
        self.width = gradient.result.width
        self.columns = rounded_up(gradient.result.width, rows.strip)
        self.rows = self._entries = ir.allocate(
            "plain_rows", (*rows.shape, self.columns), context.real
        )
        if products.is_narrow:
            self._entries = ir.allocate("narrow_rows", self.rows.shape, products.element.storage)
        self.sums = ir.allocate("key_sums", (rows.tiling.key_tile, self.columns), context.real)
        self.firsts, self.lasts = turn.ends(gradient.result)

    def load_row(self, s: Expr, i: Expr, source: Operand, start: Expr, counts: Expr) -> None:
        """Load row i of strip s. If it does not count, it becomes zeros, whatever it holds."""
        with ir.row(self.columns) as d:
            assign(self.rows[s, i, d], 0)
        with ir.when(counts):
            source.each_in_row(start, self.width, lambda d, x: assign(self.rows[s, i, d], x))

    def narrow_rows(self, s: Expr) -> None:
        if self.products.is_narrow:
            with block(f"narrow_{self.gradient.name}", *self.rows.shape[1:]) as (i, d):
                assign(
                    self._entries[s, i, d], self.products.element.narrow_weight(self.rows[s, i, d])
                )

    def clear(self, tile: Tile) -> None:
        keys = ir.round_up(tile.count, self.products.tiling.key_multiple)
        with ir.each("key", keys) as j, ir.row(self.columns) as d:
            assign(self.sums[j, d], 0)

    def add(self, step: Step, weights: Buffer) -> None:
        name = self.gradient.name
        strip = step.strip
        group = step.tiling.key_group
        widen = self.products.widen
        weights = self.products.as_entries(f"round_{name}", weights, step.padded)
        with ir.loop("key_group", ir.quotient(step.padded, group)) as g:
            with ir.loop("part", self.columns // strip) as c, ir.stage(f"{name}_part"):
                part = ir.allocate(name, (strip, group), step.context.real, "local")
                multiply(
                    name,
                    part,
                    strip,
                    lambda d, i: widen(self._entries[step.s, i, c * strip + d]),
                    lambda j, i: widen(weights[i, g * group + j]),
                )
                with block(f"add_{name}", strip, group) as (d, j):
                    total = self.sums[step.slot + g * group + j, c * strip + d]
                    assign(total, total + part[d, j])

    def hand_on(self, tile: Tile) -> None:
        """Add the tile's sums to those of the earlier tasks. The last task stores the result."""
        gradient = self.gradient
        result = self.gradient.result
        with ir.each("key", tile.count) as j:
            held = let("held", gradient.held_at(tile, j))
            total = self.sums
            is_first = let("is_first", tile.origin + j < self.firsts.stop)
            is_last = let("is_last", tile.origin + j >= self.lasts.start)
            with ir.when(is_first), ir.row(self.width) as d:
                assign(total[j, d], total[j, d] * self.scale)
            with ir.when(tirx.Not(is_first)), ir.row(self.width) as d:
                assign(total[j, d], total[j, d] * self.scale + gradient.held[held + d])
            with ir.when(is_last):
                result.store_row(tile.offset(result, j), self.width, lambda d: total[j, d])
            with ir.when(tirx.Not(is_last)), ir.row(self.width) as d:
                assign(gradient.held[held + d], total[j, d])
