"""A thin layer over TVM's IR builder, so that kernels read as loops and assignments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.parameters import COMMON_PARAMETERS, PARAMETERS

# An expression is a TIR value or a Python number, and TVM has no one class for both.
Expr = Any
Buffer = Any
Arguments = SimpleNamespace  # It has one attribute for each of a kernel's parameters.
Entry = Callable[[Expr, Expr], Expr]  # It gives an element of a matrix from its two indices.
repeat_while = T.While
# `kernel`, `row` and `tasks` make blocks of these names, which the schedules look for.
CALL = "call"
ROW = "row"
TASK = "task"
# Lowering looks for these names.
WORKER = "tvm_attn_worker"
SEALED = "sealed_"
EACH = "each_"
NEEDED = "needed_bytes"
WAIT_FOR = "tvm_attn_wait_for"
PUBLISH = "tvm_attn_publish"
ADDED = "added"
NARROW = "tvm_attn_is_narrow"


def index(value: Expr) -> Expr:
    """Every index is 64 bits wide, because offsets pass 2^31."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def span(start: Expr, lanes: int) -> Expr:
    """Returns an index for so many consecutive elements."""
    return tirx.Ramp(index(start), index(1), lanes) if lanes > 1 else index(start)


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def like(value: Expr, constant: float) -> Expr:
    """Returns a constant of `value`'s dtype."""
    return tirx.const(constant, dtype_of(value))


def _as_integer(value: Expr) -> tuple[Expr, int]:
    """Returns a float's bits, and those of its dtype's infinity, which fill the exponent."""
    if dtype_of(value) == "float32":
        return tirx.reinterpret("int32", value), 0x7F8 << 20
    return tirx.reinterpret("int64", value), 0x7FF << 52


def is_nan(value: Expr) -> Expr:
    """This looks at the bits, because TVM does not vectorise its own test."""
    word, infinity = _as_integer(value)
    all_but_sign = 2 ** (word.ty.dtype.bits - 1) - 1
    return (word & like(word, all_but_sign)) > like(word, infinity)


def is_nonfinite(value: Expr) -> Expr:
    word, infinity = _as_integer(value)
    return (word & like(word, infinity)).equal(like(word, infinity))


def magnitude_bits(value: Expr) -> Expr:
    """Returns a float32's magnitude as bits. They keep the order, with NaN above all."""
    return tirx.reinterpret("int32", value) & 0x7FFFFFFF


def unsigned(value: Expr) -> Expr:
    """Returns the same bits as uint64.

    TVM would take a cast for a promise that the value is not negative.
    """
    return tirx.reinterpret("uint64", value)


def quotient(a: Expr, b: Expr) -> Expr:
    """Returns `a // b` for operands that are not negative, which spares the sign correction."""
    return tirx.truncdiv(index(a), index(b))


def narrow_quotient(a: Expr, b: Expr) -> Expr:
    """Divides operands that fit 32 bits. On a GPU, a wider division is a call."""
    return tirx.truncdiv(a.astype("int32"), b.astype("int32")).astype("int64")


def remainder(a: Expr, b: Expr) -> Expr:
    return tirx.truncmod(index(a), index(b))


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Returns the quotient and the remainder."""
    whole = opaque("quotient", quotient(a, b))
    return whole, opaque("remainder", a - whole * b)


def ceil_div(a: Expr, b: Expr) -> Expr:
    return quotient(a + (b - 1), b)


def round_up(value: Expr, multiple: int) -> Expr:
    """The result has a form that a schedule can split by `multiple` with no guard."""
    return let("multiples", ceil_div(value, multiple)) * multiple


def round_down(value: Expr, multiple: int) -> Expr:
    return let("multiples", quotient(value, multiple)) * multiple


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return tirx.min(tirx.max(value, index(low)), index(high))


def _expression(value: Expr) -> Expr:
    # TVM's `!=` gives a lazy object, and not yet an expression.
    return value.asobject() if hasattr(value, "asobject") else index(value)


def let(name: str, value: Expr) -> Expr:
    """Evaluate `value` once, here."""
    value = _expression(value)
    return T.Bind(value, var=tirx.Var(name, value.ty))


def opaque(name: str, value: Expr) -> Expr:
    """This is `let` for a value whose formula TVM should not reason about.

    That reasoning can take many seconds. Lowering removes the call that hides the formula.
    """
    value = _expression(value)
    return let(SEALED + name, tirx.call_extern(dtype_of(value), SEALED, value))


def worker() -> Expr:
    """Returns the number of the thread that runs this task. Lowering fills it in."""
    return let(WORKER, tirx.call_extern("int64", WORKER))


def assign(element: Expr, value: Expr) -> None:
    if isinstance(value, int | float):
        value = like(element, value)
    T.buffer_store(element.source, value, list(element.indices))


def kernel(op: str, body: Callable[[Arguments], None]) -> tirx.PrimFunc:
    """Returns a function with the parameters of `op`, whose statements `body` emits."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"global_symbol": "main", "tirx.noalias": True})
        declared = {
            name: T.arg(name, T.handle() if kind == "pointer" else tirx.Var(name, kind))
            for name, kind in (*COMMON_PARAMETERS, *PARAMETERS[op])
        }
        with stage(CALL):
            body(Arguments(**declared))
    return builder.get()


def memory(pointer: Expr, dtype: str) -> Buffer:
    """View a pointer as a flat array of unknown length, with no promise of alignment."""
    typed = let(pointer.name + "_data", tirx.reinterpret(T.handle(dtype).ty, pointer))
    return T.decl_buffer((index(2**62),), dtype, data=typed, align=1, layout=None)


def memory_at(address: Expr, dtype: str) -> Buffer:
    """This is `memory` for an address that is held as an integer."""
    return memory(let("pointer", tirx.reinterpret(T.handle().ty, address.astype("uint64"))), dtype)


def address_of(element: Expr) -> Expr:
    return tirx.reinterpret("uint64", tirx.address_of(element)).astype("int64")


def view(name: str, pointer: Expr, byte_offset: Expr, shape: Sequence[int], dtype: str) -> Buffer:
    """View a part of the memory behind a pointer as a dense buffer."""
    address = tirx.handle_add_byte_offset(pointer, byte_offset)
    typed = let(name, tirx.reinterpret(T.handle(dtype).ty, address))
    return T.decl_buffer([index(n) for n in shape], dtype, data=typed, align=1, layout=None)


def wait_for(counter: Expr, least: Expr) -> None:
    """Wait until another task has published at least `least`. Its earlier writes are then seen."""
    T.evaluate(tirx.call_extern("int32", WAIT_FOR, tirx.address_of(counter), index(least)))


def publish(counter: Expr, count: Expr) -> None:
    T.evaluate(tirx.call_extern("int32", PUBLISH, tirx.address_of(counter), index(count)))


def allocate(name: str, shape: Sequence[int], dtype: str, scope: str = "global") -> Buffer:
    """Returns a buffer that lives as long as the enclosing block."""
    buffer = T.sblock_alloc_buffer([index(n) for n in shape], dtype, scope=scope, layout=None)
    return IRBuilder.name(name, buffer)


def variable(name: str, dtype: str = "int64") -> Expr:
    """Returns a scalar that `assign` can change."""
    return allocate(name, (1,), dtype, "local")[index(0)]


@contextmanager
def loop(name: str, extent: Expr) -> Iterator[Expr]:
    """Emit a sequential loop whose counter inner blocks may use."""
    with T.serial(index(0), index(extent)) as counter:
        yield let(name, counter)


def each(name: str, extent: Expr) -> AbstractContextManager[Expr]:
    """Emit a loop whose iterations may run side by side. They share only what they `add_to`."""
    return loop(EACH + name, extent)


def add_to(element: Expr, value: Expr) -> None:
    """Add to an element of a tensor that other iterations and tasks may add to as well."""
    assign(element, element + let(ADDED, value))


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield


class Once:
    """Runs some statements only the first time that they are reached."""

    def __init__(self, name: str) -> None:
        self._count = variable(name)
        assign(self._count, 0)

    @property
    def has_run(self) -> Expr:
        return self._count != 0

    @contextmanager
    def first_time(self) -> Iterator[None]:
        with when(self._count.equal(0)):
            assign(self._count, 1)
            yield


def last_reached(count: Expr, reached: Callable[[Expr], Expr]) -> Expr:
    """Finds by bisection the last n below `count` that is `reached`. 0 has to be reached."""
    low, high = variable("low"), variable("high")
    assign(low, 0)
    assign(high, count)
    with repeat_while(low + 1 < high):
        middle = let("middle", quotient(low + high, 2))
        is_reached = let("reached", reached(middle))
        assign(low, tirx.Select(is_reached, middle, low))
        assign(high, tirx.Select(is_reached, high, middle))
    return let("found", low)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Emit a named group of blocks that owns the buffers allocated in it."""
    with T.sblock(name):
        # Empty regions keep the analysis of a stage's blocks inside the stage.
        T.reads()
        T.writes()
        yield


@contextmanager
def block(name: str, *extents: Expr, reduces: bool = False) -> Iterator[list[Expr]]:
    """Emit a loop nest around one named block. With `reduces`, the last axis is summed over."""
    with T.grid(*map(index, extents)) as counters, T.sblock(name):
        counters = counters if isinstance(counters, Sequence) else [counters]
        kinds = [T.axis.spatial for _ in extents]
        if reduces:
            kinds[-1] = T.axis.reduce
        yield [
            kind((index(0), index(extent)), counter, "int64")
            for kind, extent, counter in zip(kinds, extents, counters, strict=True)
        ]


@contextmanager
def tasks(count: Expr) -> Iterator[Expr]:
    """Emit a loop over independent pieces of work, each of which has its own buffers."""
    with block(TASK, count) as (task,), stage("work"):
        yield task


@contextmanager
def row(width: Expr) -> Iterator[Expr]:
    """Emit a loop whose iterations are independent, so that a schedule can vectorise it."""
    with block(ROW, width) as (column,):
        yield column


def summed(width: int, dtype: str, term: Callable[[Expr], Expr]) -> Expr:
    """Returns the sum of `term(column)`, from partial sums that run side by side."""
    lanes = math.gcd(width, 8)
    parts = allocate("parts", (lanes,), dtype, "local")
    with row(lanes) as n:
        assign(parts[n], 0)
    with loop("part", width // lanes) as p, row(lanes) as n:
        assign(parts[n], parts[n] + term(p * lanes + n))
    return let("total", sum(parts[index(n)] for n in range(lanes)))


def reduce_into(element: Expr, start: Expr, update: Expr) -> None:
    """Emit the body of a reducing block."""
    with T.init():
        assign(element, start)
    assign(element, update)
