"""The few-row loop's arithmetic on int8 and on 4 bits, in integer products.

An instruction multiplies 16-bit words and adds neighbours. In q.k those are two columns. In p.v
they are two keys, whose rows are zipped for it. Against 4-bit keys, q is rounded to bytes, of which
an instruction takes twice as many: the rotation has left it no outliers.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvm_attn.kernels.common import four_bits
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.decode.operands import Stream
from tvm_attn.kernels.decode.step import FewRowStep
from tvm_attn.kernels.int8.levels import HIGHEST_WORD, nearest, round_row, scale_for
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.schedules.x86.columns import Columns, Load
from tvm_attn.schedules.x86.dots import add_small_bytes, add_words
from tvm_attn.schedules.x86.vectors import (
    RegisterTile,
    as_vector,
    constant,
    shuffled,
    splat,
    vector_of,
)
from tvm_attn.spec import INT4_GROUPS, INT4_MULTIPLE, KernelSpec

FEWEST_COLUMNS = 8  # A narrower row fills no vector of words.
_IN_A_BLOCK = 8  # So many words fill 128 bits, within which zipping is cheapest.
_HIGHEST_BYTE = 127
_LOADS_TOGETHER = 2  # The products of so many loads of nibbles are first summed in 16 bits.


def _words(stored: Expr) -> Expr:
    return let("words", stored.astype(vector_of("int16", stored.ty.dtype.lanes)))


def _in_turn(of_groups: Expr, lanes: int) -> Expr:
    """Repeats a vector with an entry for each group, so that each lane has its group's."""
    return shuffled([of_groups] * (lanes // INT4_GROUPS), range(lanes))


class ByteKeys:
    sum_dtype = lane_dtype = "int32"
    vectors = 2  # One is for the product.
    sum_registers = 1

    def __init__(self, spec: KernelSpec, k: KVTensor, lanes: int, rows: tuple[int, int]) -> None:
        self.spec = spec
        self.columns = Columns(k.width, k.element, lanes, in_a_lane=2)
        self._q = ir.allocate("q_rows", (*rows, self.columns.places), "int16")
        self._scales = ir.allocate("q_scales", rows, "float32")

    def take_query(self, s: Expr, i: Expr, row: Buffer) -> None:
        scale, level = round_row(row, self.columns.width, highest_factor=128)
        assign(self._scales[s, i], scale)
        self.columns.scatter(lambda d: level(d).astype("int16"), self._q, s, i)

    def add(self, s: Expr, keys: Stream, loads: Sequence[Load], sums: RegisterTile) -> None:
        columns = self.columns
        for load in loads:
            n = load.number
            loaded = [_words(columns.read(keys, j, load)) for j in range(sums.columns)]
            for i in range(sums.rows):
                q = let("q", self._q[s, i, ir.span(n * columns.size, columns.size)])
                for j, key in enumerate(loaded):
                    assign(sums[i, j], add_words(self.spec, sums[i, j], key, q))

    def by_lane(self, step: FewRowStep, i: Expr, j: Expr, sums: Expr) -> Expr:
        return sums

    def real(self, s: Expr, i: Expr, totals: Expr) -> Expr:
        lanes = totals.ty.dtype.lanes
        return totals.astype(vector_of("float32", lanes)) * splat(self._scales[s, i], lanes)


class _NibbleKeyColumns(Columns):
    """A load gives the bytes' low halves, which are the even columns, and then the high ones."""

    def place_in_load(self, column: Expr) -> Expr:
        return (column & 1) * (self.size // 2) + (column >> 1)


class NibbleKeys:
    """A query has the same groups as the keys, each with a scale of its own."""

    sum_dtype = "int32"
    lane_dtype = "float32"
    vectors = 4
    sum_registers = 2

    def __init__(self, spec: KernelSpec, k: KVTensor, lanes: int, rows: tuple[int, int]) -> None:
        self.spec = spec
        self.columns: Columns = _NibbleKeyColumns(k.width, k.element, lanes, four_bits.IN_A_WORD)
        self._q = ir.allocate("q_rows", (*rows, self.columns.places), "int8")
        self._scales = ir.allocate("q_scales", (*rows, self.columns.lanes), "float32")
        # This is what a lane's product would be if all nibbles stood for 0.
        self._excess = ir.allocate("q_excess", (*rows, self.columns.lanes), "float32")

    def take_query(self, s: Expr, i: Expr, row: Buffer) -> None:
        columns = self.columns
        lanes = columns.lanes
        whole = ir.span(0, lanes)
        largest = four_bits.largest_of_groups(row, columns.width)
        rounds = columns.width // INT4_MULTIPLE
        scales = ir.allocate("of_groups", (INT4_GROUPS,), "float32")
        with ir.loop("group", INT4_GROUPS) as g:
            scale, inverse = scale_for(largest[g], _HIGHEST_BYTE)
            assign(scales[g], scale)
            with ir.loop("round", rounds) as n, ir.row(four_bits.IN_A_WORD) as d:
                column = row[(n * INT4_GROUPS + g) * four_bits.IN_A_WORD + d]
                assign(column, column * inverse)
        assign(self._scales[s, i, whole], _in_turn(scales[ir.span(0, INT4_GROUPS)], lanes))
        columns.scatter(lambda d: nearest(row[d]).astype("int8"), self._q, s, i)

        total = ir.allocate("q_total", (lanes,), "int32", "local")[whole]
        assign(total, constant(0, "int32", lanes))
        ones = constant(1, "uint8", 4 * lanes)
        with ir.loop("load", columns.loads) as n:
            terms = [(ones, q) for q in self._query(s, i, n)]
            assign(total, add_small_bytes(self.spec, total, terms))
        middle = constant(four_bits.MIDDLE, "float32", lanes)
        excess = total.astype(middle.ty.dtype) * middle * self._scales[s, i, whole]
        assign(self._excess[s, i, whole], excess)

    def add(self, s: Expr, keys: Stream, loads: Sequence[Load], sums: RegisterTile) -> None:
        for first in range(0, len(loads), _LOADS_TOGETHER):
            together = loads[first : first + _LOADS_TOGETHER]
            for j in range(sums.columns):
                halves = [x for load in together for x in self._nibbles(keys, j, load)]
                for i in range(sums.rows):
                    queries = [x for load in together for x in self._query(s, i, load.number)]
                    terms = list(zip(halves, queries, strict=True))
                    assign(sums[i, j], add_small_bytes(self.spec, sums[i, j], terms))

    def by_lane(self, step: FewRowStep, i: Expr, j: Expr, sums: Expr) -> Expr:
        lanes = self.columns.lanes
        assert step.tile.k_scales is not None
        scales = _in_turn(step.tile.k_scales[ir.span(j * INT4_GROUPS, INT4_GROUPS)], lanes)
        own = step.s, i, ir.span(0, lanes)
        real = sums.astype(vector_of("float32", lanes))
        return (real * self._scales[own] - self._excess[own]) * scales

    def real(self, s: Expr, i: Expr, totals: Expr) -> Expr:
        return totals

    def _nibbles(self, keys: Stream, j: int, load: Load) -> list[Expr]:
        lanes = self.columns.lanes
        words = let("words", as_vector("uint32", self.columns.read(keys, j, load)))
        low = constant(0x0F0F0F0F, "uint32", lanes)
        return [let("nibbles", x & low) for x in (words, words >> constant(4, "uint32", lanes))]

    def _query(self, s: Expr, i: Expr, n: Expr) -> list[Expr]:
        half = self.columns.size // 2
        return [self._q[s, i, ir.span((2 * n + m) * half, half)] for m in range(2)]


class _IntegerValues:
    """Each step rounds a row's weights, times V's scales, to 16 bits of the largest of them."""

    sum_dtype = "int32"
    terms = 2
    _steps: Buffer

    def __init__(self, spec: KernelSpec, columns: Columns) -> None:
        self.spec = spec
        self.columns = columns

    def added(self, sums: Expr, value: Expr, weight: Expr) -> Expr:
        return add_words(self.spec, sums, value, weight)

    def _find_steps(self, step: FewRowStep, largest: Buffer) -> Buffer:
        """Keep each row's step, and return their inverses."""
        strip = step.shape[0]
        self._steps = ir.allocate("weight_steps", (strip,), "float32")
        inverses = ir.allocate("inverses", (strip,), "float32")
        with ir.row(strip) as i:
            scale, inverse = scale_for(largest[i], HIGHEST_WORD)
            assign(self._steps[i], scale)
            assign(inverses[i], inverse)
        return inverses

    def _in_steps(self, i: int, sums: Expr, unit: float = 1) -> Expr:
        lanes = self.columns.lanes
        step = self._steps[i] * tirx.const(unit, "float32")
        return sums.astype(vector_of("float32", lanes)) * splat(step, lanes)


class _ZippedColumns(Columns):
    """A load gives the lower half of each block of words, and then the upper ones."""

    def place_in_load(self, column: Expr) -> Expr:
        return ((column >> 2) & 1) * self.lanes + (column >> 3) * 4 + (column & 3)


class ByteValues(_IntegerValues):
    keys = vectors = 2
    _rounded: Buffer

    def __init__(self, spec: KernelSpec, v: KVTensor, lanes: int) -> None:
        super().__init__(spec, _ZippedColumns(v.width, v.element, lanes, in_a_lane=2))

    def prepare(self, step: FewRowStep) -> None:
        lanes = step.products.lanes
        strip, keys = step.shape
        largest = step.over_keys(lambda i: 0, tirx.max, lambda i, j: step.weights[i, j])
        inverses = self._find_steps(step, largest)
        self._rounded = ir.allocate("rounded", (strip, keys // 2), "int32")
        with ir.loop("row", step.height) as i, ir.loop("vector", step.vectors) as n:
            scaled = step.weights[i, ir.span(n * lanes, lanes)] * splat(inverses[i], lanes)
            words = nearest(scaled).astype(vector_of("int16", lanes))
            pairs = ir.span(n * (lanes // 2), lanes // 2)
            assign(self._rounded[i, pairs], as_vector("int32", words))

    def load(self, values: Stream, first: Expr, product: int, load: Load) -> list[Expr]:
        columns = self.columns
        rows = [_words(columns.read(values, first + m, load)) for m in range(2)]
        half = _IN_A_BLOCK // 2
        lower = [
            key * columns.size + block + column
            for block in range(0, columns.size, _IN_A_BLOCK)
            for column in range(half)
            for key in range(2)
        ]
        return [shuffled(rows, [x + skipped for x in lower]) for skipped in (0, half)]

    def weight(self, step: FewRowStep, i: int, first: Expr, product: int) -> Expr:
        return splat(self._rounded[i, ir.quotient(first, 2)], self.columns.lanes)

    def real(self, i: int, vector: int, sums: Expr) -> Expr:
        return self._in_steps(i, sums)


class _NibbleValueColumns(Columns):
    """A load gives a vector for each of a word's nibbles."""

    def place_in_load(self, column: Expr) -> Expr:
        return (column & (four_bits.IN_A_WORD - 1)) * self.lanes + (column >> 3)


class NibbleValues(_IntegerValues):
    """A vector of weights times scales covers a few keys. Each is zipped with one of the next."""

    vectors = four_bits.IN_A_WORD
    _rounded: Buffer
    _excess: Buffer

    def __init__(self, spec: KernelSpec, v: KVTensor, lanes: int) -> None:
        super().__init__(spec, _NibbleValueColumns(v.width, v.element, lanes, four_bits.IN_A_WORD))
        self._in_a_vector = lanes // INT4_GROUPS
        self.keys = 2 * self._in_a_vector

    def prepare(self, step: FewRowStep) -> None:
        lanes = step.products.lanes
        strip, keys = step.shape
        shares = ir.allocate("shares", (strip, keys * INT4_GROUPS), "float32")
        inverses = self._find_steps(step, self._share_out(step, shares))
        self._rounded = ir.allocate("rounded", (strip, keys * INT4_GROUPS // 2), "int32")
        with ir.loop("row", step.height) as i, ir.loop("pair", step.vectors * 2) as n:
            inverse = splat(inverses[i], lanes)
            words = [
                nearest(shares[i, ir.span((2 * n + m) * lanes, lanes)] * inverse) for m in range(2)
            ]
            assign(self._rounded[i, ir.span(n * lanes, lanes)], _low_halves(*words))

    def load(self, values: Stream, first: Expr, product: int, load: Load) -> list[Expr]:
        """A byte's high nibble stays where it is, and so counts 16 times."""
        lanes = self.columns.lanes
        keys = first + product, first + product + self._in_a_vector
        x, y = (let("words", as_vector("int32", self.columns.read(values, j, load))) for j in keys)
        vectors = []
        for zipped in _low_halves(x, y), _high_halves(x, y):
            for byte in zipped, zipped >> constant(8, "int32", lanes):
                masks = (constant(mask, "int32", lanes) for mask in (0x000F000F, 0x00F000F0))
                vectors += [let("nibbles", byte & mask) for mask in masks]
        return vectors

    def weight(self, step: FewRowStep, i: int, first: Expr, product: int) -> Expr:
        pair = ir.span((ir.quotient(first, 2) + product) * INT4_GROUPS, INT4_GROUPS)
        return _in_turn(self._rounded[i, pair], self.columns.lanes)

    def real(self, i: int, vector: int, sums: Expr) -> Expr:
        excess = _in_turn(self._excess[i, ir.span(0, INT4_GROUPS)], self.columns.lanes)
        return self._in_steps(i, sums, 1 / 16 if vector % 2 else 1) - excess

    def _share_out(self, step: FewRowStep, shares: Buffer) -> Buffer:
        """Fill in each weight times each of its key's scales, and return each row's largest."""
        lanes = step.products.lanes
        strip = step.shape[0]
        keys = self._in_a_vector
        scales = step.tile.v_scales
        assert scales is not None
        whole = ir.span(0, lanes)
        by_lane = ir.allocate("by_lane", (strip, lanes), "float32")
        total, peak = (
            ir.allocate(x, (lanes,), "float32", "local")[whole] for x in ("total", "peak")
        )
        # This is what a group's sums would be if all nibbles stood for 0.
        self._excess = ir.allocate("excess", (strip, INT4_GROUPS), "float32")
        with ir.loop("row", strip) as i:
            assign(by_lane[i, whole], constant(0, "float32", lanes))
        with ir.loop("row", step.height) as i:
            for running in total, peak:
                assign(running, constant(0, "float32", lanes))
            with ir.loop("vector", step.vectors) as n:
                weights = let("weights", step.weights[i, ir.span(n * lanes, lanes)])
                own = []
                for m in range(INT4_GROUPS):
                    spread = shuffled(
                        [weights], [m * keys + x // INT4_GROUPS for x in range(lanes)]
                    )
                    place = ir.span((n * INT4_GROUPS + m) * lanes, lanes)
                    own.append(let("share", spread * scales[place]))
                    assign(shares[i, place], own[-1])
                assign(total, total + ((own[0] + own[1]) + (own[2] + own[3])))
                assign(peak, tirx.max(peak, tirx.max(tirx.max(*own[:2]), tirx.max(*own[2:]))))
            assign(by_lane[i, whole], peak)
            starts = range(0, lanes, INT4_GROUPS)
            first, *rest = (shuffled([total], [*range(x, x + INT4_GROUPS)]) for x in starts)
            middle = constant(four_bits.MIDDLE, "float32", INT4_GROUPS)
            assign(self._excess[i, ir.span(0, INT4_GROUPS)], sum(rest, first) * middle)
        largest = ir.allocate("largest", (strip,), "float32", "local")
        step.products.across_lanes(by_lane, largest, tirx.max)
        return largest


def _low_halves(x: Expr, y: Expr) -> Expr:
    """Returns words of x's low half, with y's low half above it."""
    return _blended(x, y << constant(16, "int32", y.ty.dtype.lanes))


def _high_halves(x: Expr, y: Expr) -> Expr:
    return _blended(x >> constant(16, "int32", x.ty.dtype.lanes), y)


def _blended(low: Expr, high: Expr) -> Expr:
    halves = [as_vector("int16", x) for x in (low, high)]
    count = halves[0].ty.dtype.lanes
    return as_vector("int32", shuffled(halves, [n + n % 2 * count for n in range(count)]))
