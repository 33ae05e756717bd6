"""What the row kernels share. Each loads, changes and stores rows of any dtype and width."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tvm_attn.kernels.common.tokens import check_offsets
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, let
from tvm_attn.kernels.tir.operands import Operand, Status, floats
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.spec import FLOAT_DTYPES, INDICES

PIECE = 1024  # So many columns are worked on at a time.
_FEWEST_ELEMENTS = 2**12  # Tasks shrink to this, where threads would otherwise get none.


@dataclass(frozen=True)
class RowTiling:
    task_elements: int  # So many elements are worth a task.
    heads: int = UNBOUNDED  # At most so many heads of a token go together.
    threads: Expr | None = None  # A call on the CPU has so many.


@contextmanager
def each_item(count: Expr, elements: Expr, tiling: RowTiling) -> Iterator[Expr]:
    """Deal out `count` items of so many elements, in runs that are worth a task."""
    worth = tiling.task_elements
    if tiling.threads is not None:
        share = ir.quotient(count * elements, tiling.threads)
        worth = ir.opaque("worth", ir.clamp(share, _FEWEST_ELEMENTS, worth))
    run = let("run", ir.quotient(worth, elements + 1) + 1)
    with ir.tasks(let("tasks", ir.ceil_div(count, run))) as task:
        first = let("first", task * run)
        with ir.loop("item", tirx.min(count - first, run)) as n:
            yield let("item", first + n)


@contextmanager
def each_piece(rows: Expr, width: Expr, tiling: RowTiling) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Deal out rows of any width in pieces: a row, a first column and a count."""
    pieces = let("pieces", ir.ceil_div(width, PIECE))
    with each_item(rows * pieces, tirx.min(width, ir.index(PIECE)), tiling) as n:
        row = let("row", ir.quotient(n, pieces))
        first = let("first", (n - row * pieces) * PIECE)
        yield row, first, let("width", tirx.min(width - first, ir.index(PIECE)))


@contextmanager
def each_token(
    tokens: Expr, heads: Expr, width: Expr, tiling: RowTiling
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Deal out the heads of all tokens: a token, a first head and a count."""
    most = let("most", ir.clamp(heads, 1, tiling.heads))
    runs = let("runs", ir.ceil_div(heads, most))
    with each_item(tokens * runs, most * width, tiling) as n:
        token = let("token", ir.quotient(n, runs))
        first = let("first_head", (n - token * runs) * most)
        yield token, first, let("heads", tirx.min(heads - first, most))


def load(
    row: Buffer,
    source: Operand,
    start: Expr,
    width: Expr,
    combine: Callable[[Expr, Expr], Expr] = lambda old, new: new,
    at: Expr = 0,
) -> None:
    def put(d: Expr, value: Expr) -> None:
        ir.assign(row[at + d], combine(row[at + d], value.astype(row.dtype)))

    source.each_in_row(start, width, put)


class Projection:
    """`x` is a linear layer's output. It may lack its bias and, in int32, its scales."""

    def __init__(self, args: Arguments, real: str) -> None:
        self.x = Operand(args, "x", [*floats(real), "int32"])
        self.scale, self.bias = (Operand(args, name, FLOAT_DTYPES) for name in ("x_scale", "bias"))

    def load(self, row: Buffer, start: Expr, channel: Expr, width: Expr) -> None:
        """`channel` indexes the first axis of the scales and the bias."""
        load(row, self.x, start, width)
        with ir.when(self.scale.given):
            load(row, self.scale, self.scale.offset(channel), width, lambda a, b: a * b)
        with ir.when(self.bias.given):
            load(row, self.bias, self.bias.offset(channel), width, lambda a, b: a + b)


@dataclass(frozen=True)
class Token:
    batch: Expr
    position: Expr  # This counts from the start of its sequence.
    index: Expr  # This counts along the tensor's token axis.


class Tokens:
    """This finds the tokens of a batch that is padded, or packed if it has offsets."""

    def __init__(self, args: Arguments, status: Status) -> None:
        self.args = args
        self.offsets = Operand(args, "offsets", INDICES)
        check_offsets(self.offsets, args.batch, args.tokens, status)

    def first(self, b: Expr) -> Expr:
        """Returns where a sequence starts along the token axis."""
        return self.offsets.read_or(0, b)

    def length(self, b: Expr) -> Expr:
        return self.offsets.read_or(self.args.length, b + 1) - self.first(b)

    def locate(self, n: Expr) -> Token:
        args = self.args
        found = ir.variable("sequence")
        with ir.when(self.offsets.given):
            ir.assign(found, ir.last_reached(args.batch, lambda b: self.offsets.read(b) <= n))
        with ir.when(tirx.Not(self.offsets.given)):
            ir.assign(found, ir.quotient(n, args.length))
        b = let("batch", found)
        position = let("position", n - self.offsets.read_or(b * args.length, b))
        return Token(b, position, let("index", self.first(b) + position))
