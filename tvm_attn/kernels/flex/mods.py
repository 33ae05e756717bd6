"""This file emits a traced mod.

Each instruction is emitted as soon as its inputs are known. So what depends only on the row, or
only on the key, stays out of the loop over pairs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from tvm import tirx

from tvm_attn.kernels.flex import operations
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Arguments, Expr, assign, let, like
from tvm_attn.kernels.tir.operands import Status
from tvm_attn.parameters import FAULTED, MOST_POSITIONS
from tvm_attn.spec import FLOAT_KINDS, Instruction, Program

_INPUTS = ("score", "b", "h", "i", "j")
# A faulty pair's logit is this NaN. If no mask replaces it, the pair is visible and the call fails.
_POISON = {"float32": ("int32", 0x7FDE_AD01), "float64": ("int64", 0x7FFD_EAD0_0000_0001)}


@dataclass(frozen=True)
class Value:
    expr: Expr
    fault: Expr | None = None  # This is true if the value rests on a bad index or a division by 0.
    reach: float = math.inf  # This bounds an integer. Small ones stay in 32 bits, which is faster.
    place: Expr | None = None  # A loaded value has this index in a dense copy of its table.


def poison(real: str) -> Expr:
    bits, pattern = _POISON[real]
    return tirx.reinterpret(real, tirx.const(pattern, bits))


def is_poison(logit: Expr) -> Expr:
    bits, pattern = _POISON[ir.dtype_of(logit)]
    return tirx.reinterpret(bits, logit).equal(tirx.const(pattern, bits))


def refuse_poison(
    status: Status, real: str, lanes: int, runs: Expr, logit: Callable[..., Expr]
) -> None:
    """Refuse the call if any `logit(lane, run)` is the poison of a faulty pair."""
    bits, _ = _POISON[real]
    found = ir.allocate("poisoned", (lanes,), bits)
    with ir.row(lanes) as n:
        assign(found[n], 0)
    with ir.loop("run", runs) as run, ir.row(lanes) as n:
        assign(found[n], found[n] | is_poison(logit(n, run)).astype(bits))
    with ir.each("lane", lanes) as n:
        status.refuse(found[n] != like(found[n], 0), FAULTED)


class Mod:
    """A mod is a traced program, and the words in which a call passes its numbers and tables."""

    def __init__(self, program: Program, captures: Expr, real: str) -> None:
        self.program = program
        self.real = real
        self.words = ir.memory(captures, "int64")
        self.first_word = {}
        words = 0
        for n, x in enumerate(program):
            self.first_word[n] = words
            if x.op == "load":  # A table has an address, and a size and a stride for each axis.
                words += 1 + 2 * len(x.operands)
            elif x.op == "number":
                words += 1
        self.can_fault = any(map(_can_fault, program))
        self.float_of = {"float": real, "double": "float64"}
        self._is_scalar = any(
            x.op in operations.FROM_LIBM
            or (x.kind in FLOAT_KINDS and x.op in ("floordiv", "mod"))
            or (x.op in ("cdf", "erf") and self.float_of[x.kind] == "float64")
            for x in program
        )

    def lanes(self, count: Expr) -> AbstractContextManager[Expr]:
        """Emit a loop for this mod. It runs in vectors, unless the mod calls the C library."""
        return ir.each("lane", count) if self._is_scalar else ir.row(count)

    def given(self, **inputs: Expr) -> Known:
        """Start a new evaluation of the mod, and emit all that these inputs decide."""
        tables = {n: _Table(self, n) for n, x in enumerate(self.program) if x.op == "load"}
        return Known(self, tables, {}).given(**inputs)

    def word(self, n: int, later: int = 0) -> Expr:
        return self.words[ir.index(self.first_word[n] + later)]


def make_mod(args: Arguments, name: str, program: Program, real: str) -> Mod | None:
    return Mod(program, getattr(args, f"{name}_captures"), real) if program else None


def _can_fault(x: Instruction) -> bool:
    is_division = x.kind == "int" and x.op in ("floordiv", "mod")
    return is_division or (x.op == "load" and bool(x.operands))


class _Table:
    def __init__(self, mod: Mod, n: int) -> None:
        instruction = mod.program[n]
        rank = len(instruction.operands)
        self.element = ELEMENTS[instruction.dtype]
        self.data = ir.memory_at(mod.word(n), self.element.storage)
        words = [let("word", mod.word(n, 1 + axis)) for axis in range(2 * rank)]
        self.shape = words[:rank]
        self.strides = words[rank:]

    def load(self, indices: list[Expr]) -> Value:
        """A negative index counts from the end. One outside reads the first element instead."""
        offset = ir.index(0)
        place = ir.index(0)
        inside = []
        for index, size, stride in zip(indices, self.shape, self.strides, strict=True):
            index = index.astype("int64")
            index = let("index", tirx.Select(index < 0, index + size, index))
            inside.append(let("inside", ir.unsigned(index) < ir.unsigned(size)))
            index = let("safe", tirx.Select(inside[-1], index, ir.index(0)))
            offset = offset + index * stride
            place = place * size + index
        fault = let("outside", tirx.Not(tirx.all(*inside))) if inside else None
        offset = let("offset", offset if fault is None else tirx.Select(fault, ir.index(0), offset))
        stored = self.data[offset]
        is_bits = self.element.storage == "uint16"
        return Value(
            self.element.widen(stored) if is_bits else stored, fault, place=let("place", place)
        )


class _Column:
    """A column keeps one value for each row, from the loop over rows to the loop over pairs."""

    def __init__(self, count: int, i: Expr, value: Expr) -> None:
        self.dtype = ir.dtype_of(value)
        self.rows = ir.allocate("of_rows", (count,), self.dtype.replace("bool", "int32"))
        assign(self.rows[i], value.astype(self.rows.dtype))

    def read(self, i: Expr) -> Expr:
        value = self.rows[i]
        return tirx.NE(value, like(value, 0)) if self.dtype == "bool" else value


@dataclass(frozen=True)
class Known:
    """This is a mod under evaluation, with the values of the instructions emitted so far."""

    mod: Mod
    tables: dict[int, _Table]
    values: dict[int, Value]
    # A schedule may put its target's own functions here.
    on_float32: Mapping[str, Callable[..., Expr]] = field(default_factory=operations.ON_FLOATS.copy)

    @property
    def result(self) -> Value:
        return self.values[len(self.mod.program) - 1]

    def logit(self) -> Expr:
        """Returns the result of a score mod."""
        return self._or_poison(self.result.expr)

    def bias(self) -> Expr:
        """Returns the result of a mask mod: 0, or -inf to hide the key."""
        zero = tirx.const(0, self.mod.real)
        return self._or_poison(tirx.Select(self.result.expr, zero, like(zero, -math.inf)))

    def given(self, earlier: dict[int, Value] | None = None, **inputs: Expr) -> Known:
        values = self.values | (earlier or {})
        for n, x in enumerate(self.mod.program):
            if n in values:
                continue
            if x.op == "score" and x.op in inputs:
                values[n] = Value(ir.opaque("score", inputs[x.op]))
            elif x.op in inputs:
                values[n] = Value(
                    ir.opaque(x.op, inputs[x.op].astype("int32")), reach=MOST_POSITIONS - 1
                )
            elif x.op not in _INPUTS and all(m in values for m in x.operands):
                values[n] = self._emit(n, x, [values[m] for m in x.operands])
        return replace(self, values=values)

    def for_rows(
        self, count: int, position: Callable[[Expr], dict[str, Expr]]
    ) -> Callable[[Expr], dict[int, Value]]:
        """Emit what each row's `position` decides. The result reads a row's values back."""
        kept: dict[int, tuple[Value, dict[str, _Column]]] = {}
        with ir.each("row", count) as i:
            for n, value in self.given(**position(i)).values.items():
                if n not in self.values:
                    fields = {x: getattr(value, x) for x in ("expr", "fault", "place")}
                    columns = {x: _Column(count, i, y) for x, y in fields.items() if y is not None}
                    kept[n] = value, columns
        return lambda i: {
            n: replace(value, **{name: column.read(i) for name, column in columns.items()})
            for n, (value, columns) in kept.items()
        }

    def _or_poison(self, value: Expr) -> Expr:
        fault = self.result.fault
        return value if fault is None else tirx.Select(fault, poison(self.mod.real), value)

    def _emit(self, n: int, x: Instruction, operands: list[Value]) -> Value:
        exprs = [value.expr for value in operands]
        faults = [_fault_of(x, operands)]
        place = None
        reach = math.inf
        if x.op == "number":
            word = self.mod.word(n)
            expr = tirx.reinterpret("float64", word) if x.kind in FLOAT_KINDS else word
        elif x.op == "load":
            loaded = self.tables[n].load(exprs)
            expr = loaded.expr
            place = loaded.place
            reach = _reach_of(x.dtype)
            faults.append(loaded.fault)
        elif x.op == "cast":
            truncates = x.kind == "int" and "float" in ir.dtype_of(exprs[0])
            expr = operations.to_integer(exprs[0]) if truncates else exprs[0]
            reach = 1 if ir.dtype_of(exprs[0]) == "bool" else math.inf
        elif x.op == "detach":
            expr = exprs[0]
            reach = operands[0].reach
        elif x.op == "narrow" and x.kind == "int":
            expr = exprs[0].astype(x.dtype)
            reach = _reach_of(x.dtype)
        elif x.op == "narrow":
            expr = operations.rounded_to(x.dtype, exprs[0])
        else:
            expr, reach = self._operate(x, operands)
            if _can_fault(x):
                faults.append(exprs[1].equal(like(exprs[1], 0)))
        if x.kind == "bool":
            expr = expr if ir.dtype_of(expr) == "bool" else tirx.NE(expr, like(expr, 0))
        else:
            expr = expr.astype(self.mod.float_of.get(x.kind) or _integer_for(reach))
        return Value(ir.opaque(x.op, expr), _any(faults), reach, place)

    def _operate(self, x: Instruction, operands: list[Value]) -> tuple[Expr, float]:
        exprs = [value.expr for value in operands]
        condition, operands = (exprs.pop(0), operands[1:]) if x.op == "where" else (None, operands)
        tables: dict[str, Mapping[str, Callable[..., Expr]]] = {
            "bool": operations.ON_BOOLS,
            "float32": self.on_float32,
            "float64": operations.ON_FLOATS,
        }
        table = tables.get(ir.dtype_of(exprs[0]), operations.ON_INTEGERS)
        reaches = [value.reach for value in operands]
        reach = operations.reach(x.op, reaches) if x.kind == "int" else max(reaches)
        if table is operations.ON_INTEGERS and x.op not in ("floordiv", "mod"):
            exprs = [expr.astype(_integer_for(reach)) for expr in exprs]
        return table[x.op](*exprs) if condition is None else tirx.Select(condition, *exprs), reach


def _integer_for(reach: float) -> str:
    return "int32" if reach < 2**31 else "int64"


def _reach_of(dtype: str) -> float:
    return {"uint8": 255, "int8": 2**7, "int16": 2**15}.get(dtype, math.inf)


def _any(faults: list[Expr | None]) -> Expr | None:
    real = [fault for fault in faults if fault is not None]
    if len(real) > 1:
        return ir.opaque("fault", functools.reduce(tirx.Or, real))
    return real[0] if real else None


def _fault_of(x: Instruction, operands: list[Value]) -> Expr | None:
    """An operand's fault does not count where a sound operand decides the result alone."""
    fault = _any([value.fault for value in operands])
    if fault is None:
        return None
    no = tirx.const(False, "bool")
    faults = [no if value.fault is None else value.fault for value in operands]
    if x.op == "where":
        return ir.opaque("fault", tirx.Or(faults[0], tirx.Select(operands[0].expr, *faults[1:])))
    if x.kind == "bool" and x.op in ("and", "or"):
        for value, own in zip(operands, faults, strict=True):
            fault = tirx.And(
                fault, tirx.Or(own, value.expr if x.op == "and" else tirx.Not(value.expr))
            )
        return ir.opaque("fault", fault)
    return fault
