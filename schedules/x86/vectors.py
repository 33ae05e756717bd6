"""Whole vectors as values, for the products that are written by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import DataType, tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, let


def vector_of(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def splat(value: Expr, lanes: int) -> Expr:
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def constant(value: float, dtype: str, lanes: int) -> Expr:
    return splat(tirx.const(value, dtype), lanes)


def as_vector(dtype: str, vector: Expr) -> Expr:
    """Returns the same bits as a vector of this dtype."""
    bits = vector.ty.dtype.bits * vector.ty.dtype.lanes
    return tirx.reinterpret(vector_of(dtype, bits // DataType(dtype).bits), vector)


def shuffled(vectors: Sequence[Expr], order: Sequence[int]) -> Expr:
    """Returns these lanes of the vectors, taken in a row."""
    return let("shuffled", tirx.Shuffle([let("vector", x) for x in vectors], list(order)))


@contextmanager
def unrolled(extent: int) -> Iterator[Expr]:
    with T.unroll(ir.index(0), ir.index(extent)) as counter:
        yield counter


def keep_order() -> None:
    """LLVM moves no load or store across this. It would otherwise hoist more loads out of a loop
    than there are registers, and take two views of one memory to be apart."""
    T.evaluate(tirx.call_extern("int32", "tvm_attn_keep_loads"))


class RegisterTile:
    """A register tile holds vectors of sums, by row and column, which start at 0."""

    def __init__(self, rows: int, columns: int, lanes: int, dtype: str) -> None:
        self.rows = rows
        self.columns = columns
        self.lanes = lanes
        self._sums = ir.allocate("sums", (rows * columns * lanes,), dtype, "local")
        with unrolled(rows * columns) as n:
            ir.assign(self._sums[ir.span(n * lanes, lanes)], constant(0, dtype, lanes))

    def __getitem__(self, place: tuple[Expr, Expr]) -> Expr:
        row, column = place
        return self._sums[ir.span((row * self.columns + column) * self.lanes, self.lanes)]


def fold(vectors: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> list[Expr]:
    """Combine the lanes of each vector. Lane n of the results, taken in a row, is vector n's.

    Two vectors become one of half results, until each lane is a whole one. Lanes first meet within
    128 bits, where shuffles are cheapest.
    """
    kind = vectors[0].ty.dtype
    lanes = kind.lanes
    block = min(kind.lanes, 128 // kind.bits)

    def halved(a: Expr, b: Expr, unit: int, span: int) -> Expr:
        """In each span, interleave units of the lower halves of a and b, and of the upper ones."""
        lower = [
            which * lanes + run + start + lane
            for run in range(0, lanes, span)
            for start in range(0, span // 2, unit)
            for which in (0, 1)
            for lane in range(unit)
        ]
        upper = [n + span // 2 for n in lower]
        return let("halved", combine(tirx.Shuffle([a, b], lower), tirx.Shuffle([a, b], upper)))

    used = min(len(vectors), lanes)
    vectors = [pinned(x) for x in vectors]
    for unit in (2**n for n in range(lanes.bit_length() - 1)):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [halved(a, b, unit, block if unit < block else lanes) for a, b in pairs]
    return [x if used == lanes else tirx.Shuffle([x], [*range(used)]) for x in vectors]


def pinned(vector: Expr) -> Expr:
    """LLVM has to hold this vector as it stands.

    Otherwise it loads the lanes of a shuffle one by one, and regroups a chain of integer sums into
    more terms than there are registers.
    """
    real = as_vector(f"float{max(vector.ty.dtype.bits, 32)}", vector)
    fenced = tirx.call_llvm_pure_intrin(real.ty.dtype, "llvm.arithmetic.fence", real)
    return let("pinned", tirx.reinterpret(vector.ty.dtype, fenced))


def fold_into(
    target: Buffer,
    start: Sequence[Expr],
    vectors: Sequence[Expr],
    combine: Callable[[Expr, Expr], Expr],
) -> None:
    """Store the `fold` of the vectors from this place on, along the target's last axis."""
    *outer, first = start
    for n, vector in enumerate(fold(vectors, combine)):
        lanes = vector.ty.dtype.lanes
        ir.assign(target[*outer, ir.span(first + n * lanes, lanes)], vector)
