"""The tiles of q, k and v as the two products take them, for real numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm import tirx

from tvm_attn.kernels.common import four_bits
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.common.nonfinite import NonFiniteValues
from tvm_attn.kernels.common.softmax import Accumulator
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS, Element
from tvm_attn.kernels.tir.ir import Buffer, Entry, Expr, assign, block

if TYPE_CHECKING:
    from tvm_attn.kernels.prefill.step import Step


def multiply(name: str, sums: Buffer, terms: Expr, own: Entry, shared: Entry) -> None:
    """`sums[i, j]` = the sum over n of `own(i, n) * shared(j, n)`. All products have this form."""
    with block(name, *sums.shape, terms, reduces=True) as (i, j, n):
        ir.reduce_into(sums[i, j], 0, sums[i, j] + shared(j, n) * own(i, n))


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def fill_up(tile: Buffer, rows: Expr, width: int, *outer: Expr) -> None:
    """Put zeros after the first `width` columns, for a product that sums whole runs of terms."""
    if spare := int(tile.shape[-1]) - width:
        with ir.each("filled", rows) as i, ir.row(spare) as d:
            assign(tile[*outer, i, width + d], 0)


class Products:
    """This holds a task's copies of q, K and V, and multiplies them. A subclass picks the dtype.

    Copying a tile converts it once for all strips, and keeps large strides out of the loops.
    """

    sum_dtype: str
    q: Buffer  # [strip, row, column]
    k: Buffer  # [key, column]
    v: Buffer

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.context = rows.context
        self.tiling = rows.tiling

    def load_queries(self, s: Expr) -> None:
        raise NotImplementedError

    def load_keys(self, tile: Tile) -> None:
        raise NotImplementedError

    def load_values(self, tile: Tile) -> None:
        raise NotImplementedError

    def nonfinite_values(self, tile: Tile) -> NonFiniteValues | None:
        """Returns the guard against a tile's NaN and infinite values, if V can hold any."""
        v = self.context.v
        if not v.element.has_nonfinite:
            return None
        return NonFiniteValues(
            lambda j, d: v.read_at(tile.offset(v, j) + d), tile.count, v.width, self.tiling.key_tile
        )

    def set_aside(self, nonfinite: NonFiniteValues) -> None:
        """Take the values that are not finite out of the tile."""
        raise NotImplementedError

    def add_back(
        self,
        nonfinite: NonFiniteValues,
        step: Step,
        logits: Buffer,
        weights: Buffer,
        accumulator: Accumulator,
    ) -> None:
        """Add the values that were set aside to the rows that see them."""
        visible = nonfinite.adding_back(
            step.strip, step.slot, step.count, lambda i, j: logits[i, j]
        )
        with visible as (i, j, d, value):
            weighted = accumulator.weighted[step.s, i, d]
            assign(weighted, weighted + weights[i, j] * value)

    def widen(self, entry: Expr) -> Expr:
        """Converts an entry of a tile to the dtype of the sums."""
        raise NotImplementedError

    def real_qk(self, total: Expr, s: Expr, i: Expr, j: Expr) -> Expr:
        """Returns the real product of a query and the tile's key j, given that of their entries."""
        return total

    def real_pv(self, weights: Buffer, slot: Expr, keys: Expr) -> Entry:
        """Multiply these weights by the values from `slot` on."""
        raise NotImplementedError

    def pv(self, weights: Buffer, slot: Expr, keys: Expr) -> Buffer:
        pv = ir.allocate("pv", (self.rows.strip, int(self.v.shape[1])), self.sum_dtype, "local")
        multiply(
            "pv",
            pv,
            keys,
            lambda i, j: self.widen(weights[i, j]),
            lambda d, j: self.widen(self.v[slot + j, d]),
        )
        return pv


class RealProducts(Products):
    """These products work on floats. With a dot instruction, the tiles keep their 16 bits."""

    def __init__(self, rows: Rows, sums_values: bool = False) -> None:
        """With `sums_values`, a product sums along the rows of V."""
        super().__init__(rows)
        context = self.context
        tiling = self.tiling
        self._sums_values = sums_values
        self.is_narrow = tiling.depth > 1
        self.sum_dtype = context.real
        self.element = context.element if self.is_narrow else ELEMENTS[context.real]
        storage = self.element.storage
        width = rounded_up(context.q.width, tiling.terms)
        columns = rounded_up(
            context.v.width, tiling.terms if sums_values else tiling.value_multiple
        )
        self.q = ir.allocate("q_tile", (*rows.shape, width), storage)
        keys = rounded_up(tiling.key_tile + tiling.spare_keys, tiling.depth)
        self.k = ir.allocate("k_tile", (keys, width), storage)
        self.v = ir.allocate("v_tile", (keys, columns), storage)

    def load_queries(self, s: Expr) -> None:
        q = self.context.q
        strip = self.rows.strip
        offsets = self.rows.offsets(q, s)
        if q.has_one_dtype:
            with block("load_q", strip, q.width) as (i, d):
                assign(
                    self.q[s, i, d], self._as_entry(q.data[offsets[i] + d], self.context.element)
                )
        else:
            staged = ir.allocate("q_rows", (strip, q.width), self.element.storage)
            with ir.each("row", strip) as i:
                row = self.context.query_row(offsets[i])
                with ir.row(q.width) as d:
                    assign(staged[i, d], self.element.narrow(row[d]))
            with block("load_q", strip, q.width) as (i, d):
                assign(self.q[s, i, d], staged[i, d])
        fill_up(self.q, strip, q.width, s)

    def load_keys(self, tile: Tile) -> None:
        k = self.context.k
        count = self.tiling.keys_to_load(tile.count)
        key = self._reader(tile, k, count)
        with ir.stage("keys"), block("load_k", count, k.width) as (j, d):
            assign(self.k[j, d], key(j, d))
        fill_up(self.k, count, k.width)

    def load_values(self, tile: Tile) -> None:
        v = self.context.v
        count = ir.round_up(tile.count, self.tiling.key_multiple)
        read = self._reader(tile, v, count)
        with ir.stage("values"), block("load_v", count, v.width) as (j, d):
            value = read(j, d)
            # Padding meets a weight of 0, which would turn an infinite value into NaN.
            assign(self.v[j, d], tirx.Select(j < tile.count, value, ir.like(value, 0)))
        if self._sums_values:
            fill_up(self.v, count, v.width)

    def set_aside(self, nonfinite: NonFiniteValues) -> None:
        nonfinite.search()
        with nonfinite.setting_aside() as (j, d):
            assign(self.v[j, d], 0)

    def widen(self, entry: Expr) -> Expr:
        return self.element.widen(entry)

    def real_pv(self, weights: Buffer, slot: Expr, keys: Expr) -> Entry:
        pv = self.pv(self.as_entries("round", weights, keys), slot, keys)
        return lambda i, d: pv[i, d]

    def as_entries(self, name: str, weights: Buffer, keys: Expr) -> Buffer:
        """Returns a step's weights as a product takes them. Any rounding is the block `name`."""
        if not self.is_narrow:
            return weights
        rounded = ir.allocate(
            "rounded", (self.rows.strip, self.tiling.key_tile), self.element.storage
        )
        with ir.stage("rounding"), block(name, self.rows.strip, keys) as (i, j):
            assign(rounded[i, j], self.element.narrow_weight(weights[i, j]))
        return rounded

    def _reader(self, tile: Tile, tensor: KVTensor, count: Expr) -> Entry:
        """Returns a function that gives the entry for a key and a column of K or V."""
        scales = tile.load_scales(tensor)
        if scales is not None and tensor.is_four_bits:
            unpacked = ir.allocate("unpacked", (self.k.shape[0], tensor.width), self.context.real)
            with ir.each("key", count) as j:
                levels = four_bits.each_level(tensor.data, tile.offset(tensor, j), tensor.width)
                with levels as (d, group, level):
                    assign(unpacked[j, d], level * scales[j * tensor.element.groups + group])
            return lambda j, d: unpacked[j, d]

        def read(j: Expr, d: Expr) -> Expr:
            entry = self._as_entry(tensor.data[tile.offset(tensor, j) + d], tensor.element)
            return entry if scales is None else entry * scales[j]

        return read

    def _as_entry(self, stored: Expr, element: Element) -> Expr:
        return stored if self.is_narrow else element.widen(stored)
