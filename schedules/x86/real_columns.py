"""The few-row loop's arithmetic on floats, which are widened in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.decode.operands import Stream
from tvm_attn.kernels.decode.step import FewRowStep
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import BFloat16
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign, let
from tvm_attn.schedules.x86.columns import Columns, Load
from tvm_attn.schedules.x86.vectors import RegisterTile, constant, splat, vector_of


class RealColumns(Columns):
    """A load gives one vector of real numbers, or two from bfloat16."""

    def __init__(self, tensor: KVTensor, most_lanes: int) -> None:
        element = tensor.element.in_a_tile
        lanes = min(most_lanes, 1 << tensor.width.bit_length() - 1)
        has_pairs = isinstance(element, BFloat16) and tensor.width % (2 * lanes) == 0
        self.vectors = 2 if has_pairs else 1
        super().__init__(tensor.width, element, lanes, self.vectors)

    def place_in_load(self, column: Expr) -> Expr:
        return (column & 1) * self.lanes + (column >> 1) if self.vectors == 2 else column

    def load(self, stream: Stream, j: Expr, load: Load) -> list[Expr]:
        lanes = self.lanes
        stored = self.read(stream, j, load)
        if self.vectors == 1:
            return [let("widened", self.element.widen(stored))]
        # A word holds two bfloat16, which a shift and a mask widen with no shuffle.
        real = vector_of(self.element.real, lanes)
        pairs = let("pairs", tirx.reinterpret(vector_of("uint32", lanes), stored))
        lower = pairs << constant(16, "uint32", lanes)
        upper = pairs & constant(0xFFFF0000, "uint32", lanes)
        return [let("widened", tirx.reinterpret(real, half)) for half in (lower, upper)]

    def only_fresh(self, vector: Expr) -> Expr:
        """Zeroes the columns of a last load that has moved back, if an earlier load had them."""
        repeated = constant(self.places - self.width, "int64", self.lanes)
        zeros = constant(0, self.element.real, self.lanes)
        return tirx.Select(ir.span(0, self.lanes) >= repeated, vector, zeros)


class RealKeys:
    sum_registers = 1

    def __init__(self, tensor: KVTensor, lanes: int, rows: tuple[int, int]) -> None:
        self._real = RealColumns(tensor, lanes)
        self.columns: Columns = self._real
        self.vectors = self._real.vectors
        self.sum_dtype = self.lane_dtype = tensor.element.real
        self._q = ir.allocate("q_rows", (*rows, self.columns.places), self.sum_dtype)

    def take_query(self, s: Expr, i: Expr, row: Buffer) -> None:
        self.columns.scatter(lambda d: row[d], self._q, s, i)

    def add(self, s: Expr, keys: Stream, loads: Sequence[Load], sums: RegisterTile) -> None:
        columns = self._real
        for load in loads:
            n = load.number
            loaded = [columns.load(keys, j, load) for j in range(sums.columns)]
            if isinstance(n, int) and (n + 1) * columns.size > columns.width:
                loaded = [[let("fresh", columns.only_fresh(x)) for x in own] for own in loaded]
            for m in range(self.vectors):
                place = ir.span((n * self.vectors + m) * columns.lanes, columns.lanes)
                for i in range(sums.rows):
                    q = let("q", self._q[s, i, place])
                    for j, vectors in enumerate(loaded):
                        assign(sums[i, j], sums[i, j] + vectors[m] * q)

    def by_lane(self, step: FewRowStep, i: Expr, j: Expr, sums: Expr) -> Expr:
        return sums

    def real(self, s: Expr, i: Expr, totals: Expr) -> Expr:
        return totals


class RealValues:
    keys = terms = 1

    def __init__(self, tensor: KVTensor, lanes: int) -> None:
        self._real = RealColumns(tensor, lanes)
        self.columns: Columns = self._real
        self.vectors = self._real.vectors
        self.sum_dtype = tensor.element.real

    def prepare(self, step: FewRowStep) -> None:
        pass

    def load(self, values: Stream, first: Expr, product: int, load: Load) -> list[Expr]:
        return self._real.load(values, first, load)

    def weight(self, step: FewRowStep, i: int, first: Expr, product: int) -> Expr:
        return splat(step.weights[i, first], self.columns.lanes)

    def added(self, sums: Expr, value: Expr, weight: Expr) -> Expr:
        return sums + value * weight

    def real(self, i: int, vector: int, sums: Expr) -> Expr:
        return sums
