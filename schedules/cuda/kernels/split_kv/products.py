"""A split of split-KV on tensor cores.

A few rows cannot keep a block's warps busy, so teams of warps take keys of their own and merge at
the end. Within a team, each warp has 16 rows and a part of V's columns.

Beside 8-bit caches, a query and a weight are each the sum of two bfloat16, which keeps 16 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common import softmax
from tvm_attn.kernels.common.nonfinite import is_hidden
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.kernels.tir.operands import Operand
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import (
    QUAD,
    Fragment,
    along_rows,
    along_terms,
    exp,
    load_matrices,
    packed,
    row_of,
    weight_registers,
)
from tvm_attn.schedules.cuda.kernels.results import close_row
from tvm_attn.schedules.cuda.kernels.rows import OwnRows, Softmax
from tvm_attn.schedules.cuda.kernels.split_kv.split import Split
from tvm_attn.schedules.cuda.kernels.split_kv.tiles import Scales, Tiles
from tvm_attn.schedules.cuda.kernels.tiles import CHUNK, CHUNKS, Tile
from tvm_attn.schedules.cuda.space.limits import MMA_ROWS
from tvm_attn.schedules.cuda.space.split_kv import SplitLayout
from tvm_attn.schedules.cuda.threads import (
    LANE,
    THREAD,
    WARP,
    WARP_INDEX,
    either,
    forget_thread,
    from_lane,
    pipelined,
    ptx,
    registers,
    synchronize,
    u32,
    unrolled,
    wide,
)

_MOST_UNROLLED_LOADS = 16  # of queries
_LOADS_IN_A_PANEL = 4


class _OwnRows(OwnRows):
    def __init__(self, split: Split, first: Expr) -> None:
        self.first = first
        super().__init__(split, 1)

    def row(self, r: Expr) -> Expr:
        return self.first + row_of(LANE, r)


def attend(split: Split, layout: SplitLayout) -> None:
    """Attends to a split, and stores its partial results."""
    _Products(split, layout).attend()


class _Products:
    def __init__(self, split: Split, layout: SplitLayout) -> None:
        self.split = split
        self.layout = layout
        self.context = context = split.context
        self.kv = kv = Tiles(split, layout, layout.merged_bytes(context.spec))
        self.terms = 2 if kv.k.in_bytes else 1
        width = kv.k.chunks * kv.k.per_chunk
        self.q = Tile("q", layout.rows, width, kv.k.multiplied, self.terms)
        self.walk = split.walk(layout.teams * layout.key_tile)
        self._start_loads()
        self.own = _OwnRows(split, tirx.truncmod(kv.member, layout.row_warps) * MMA_ROWS)
        self.first_chunk = tirx.truncdiv(kv.member, layout.row_warps) * (2 * kv.v.loads)
        self.v_panels = (kv.v.first + self.first_chunk) >> 3  # before this warp's columns
        self.sums = Softmax(Fragment.of("weighted", 1, 2 * kv.v.loads * kv.v.per_chunk))

    def attend(self) -> None:
        split = self.split
        sums = self.sums
        kv = self.kv
        with kv.each_stage(self.walk) as (origin, stage):
            scales = self.scales.take(origin)
            x = Fragment.of("weights", 1, self.layout.key_tile)
            self._multiply(x, stage)
            if scales:
                Scales.apply(scales[0], x)
            is_cut = split.is_cut(origin, self.walk.size)
            split.pairs.make_logits(x, self.own.at(origin + kv.first_key), is_cut)
            if kv.v.tensor.element.has_nonfinite:
                with ir.when(bool(self.context.mask or self.context.score_mod) or is_cut):
                    self._set_aside_nonfinite(x, stage)
            sums.weigh(x)
            sums.rescale()
            if scales:
                Scales.apply(scales[1], x)
            self._add_weighted(x, stage)
        sums.gather()
        if self.layout.teams > 1:
            self._merge_teams()
        elif split.loop.can_finish:
            with either(split.is_final) as (final, partial):
                with final:
                    self._store_output()
                with partial:
                    self._store_partial()
        else:
            self._store_partial()

    def _start_loads(self) -> None:
        """Queries in the cache's dtype are copied. Others are converted while K is on its way."""
        context, kv = self.context, self.kv
        is_copied = False if kv.k.in_bytes else context.q.has_dtype(kv.k.dtype)
        if is_copied is not False:
            q = Operand(context.args, "q", [kv.k.dtype], context.q.width)
            with ir.when(is_copied):
                self._copy_queries(q)
        ptx("cp.async.commit_group")
        kv.fill(self.walk)
        self.scales = Scales(kv, self.walk)
        if is_copied is not True:
            with ir.when(is_copied is False or tirx.Not(is_copied)):
                self._convert_queries()
        ptx("cp.async.wait_group", self.layout.stages)
        synchronize()

    def _copy_queries(self, q: Operand) -> None:
        with tiles.each_row(self.q.rows, self.layout.threads) as row:
            place, exists = self.split.place(row)
            start = let("start", q.offset(*place))
            for chunk in tiles.each_chunk(self.q):
                first = q.data[start + wide(tirx.min(chunk * CHUNK, q.width - CHUNK))]
                is_real = tirx.all(exists, chunk * CHUNK < q.width)
                tiles.copy(self.q.address(0, row, chunk), first, is_real)

    def _convert_queries(self) -> None:
        """Beside bytes, a chunk holds every other one of 16 columns, as a word of K does."""
        q, tile = self.context.q, self.q
        chunks = 2 * tile.slices
        threads = self.layout.threads
        step = self.terms
        with ir.loop("pass", -(-tile.rows * chunks // threads)) as n:
            at = let("at", n.astype("int32") * threads + THREAD)
            row, chunk = tirx.truncdiv(at, chunks), tirx.truncmod(at, chunks)
            first = let("first", (chunk >> 1) * 16 + (chunk & 1) if step > 1 else chunk * CHUNK)
            values = registers("values", "float32", CHUNK)
            with unrolled(CHUNK) as m:
                assign(values[m], 0)
            with ir.when(tirx.all(wide(row) < self.split.count, first < q.width)):
                start = let("start", q.offset(*self.split.place(row)[0]) + wide(first))
                for element, data in q.cases():
                    with unrolled(CHUNK) as m:
                        assign(values[m], element.widen(data[start + wide(m * step)]))
            words = [self._rounded(values[m], values[m + 1]) for m in range(0, CHUNK, 2)]
            with ir.when(row < tile.rows):
                for term, own in enumerate(zip(*words, strict=True)):
                    ptx("st.shared.v4.b32", tile.address(term, row, chunk), *own)

    def _rounded(self, low: Expr, high: Expr) -> list[Expr]:
        """Returns a pair as the products take it: rounded, and beside bytes its remainder too."""
        word = packed(self.q.dtype, low, high)
        if self.terms == 1:
            return [word]
        taken = (tirx.reinterpret("float32", x) for x in (word << u32(16), word & u32(0xFFFF0000)))
        return [word, packed(self.q.dtype, *map(tirx.Sub, (low, high), taken))]

    def _multiply(self, x: Fragment, stage: Expr) -> None:
        k = self.kv.k
        slices = k.per_chunk // CHUNK  # of 16 terms, in one load
        x.clear()
        with _each_load(k.loads, slices * self.terms) as n:
            row, chunk = along_rows(LANE)
            queries = [
                [
                    load_matrices(
                        self.q.address(term, self.own.first + row, 2 * (n * slices + s) + chunk)
                    )
                    for term in range(self.terms)
                ]
                for s in range(slices)
            ]
            with unrolled(x.columns // 4) as m:
                row, chunk = along_terms(LANE)
                words = self.kv.load(stage, m * 16 + row, 0, 2 * n + chunk)
                for s, terms in enumerate(queries):
                    for half in range(2):
                        own = words[2 * half : 2 * half + 2]
                        keys = k.widen(own[s]) if k.in_bytes else own
                        for a in terms:
                            x.add_product(k.multiplied, 0, 2 * m + half, a, keys)

    def _add_weighted(self, x: Fragment, stage: Expr) -> None:
        v = self.kv.v
        with unrolled(x.columns // 4) as m:
            pairs = [self._rounded(x[r, 2 * c], x[r, 2 * c + 1]) for r, c in weight_registers(0, m)]
            with unrolled(v.loads) as n:
                words = self._values(stage, m, n)
                for half in range(2):
                    own = words[2 * half : 2 * half + 2]
                    factors = list(zip(*map(v.widen, own), strict=True)) if v.in_bytes else [own]
                    for a in zip(*pairs, strict=True):
                        for odd, values in enumerate(factors):
                            at = (2 * n + half) * len(factors) + odd
                            self.sums.weighted.add_product(v.multiplied, 0, at, a, values)

    def _values(self, stage: Expr, m: Expr, n: Expr) -> list[Expr]:
        row, chunk = along_rows(LANE)
        return self.kv.load(stage, m * 16 + row, self.v_panels, 2 * n + chunk, ".trans")

    def _column(self, c: Expr) -> Expr:
        return self.first_chunk * self.kv.v.per_chunk + self.kv.v.column(c)

    def _set_aside_nonfinite(self, logits: Fragment, stage: Expr) -> None:
        """Adds each NaN or infinite value to the rows that see it, and puts 0 in its place."""
        kv = self.kv
        v = self.kv.v
        weighted = self.sums.weighted
        found = ir.variable("found", "uint32")
        assign(found, 0)
        with unrolled(logits.columns // 4) as m, unrolled(v.loads) as n:
            for word in self._values(stage, m, n):
                assign(found, found | v.nonfinite(word))
        with ir.when(kv.any_has(found)):
            forget_thread()
            element = v.tensor.element
            stored = kv.view(element.storage)

            # Entry (r, c) has the bit 2c + r.
            assign(found, 0)
            with logits.each() as (r, c):
                assign(found, found | u32(is_hidden(logits[r, c])) << u32(2 * c + r))
            with ir.loop("key", self.layout.key_tile) as j:
                j = let("key", j.astype("int32"))
                bits = from_lane(let("bits", found), LANE & -QUAD | j >> 1 & 3)
                hidden = let("hidden", bits >> u32((j >> 3) * 4 + (j & 1) * 2))
                with unrolled(weighted.columns) as c:
                    chunk = tirx.truncdiv(c, v.per_chunk // QUAD)
                    first = kv.offset(stage, j, self.v_panels, chunk) >> v.item_bytes - 1
                    value = stored[wide(first + (v.column(c) & v.per_chunk - 1))]
                    value = let("value", element.widen(value))
                    with unrolled(weighted.rows) as r:
                        is_seen = (hidden >> u32(r) & u32(1)).equal(u32(0))
                        adds = tirx.all(is_seen, ir.is_nonfinite(value))
                        own = weighted[r, c]
                        assign(own, tirx.Select(adds, own + value, own))
            kv.meet()
            first = kv.offset(stage, 0, v.first // CHUNKS, 0)
            size = self.layout.team * WARP * v.item_bytes
            with ir.loop("pass", (v.stop - v.first) * 16 * self.layout.key_tile // size) as n:
                at = (
                    (first + n.astype("int32") * size >> v.item_bytes - 1) + kv.member * WARP + LANE
                )
                place = stored[wide(at)]
                with ir.when(ir.is_nonfinite(let("value", element.widen(place)))):
                    assign(place, 0)
            kv.meet()

    def _store_row(self, r: Expr, data: ir.Buffer, start: Expr) -> None:
        sums, v = self.sums, self.kv.v
        width = v.tensor.width
        with unrolled(sums.weighted.columns) as c:
            column = self._column(c)
            with ir.when(v.chunks == v.stored_chunks or column < width):
                assign(data[start + wide(column)], sums.weighted[r, c])
        with ir.when(self._column(0).equal(0)):
            assign(data[start + width], sums.row_max[r])
            assign(data[start + width + 1], sums.row_sum[r])

    def _store_partial(self) -> None:
        own = self.own
        with unrolled(own.count) as r, ir.when(own.exists(r)):
            self._store_row(r, self.split.partials.data, self.split.result(own.row(r)))

    def _store_output(self) -> None:
        context = self.context
        own = self.own
        sums = self.sums
        words = ir.memory(context.out.pointer, "uint32")
        with unrolled(own.count) as r, ir.when(own.exists(r)):
            normalizer = close_row(own, sums, r, stores_lse=self._column(0).equal(0))
            start = own.offset(context.out, r)
            with unrolled(sums.weighted.columns // 2) as c:
                pair = (softmax.output(sums.weighted[r, 2 * c + n], normalizer) for n in range(2))
                with ir.when(self._column(2 * c) < context.v.width):
                    word = packed(context.spec.dtype, *pair)
                    assign(words[start + wide(self._column(2 * c)) >> 1], word)

    def _merge_teams(self) -> None:
        """Merges the teams' online softmaxes where the tiles were, a warp for each row."""
        split = self.split
        own = self.own
        layout = self.layout
        width, stride = self.context.v.width, layout.merged_row(self.context.spec)
        parts, data = self.kv.view("float32"), split.partials.data
        synchronize()
        with unrolled(own.count) as r, ir.when(own.exists(r)):
            self._store_row(r, parts, wide((own.row(r) * layout.teams + self.kv.team) * stride))
        synchronize()
        warps = layout.threads // WARP
        with ir.loop("pass", ir.ceil_div(split.count - wide(WARP_INDEX), warps)) as n:
            row = let("row", n * warps + wide(WARP_INDEX))
            starts = [(row * layout.teams + team) * stride for team in range(layout.teams)]
            maxima = [let("part_max", parts[x + width]) for x in starts]
            row_max = let("row_max", functools.reduce(tirx.max, maxima))
            shares = [exp(x - row_max) for x in maxima]
            start = split.result(row)
            with unrolled(-(-(width + 2) // WARP)) as m:
                d = let("column", wide(m * WARP + LANE))
                with ir.when(d < width + 2):
                    terms = (parts[x + d] * y for x, y in zip(starts, shares, strict=True))
                    total = functools.reduce(tirx.Add, terms)
                    assign(data[start + d], tirx.Select(d.equal(width), row_max, total))


@contextmanager
def _each_load(count: int, of_queries: int) -> Iterator[Expr]:
    """Unrolls a long row only by panels. The compiler would start too many loads, and spill.

    Each of the `count` loads of K takes so many `of_queries`.
    """
    if count * of_queries <= _MOST_UNROLLED_LOADS or count % _LOADS_IN_A_PANEL:
        with unrolled(count) as n:
            yield n
        return
    depth = 3 if of_queries == 1 else 1
    panels = ir.index(count // _LOADS_IN_A_PANEL)
    with pipelined(panels, depth) as panel, unrolled(_LOADS_IN_A_PANEL) as n:
        yield panel.astype("int32") * _LOADS_IN_A_PANEL + n
