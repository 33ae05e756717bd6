"""How the few-row loop reads a row of K or V, and what it asks of each format's arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tvm import DataType, tirx

from tvm_attn.kernels.decode.operands import Stream
from tvm_attn.kernels.decode.step import FewRowStep
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import Element
from tvm_attn.kernels.tir.ir import Buffer, Expr, assign
from tvm_attn.schedules.x86.vectors import RegisterTile, pinned, shuffled


class Load(NamedTuple):
    """This is one of a row's loads, which comes a constant number `later` than a pass's first."""

    first: Expr
    later: int = 0

    @property
    def number(self) -> Expr:
        return self.first + self.later


class Columns:
    """A row is read in `loads` of `size` columns, each of which fills `in_a_lane` times `lanes`.

    A last load that would pass the row's end moves back to end there. A column's *place* is where
    it comes to lie among the columns of all loads, taken in a row.
    """

    def __init__(self, width: int, element: Element, most_lanes: int, in_a_lane: int) -> None:
        self.width = width
        self.element = element
        self.lanes = min(most_lanes, 1 << (self.width // in_a_lane).bit_length() - 1)
        self.size = in_a_lane * self.lanes
        self._stored = self.size // element.columns
        self.load_bytes = self._stored * DataType(element.storage).itemsize
        self.loads = -(-self.width // self.size)
        self.places = self.loads * self.size

    def place_of(self, column: Expr) -> Expr:
        if self.places > self.width:
            is_early = column < self.places - self.size
            column = tirx.Select(is_early, column, column + (self.places - self.width))
        within = column & (self.size - 1)
        return column - within + self.place_in_load(within)

    def place_in_load(self, column: Expr) -> Expr:
        return column

    def scatter(self, column: Callable[[Expr], Expr], target: Buffer, *row: Expr) -> None:
        """Put each column into its place in a row of `target`, and zeros into the other places."""
        early = self.width if self.places == self.width else self.places - self.size
        late = self.width - early
        with ir.row(early) as d:
            assign(target[*row, d], column(d))
        if late:
            with ir.row(self.size) as n:
                assign(target[*row, early + n], 0)
            with ir.row(late) as n:
                assign(target[*row, self.places - late + n], column(early + n))
        order = sorted(range(self.size), key=self.place_in_load)
        if order != sorted(order):
            with ir.loop("load", self.loads) as n:
                own = target[*row, ir.span(n * self.size, self.size)]
                assign(own, shuffled([pinned(own)], order))

    def gather(self, source: Buffer, *row: Expr) -> Buffer:
        """Returns the columns of a row of places, in their own order."""
        columns = ir.allocate("columns", (self.width,), source.dtype)
        order = [self.place_in_load(n) for n in range(self.size)]
        with ir.loop("load", self.loads) as n:
            first = tirx.min(n * self.size, ir.index(self.width - self.size))
            own = source[*row, ir.span(n * self.size, self.size)]
            if order != sorted(order):
                own = shuffled([pinned(own)], order)
            assign(columns[ir.span(first, self.size)], own)
        return columns

    def read(self, stream: Stream, j: Expr, load: Load) -> Expr:
        """Returns a load of row j, as it is stored."""
        stored = self._stored
        if self.places == self.width:
            return stream.row(j, load.first * stored)[ir.span(load.later * stored, stored)]
        last = ir.index(self.width // self.element.columns - stored)
        return stream.row(j, tirx.min(ir.index(load.number * stored), last))[ir.span(0, stored)]


class Keys(Protocol):
    """This holds a task's queries, and multiplies them by keys of one format."""

    columns: Columns
    sum_dtype: str
    lane_dtype: str  # `by_lane` gives this.
    vectors: int  # A load takes so many registers,
    sum_registers: int  # and a sum so many, while it is made.

    def take_query(self, s: Expr, i: Expr, row: Buffer) -> None:
        """Keep this as row i of strip s. It may be overwritten."""

    def add(self, s: Expr, keys: Stream, loads: Sequence[Load], sums: RegisterTile) -> None:
        """Add the products of these loads of the stream's first keys to sums by row and key."""

    def by_lane(self, step: FewRowStep, i: Expr, j: Expr, sums: Expr) -> Expr:
        """Returns a vector whose lanes add up to the product of row i and key j."""

    def real(self, s: Expr, i: Expr, totals: Expr) -> Expr:
        """Turns a vector of a row's added lanes into real products."""


class Values(Protocol):
    """This multiplies a step's weights by values of one format."""

    columns: Columns
    sum_dtype: str
    vectors: int  # A load gives so many vectors of sums.
    keys: int  # A pass takes a multiple of so many keys at a time,
    terms: int  # and one product takes so many.

    def prepare(self, step: FewRowStep) -> None:
        """Bring the step's weights into the form that `weight` reads."""

    def load(self, values: Stream, first: Expr, product: int, load: Load) -> list[Expr]:
        """Returns the vectors of a load, for a product among the `keys` from `first` on."""

    def weight(self, step: FewRowStep, i: int, first: Expr, product: int) -> Expr: ...

    def added(self, sums: Expr, value: Expr, weight: Expr) -> Expr: ...

    def real(self, i: int, vector: int, sums: Expr) -> Expr:
        """Turns the sums of row i, and of this vector of a load, into real numbers."""
