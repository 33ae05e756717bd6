"""The tiles of q, k and v as 8-bit steps, whose products are exact in 32 bits.

An instruction that sums two terms takes 16-bit entries, which have room for a step less its zero
point. One that sums four takes unsigned bytes times signed ones: those entries keep a zero point,
and the sums are corrected for it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.prefill.products import Products, whole
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Entry, Expr, assign, block

Steps = Callable[[Expr], Expr]  # a row's columns, as int32 less their zero point
MIDDLE = 128


class Zeros(NamedTuple):
    q: Expr
    k: Expr
    v: Expr


class IntegerProducts(Products):
    """`zeros` are the zero points that the steps would have in uint8."""

    sum_dtype = "int32"

    def __init__(self, rows: Rows, zeros: Zeros, sums_weights: bool = False) -> None:
        super().__init__(rows)
        context, tiling = self.context, self.tiling
        self.in_bytes = tiling.depth == 4
        self.unsigned, self.signed = ("uint8", "int8") if self.in_bytes else ("int16", "int16")
        self.zeros = Zeros(0, 0, 0)
        if self.in_bytes:
            self.zeros = Zeros(zeros.q, zeros.k - MIDDLE, zeros.v - MIDDLE)
        # A column of ones after the values makes p.v sum the weights, for V's correction.
        self.value_columns = context.v.width + (sums_weights and self.in_bytes)
        keys, columns = tiling.key_tile + tiling.spare_keys, self.value_columns
        self.q = ir.allocate(
            "q_tile", (*rows.shape, whole(context.q.width, tiling.head_multiple)), self.unsigned
        )
        self.k = ir.allocate("k_tile", (keys, whole(context.k.width, tiling.terms)), self.signed)
        self.v = ir.allocate(
            "v_tile", (tiling.key_tile, whole(columns, tiling.value_multiple)), self.signed
        )
        self._q_excess = ir.allocate("q_excess", rows.shape, "int32")
        self._k_excess = ir.allocate("k_excess", (keys,), "int32")

    def query_steps(self, s: Expr, i: Expr) -> Steps:
        raise NotImplementedError

    def key_steps(self, tile: Tile, j: Expr) -> Steps:
        raise NotImplementedError

    def value_steps(self, tile: Tile, j: Expr) -> Steps:
        raise NotImplementedError

    def load_queries(self, s: Expr) -> None:
        strip, zeros, width = self.rows.strip, self.zeros, self.context.q.width
        staged = ir.allocate("q_rows", self.q.shape[1:], self.unsigned)
        with ir.each("row", strip) as i:
            self._fill(staged, i, width, self.query_steps(s, i), zeros.q)
        if self.in_bytes:  # in a loop of its own: a load of what was just stored would stall
            with ir.each("row", strip) as i:
                total = ir.summed(width, "int32", lambda d: self.widen(staged[i, d]))
                assign(self._q_excess[s, i], zeros.k * (total - zeros.q * width))
        with block("load_q", *staged.shape) as (i, d):
            assign(self.q[s, i, d], staged[i, d])

    def load_keys(self, tile: Tile) -> None:
        width, count = self.context.k.width, self.tiling.keys_to_load(tile.count)
        with ir.stage("keys"), ir.each("key", count) as j:
            self._fill(self.k, j, width, self.key_steps(tile, j), self.zeros.k)
        if self.in_bytes:
            with ir.stage("key_totals"), ir.each("key", count) as j:
                total = ir.summed(width, "int32", lambda d: self.widen(self.k[j, d]))
                assign(self._k_excess[j], self.zeros.q * total)

    def load_values(self, tile: Tile) -> None:
        width, count = self.context.v.width, ir.round_up(tile.count, self.tiling.key_multiple)
        with ir.stage("values"):
            staged = ir.allocate("v_rows", (self.tiling.key_tile, self.value_columns), self.signed)
            with ir.each("key", count) as j:
                self._fill(staged, j, width, self.value_steps(tile, j), self.zeros.v, filler=1)
            with block("load_v", count, self.value_columns) as (j, d):
                assign(self.v[j, d], staged[j, d])

    def widen(self, entry: Expr) -> Expr:
        return entry.astype("int32")

    def real_qk(self, total: Expr, s: Expr, i: Expr, j: Expr) -> Expr:
        """In steps. At most 1024 terms of 255 * 255 fit in 27 bits."""
        if self.in_bytes:
            total = total - self._q_excess[s, i] - self._k_excess[j]
        return total.astype("float32")

    def rounded_pv(self, weight: Entry, slot: Expr, keys: Expr) -> Buffer:
        """p.v, for weights from 0 to 255 that are first rounded to even."""
        rounded = ir.allocate("rounded", (self.rows.strip, self.tiling.key_tile), self.unsigned)
        with ir.stage("rounding"), block("round", self.rows.strip, keys) as (i, j):
            assign(rounded[i, j], nearest(weight(i, j)).astype(self.unsigned))
        return self.pv(rounded, slot, keys)

    def _fill(
        self, tile: Buffer, n: Expr, width: int, steps: Steps, zero: Expr, filler: int = 0
    ) -> None:
        with ir.row(width) as d:
            assign(tile[n, d], (steps(d) + zero).astype(tile.dtype))
        if spare := int(tile.shape[1]) - width:
            with ir.row(spare) as d:
                assign(tile[n, width + d], filler)


def nearest(value: Expr) -> Expr:
    """An int32 whose low 16 bits are a float32, rounded to even."""
    return tirx.reinterpret("int32", value + ir.like(value, 1.5 * 2**23))
