"""A matrix product, and the elementwise nodes after it while its sums are in the cache."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.model.nodes import TERM_MULTIPLE, WORD_TERMS, Group, arithmetic_of
from tvm_attn.kernels.model.values import Index, Values, kernel
from tvm_attn.kernels.prefill.products import Entry, multiply, rounded_up
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, block, let, like

# A task takes at most so many rows and columns of the result.
_ROWS = 96
_COLUMNS = 384
_DEPTH = 384  # One pass sums so many terms.
_SPARE = 16  # So many spare columns spread a tile's rows over the cache's sets.
_TASKS_PER_THREAD = 4
_SINGLE_ROWS = 2  # Up to so many rows beyond the last whole group go one by one.


@dataclass(frozen=True)
class RegisterTile:
    strip: int  # It has so many columns of the result.
    group: int  # It has so many rows.
    panel: int  # Packed weights keep so many columns together, which are whole strips.
    # In 8 bits, an instruction sums `depth` terms, and takes x and the weights in these dtypes.
    depth: int = 1
    entries: tuple[str, str] | None = None


def product(group: Group, tile: RegisterTile) -> tirx.PrimFunc:
    return kernel(group, lambda values: _Product(values, group, tile).emit())


class _Product:
    def __init__(self, values: Values, group: Group, tile: RegisterTile) -> None:
        node = group.product
        assert node
        self.values = values
        self.tile = tile
        self.real = arithmetic_of(node.dtype)
        self.x_entry, self.w_entry = tile.entries or (self.real, self.real)
        self.place = group.nodes.index(node)
        self.x, self.w = node.inputs
        (self.is_packed,) = node.attrs
        # All rows share packed weights, whatever their sequence.
        split = 0 if self.is_packed else -2
        self.batch_shape = node.shape[:split]
        self.row_shape = node.shape[split:-1]
        self.columns = ir.index(values.size(node.shape[-1]))
        self.terms = ir.index(values.size(group.nodes[self.x].shape[-1]))
        self.most_rows = rounded_up(_ROWS, tile.group)
        self.most_strips = _COLUMNS // tile.strip

    def emit(self) -> None:
        values = self.values
        strip = self.tile.strip
        group = self.tile.group
        batch, rows = (let("count", values.count(x)) for x in (self.batch_shape, self.row_shape))
        down = let("down", ir.ceil_div(rows, self.most_rows))
        height = let("height", ir.round_up(ir.ceil_div(rows, down), group))
        strips = let("strips", ir.ceil_div(self.columns, strip))
        wanted = ir.ceil_div(values.args.threads * _TASKS_PER_THREAD, batch * down)
        fewest = tirx.max(wanted, ir.ceil_div(strips, self.most_strips))
        width = let("width", ir.ceil_div(strips, fewest))
        across = let("across", ir.ceil_div(strips, width))
        with ir.tasks(let("tasks", batch * down * across)) as task:
            # Tasks that follow each other share their weights.
            top = let("top", ir.remainder(task, down) * height)
            panel = let("panel", ir.quotient(task, down))
            first = let("first_strip", ir.remainder(panel, across) * width)
            lead = values.unflatten(let("batch", ir.quotient(panel, across)), self.batch_shape)
            count = let("rows", tirx.min(rows - top, height))
            columns = let("columns", tirx.min(self.columns - first * strip, width * strip))
            with ir.when(count > 0), ir.stage("work_on_part"):
                self._part(lead, top, count, first, columns)

    def _part(self, lead: Index, top: Expr, rows: Expr, first: Expr, columns: Expr) -> None:
        values = self.values
        strip = self.tile.strip
        group = self.tile.group
        sums = ir.allocate("sums", (self.most_rows, self.most_strips * strip + _SPARE), self.real)
        x_tile = ir.allocate("x_tile", (self.most_rows, _DEPTH + _SPARE), self.x_entry)
        groups = let("groups", ir.quotient(rows + (group - 1 - _SINGLE_ROWS), group))
        left = let("left", first * strip)

        def row_index(m: Expr) -> Index:
            row = let("row", top + tirx.min(m, rows - 1))
            return [*lead, *values.unflatten(row, self.row_shape)]

        passes = tirx.max(ir.ceil_div(self.terms, _DEPTH), ir.index(1))
        with ir.loop("pass", passes) as p, ir.stage("pass"):
            start = let("start", p * _DEPTH)
            terms = let("terms", tirx.min(self.terms - start, ir.index(_DEPTH)))
            padded = ir.round_up(terms, TERM_MULTIPLE)
            with ir.loop("row", tirx.max(rows, groups * group)) as m:
                with values.along(self.x, row_index(m), terms, start) as (k, index):
                    assign(x_tile[m, k], values.at(self.x, index).astype(self.x_entry))
                with ir.loop("padding", padded - terms) as k:
                    assign(x_tile[m, terms + k], 0)
            with ir.loop("strip", ir.ceil_div(columns, strip)) as s, ir.stage("strip"):
                weight = self._weights(lead, first + s, start, terms, padded)
                if self.tile.entries:
                    weight = self._side_by_side(weight, padded)

                def add(name: str, row: Expr, height: int) -> None:
                    part = ir.allocate("part", (strip, height), self.real, "local")
                    multiply(
                        name,
                        part,
                        padded,
                        weight,
                        lambda m, k: x_tile[row + m, k].astype(self.real),
                    )
                    with block(f"add_{name}", strip, height) as (n, m):
                        total = sums[row + m, s * strip + n]
                        assign(total, tirx.Select(p > 0, total, like(total, 0)) + part[n, m])

                with ir.loop("group", groups) as g, ir.stage("group"):
                    add("rows", g * group, group)
                with ir.loop("single", rows - groups * group) as m, ir.stage("single"):
                    add("one_row", groups * group + m, 1)
        with ir.loop("row", rows) as m:
            with values.along(values.last, row_index(m), columns, left) as (n, index):
                values.remember(self.place, index, let("sum", sums[m, n]))
                values.store(index, values.at(values.last, index))

    def _weights(self, lead: Index, strip: Expr, start: Expr, terms: Expr, padded: Expr) -> Entry:
        """Returns the weights of one strip, by column and term."""
        values = self.values
        width = self.tile.strip
        if self.is_packed:
            return self._packed_weights(strip, start)
        tile: Buffer = ir.allocate(
            "w_tile",
            (_DEPTH, width),
            values.nodes[self.w].dtype if self.tile.entries else self.real,
        )
        left = let("left", strip * width)
        columns = let("columns", tirx.min(self.columns - left, ir.index(width)))
        with ir.loop("term", padded) as k:
            with ir.row(width) as n:
                assign(tile[k, n], 0)
            with ir.when(k < terms):
                with values.along(self.w, [*lead, start + k], columns, left) as (n, index):
                    assign(tile[k, n], values.at(self.w, index))
        return lambda n, k: tile[k, n]

    def _packed_weights(self, strip: Expr, start: Expr) -> Entry:
        strips = self.tile.panel // self.tile.strip
        panel = let("panel", ir.quotient(strip, strips))
        left = let("left", ir.remainder(strip, strips) * self.tile.strip)
        if not self.tile.entries:
            return lambda n, k: self.values.load(self.w, [panel, start + k, left + n])
        first = let("first_word", ir.quotient(start, WORD_TERMS))

        def byte(n: Expr, k: Expr) -> Expr:
            word = self.values.load(self.w, [panel, first + k // WORD_TERMS, left + n])
            return word >> (k % WORD_TERMS * 8).astype("int32") & 255

        return byte

    def _side_by_side(self, weight: Entry, padded: Expr) -> Entry:
        """Copies a strip of 8-bit weights so that the terms of one instruction are neighbours."""
        strip = self.tile.strip
        depth = self.tile.depth
        tile = ir.allocate("w_entries", (_DEPTH // depth, strip, depth), self.w_entry)
        runs = let("runs", ir.quotient(padded, depth))
        with ir.stage("packing"), block("pack", runs, depth, strip) as (run, k, n):
            assign(tile[run, n, k], weight(n, run * depth + k).astype(self.w_entry))
        return lambda n, k: tile[k // depth, n, k % depth].astype(self.real)
