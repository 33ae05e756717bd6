"""The tiled walk's products over a cache whose keys and values are both integers.

q and the weights are rounded to 16 bits, row by row. That costs far less than the cache's own
rounding, and an instruction then takes twice as many terms as it does floats.
"""

from __future__ import annotations

from tvm import tirx

from tvm_attn.kernels.common import four_bits
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.int8.levels import HIGHEST_WORD, nearest, round_row, scale_for
from tvm_attn.kernels.prefill.products import Products, fill_up, rounded_up
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.prefill.tiles import Tile
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Entry, Expr, assign, block, let, like

# In a tile, a 4-bit row has one scale. A step of its coarsest group is so many of the tile's.
_FINER = 32
_HIGHEST_ENTRY = four_bits.HIGHEST_LEVEL * _FINER


class CachedIntegerProducts(Products):
    sum_dtype = "int32"

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        context = self.context
        tiling = self.tiling
        assert tiling.key_tile * _HIGHEST_ENTRY * HIGHEST_WORD < 2**31
        keys = rounded_up(tiling.key_tile + tiling.spare_keys, tiling.depth)
        head = context.q.width
        columns = rounded_up(context.v.width, tiling.value_multiple)
        self.q = ir.allocate(
            "q_tile", (*rows.shape, rounded_up(head, tiling.head_multiple)), "int16"
        )
        self.k = ir.allocate("k_tile", (keys, rounded_up(head, tiling.terms)), "int16")
        self.v = ir.allocate("v_tile", (keys, columns), "int16")
        self._q_scales = ir.allocate("q_scales", rows.shape, context.real)
        self._k_scales = ir.allocate("k_scales", (keys,), context.real)
        self._v_scales = ir.allocate("v_scales", (keys,), context.real)

    def load_queries(self, s: Expr) -> None:
        q = self.context.q
        strip = self.rows.strip
        offsets = self.rows.offsets(q, s)
        staged = ir.allocate("q_rows", self.q.shape[1:], "int16")
        with ir.each("row", strip) as i:
            row = self.context.query_row(offsets[i])
            scale, level = round_row(row, q.width, _HIGHEST_ENTRY)
            assign(self._q_scales[s, i], scale)
            with ir.row(q.width) as d:
                assign(staged[i, d], level(d).astype("int16"))
        fill_up(staged, strip, q.width)
        with block("load_q", *staged.shape) as (i, d):
            assign(self.q[s, i, d], staged[i, d])

    def load_keys(self, tile: Tile) -> None:
        k = self.context.k
        count = self.tiling.keys_to_load(tile.count)
        with ir.stage("keys"):
            self._load(tile, k, count, self.k, self._k_scales)
        fill_up(self.k, count, k.width)

    def load_values(self, tile: Tile) -> None:
        v = self.context.v
        count = ir.round_up(tile.count, self.tiling.key_multiple)
        with ir.stage("values"):
            staged = ir.allocate("v_rows", (self.tiling.key_tile, v.width), "int16")
            self._load(tile, v, count, staged, self._v_scales)
            with block("load_v", count, v.width) as (j, d):
                assign(self.v[j, d], staged[j, d])

    def widen(self, entry: Expr) -> Expr:
        return entry.astype("int32")

    def real_qk(self, total: Expr, s: Expr, i: Expr, j: Expr) -> Expr:
        return total.astype("float32") * self._q_scales[s, i] * self._k_scales[j]

    def real_pv(self, weights: Buffer, slot: Expr, keys: Expr) -> Entry:
        strip = self.rows.strip
        inverse = ir.allocate("inverse", (strip,), "float32")
        step = ir.allocate("weight_step", (strip,), "float32")
        rounded = ir.allocate("rounded", (strip, self.tiling.key_tile), "int16")

        def share(i: Expr, j: Expr) -> Expr:
            return weights[i, j] * self._v_scales[slot + j]

        with ir.stage("weight_steps"):
            largest = ir.allocate("largest", (strip,), "float32", "local")
            with ir.row(strip) as i:
                assign(largest[i], 0)
            with ir.loop("key", keys) as j, ir.row(strip) as i:
                assign(largest[i], tirx.max(largest[i], share(i, j)))
            with ir.row(strip) as i:
                own_step, own_inverse = scale_for(largest[i], HIGHEST_WORD)
                assign(step[i], own_step)
                assign(inverse[i], own_inverse)
        with ir.stage("rounding"), block("round", strip, keys) as (i, j):
            assign(rounded[i, j], nearest(share(i, j) * inverse[i]).astype("int16"))
        pv = self.pv(rounded, slot, keys)
        return lambda i, d: pv[i, d].astype("float32") * step[i]

    def _load(
        self, tile: Tile, tensor: KVTensor, count: Expr, entries: Buffer, row_scales: Buffer
    ) -> None:
        scales = tile.load_scales(tensor)
        assert scales is not None
        groups = tensor.element.groups
        with ir.each("key", count) as j:
            start = let("start", tile.offset(tensor, j))
            if not tensor.is_four_bits:
                assign(row_scales[j], scales[j])
                with ir.row(tensor.width) as d:
                    assign(entries[j, d], tensor.data[start + d].astype("int16"))
                return
            coarsest = let("coarsest", tirx.max(*(scales[j * groups + g] for g in range(groups))))
            assign(row_scales[j], coarsest * like(coarsest, 1 / _FINER))
            gains = ir.allocate("gains", (groups,), "float32")
            with ir.row(groups) as g:
                assign(gains[g], scales[j * groups + g] / coarsest * like(coarsest, _FINER))
            with four_bits.each_level(tensor.data, start, tensor.width) as (d, group, level):
                assign(entries[j, d], nearest(level * gains[group]).astype("int16"))
