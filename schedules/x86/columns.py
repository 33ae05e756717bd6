"""How the few-row loop reads a row of K or V into vectors."""

from __future__ import annotations

from tvm import DataType, tirx

from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import BFloat16
from tvm_attn.kernels.tir.ir import Buffer, Expr, let
from tvm_attn.schedules.x86.vectors import constant, lanes_from, vector_of


class Columns:
    """A row is read in `loads`, each of which gives `vectors` vectors of `lanes` real numbers.

    A last load that would pass the row's end moves back to end there. A column's *place* is its
    lane among all those vectors, taken in a row.
    """

    def __init__(self, tensor: KVTensor, most_lanes: int) -> None:
        self.width = tensor.width
        self.element = tensor.element
        self.lanes = min(most_lanes, 1 << self.width.bit_length() - 1)
        # A word holds two bfloat16, which a shift and a mask widen with no shuffle.
        has_pairs = isinstance(self.element, BFloat16) and self.width % (2 * self.lanes) == 0
        self.vectors = 2 if has_pairs else 1
        self.size = self.vectors * self.lanes
        self.load_bytes = self.size * DataType(self.element.storage).itemsize
        self.loads = -(-self.width // self.size)
        self.places = self.loads * self.size

    def place_of(self, column: Expr) -> Expr:
        if self.vectors == 2:
            within = column & (self.size - 1)
            return column - within + (within & 1) * self.lanes + (within >> 1)
        if self.places == self.width:
            return column
        is_early = column < self.places - self.size
        return tirx.Select(is_early, column, column + (self.places - self.width))

    def load(self, data: Buffer, start: Expr, n: Expr) -> list[Expr]:
        """Returns the vectors of load n, in the row at `start`."""
        first = n * self.size
        if self.places > self.width:
            first = tirx.min(ir.index(first), ir.index(self.width - self.size))
        stored = data[lanes_from(start + first, self.size)]
        lanes = self.lanes
        if self.vectors == 1:
            return [let("widened", self.element.widen(stored))]
        real = vector_of(self.element.real, lanes)
        pairs = let("pairs", tirx.reinterpret(vector_of("uint32", lanes), stored))
        lower = pairs << constant(16, "uint32", lanes)
        upper = pairs & constant(0xFFFF0000, "uint32", lanes)
        return [let("widened", tirx.reinterpret(real, half)) for half in (lower, upper)]

    def only_fresh(self, vector: Expr) -> Expr:
        """Zeroes the columns of a last load that has moved back, if an earlier load had them."""
        repeated = constant(self.places - self.width, "int64", self.lanes)
        zeros = constant(0, self.element.real, self.lanes)
        return tirx.Select(lanes_from(0, self.lanes) >= repeated, vector, zeros)
