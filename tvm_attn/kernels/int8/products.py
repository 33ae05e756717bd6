"""The tiles of q, k and v hold 8-bit levels here, whose products are exact in 32 bits.

An instruction that sums two terms takes 16-bit entries, which have room for a level less its zero
point. One that sums four takes unsigned bytes times signed ones. Those entries keep a zero point,
and the sums are corrected for it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tvm_attn.kernels.int8.levels import nearest
from tvm_attn.kernels.prefill.products import Products, rounded_up
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Entry, Expr, assign, block

Levels = Callable[[Expr], Expr]  # It gives a row's columns, as int32 less their zero point.
MIDDLE = 128  # This zero point lies in the middle of uint8.


class Zeros(NamedTuple):
    q: Expr
    k: Expr
    v: Expr


class IntegerProducts(Products):
    """These products work on integers. `zeros` are the levels' zero points in uint8."""

    sum_dtype = "int32"

    def __init__(self, rows: Rows, zeros: Zeros, sums_weights: bool = False) -> None:
        super().__init__(rows)
        context = self.context
        tiling = self.tiling
        self.in_bytes = tiling.depth == 4
        self.unsigned, self.signed = ("uint8", "int8") if self.in_bytes else ("int16", "int16")
        self.zeros = Zeros(q=0, k=0, v=0)
        if self.in_bytes:
            self.zeros = Zeros(zeros.q, zeros.k - MIDDLE, zeros.v - MIDDLE)
        self.value_columns = context.v.width
        if sums_weights and self.in_bytes:
            # A column of ones after the values makes p.v sum the weights, for V's correction.
            self.value_columns += 1
        keys = tiling.key_tile + tiling.spare_keys
        columns = self.value_columns
        self.q = ir.allocate(
            "q_tile",
            (*rows.shape, rounded_up(context.q.width, tiling.head_multiple)),
            self.unsigned,
        )
        self.k = ir.allocate(
            "k_tile", (keys, rounded_up(context.k.width, tiling.terms)), self.signed
        )
        self.v = ir.allocate(
            "v_tile", (tiling.key_tile, rounded_up(columns, tiling.value_multiple)), self.signed
        )
        self._q_excess = ir.allocate("q_excess", rows.shape, "int32")
        self._k_excess = ir.allocate("k_excess", (keys,), "int32")

    def query_levels(self, s: Expr, i: Expr) -> Levels:
        raise NotImplementedError

    def key_levels(self, tile: Tile, j: Expr) -> Levels:
        raise NotImplementedError

    def value_levels(self, tile: Tile, j: Expr) -> Levels:
        raise NotImplementedError

    def load_queries(self, s: Expr) -> None:
        strip = self.rows.strip
        zeros = self.zeros
        width = self.context.q.width
        staged = ir.allocate("q_rows", self.q.shape[1:], self.unsigned)
        with ir.each("row", strip) as i:
            self._fill(staged, i, width, self.query_levels(s, i), zeros.q)
        if self.in_bytes:  # The sums get their own loop, since loading a fresh store would stall.
            with ir.each("row", strip) as i:
                total = ir.summed(width, "int32", lambda d: self.widen(staged[i, d]))
                assign(self._q_excess[s, i], zeros.k * (total - zeros.q * width))
        with block("load_q", *staged.shape) as (i, d):
            assign(self.q[s, i, d], staged[i, d])

    def load_keys(self, tile: Tile) -> None:
        width = self.context.k.width
        count = self.tiling.keys_to_load(tile.count)
        with ir.stage("keys"), ir.each("key", count) as j:
            self._fill(self.k, j, width, self.key_levels(tile, j), self.zeros.k)
        if self.in_bytes:
            with ir.stage("key_totals"), ir.each("key", count) as j:
                total = ir.summed(width, "int32", lambda d: self.widen(self.k[j, d]))
                assign(self._k_excess[j], self.zeros.q * total)

    def load_values(self, tile: Tile) -> None:
        width = self.context.v.width
        count = ir.round_up(tile.count, self.tiling.key_multiple)
        with ir.stage("values"):
            staged = ir.allocate("v_rows", (self.tiling.key_tile, self.value_columns), self.signed)
            with ir.each("key", count) as j:
                self._fill(staged, j, width, self.value_levels(tile, j), self.zeros.v, filler=1)
            with block("load_v", count, self.value_columns) as (j, d):
                assign(self.v[j, d], staged[j, d])

    def widen(self, entry: Expr) -> Expr:
        return entry.astype("int32")

    def real_qk(self, total: Expr, s: Expr, i: Expr, j: Expr) -> Expr:
        """The result is in levels. At most 1024 terms of 255 * 255 fit in 27 bits."""
        if self.in_bytes:
            total = total - self._q_excess[s, i] - self._k_excess[j]
        return total.astype("float32")

    def rounded_pv(self, weight: Entry, slot: Expr, keys: Expr) -> Buffer:
        """Returns p.v, for weights from 0 to 255 that are first rounded to the nearest level."""
        rounded = ir.allocate("rounded", (self.rows.strip, self.tiling.key_tile), self.unsigned)
        with ir.stage("rounding"), block("round", self.rows.strip, keys) as (i, j):
            assign(rounded[i, j], nearest(weight(i, j)).astype(self.unsigned))
        return self.pv(rounded, slot, keys)

    def _fill(
        self, tile: Buffer, n: Expr, width: int, levels: Levels, zero: Expr, filler: int = 0
    ) -> None:
        with ir.row(width) as d:
            assign(tile[n, d], (levels(d) + zero).astype(tile.dtype))
        if spare := int(tile.shape[1]) - width:
            with ir.row(spare) as d:
                assign(tile[n, width + d], filler)
