"""Evaluates a mask mod on intervals, which settles whole blocks without visiting their pairs.

An instruction's bounds hold all its values in a block. They may be too wide, which only costs a
visit. What has no rule for intervals, such as a load, is still bounded if it depends on the query
alone or on the key alone: it is evaluated along that side of the block.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.flex.mods import Known, Value
from tvm_attn.kernels.flex.operations import ON_FLOATS
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let, like
from tvm_attn.parameters import HIDES, SHOWS
from tvm_attn.spec import FLOAT_KINDS, Instruction, Program

_LARGEST = 2.0**62  # Beyond this an integer may wrap around, and a float32 product overflow.
_EXACT = 2.0**50  # The bounds of an integer need no margin up to this.
# Bounds are moved outward by this share, which covers a rounding and a fused multiply-add.
_MARGINS = {"float32": 2.0**-20, "float64": 2.0**-48}
_TINY = 2.0**-100  # This covers an underflow.


class Bounds(NamedTuple):
    """The bounds are float64, and 0 or 1 for a bool.

    They mean nothing where `is_unknown`, as for a value that may be NaN or rest on a bad index.
    """

    low: Expr
    high: Expr
    is_unknown: Expr


class Side:
    """This bounds what depends on one index, `axis`, in each of `count` blocks along it."""

    def __init__(
        self, known: Known, axis: str, first_block: Expr, count: int, size: Expr, length: Expr
    ) -> None:
        self._first_block = first_block
        self._size = size
        self._length = length
        self._columns = {
            n: [ir.allocate(name, (count,), "float64") for name in Bounds._fields]
            for n in _scanned(known.mod.program, axis)
        }
        if self._columns:
            self._scan(known, axis, count)

    def indices(self, block: Expr) -> Bounds:
        low, high = (self._index(block, x).astype("float64") for x in (0, self._size - 1))
        return Bounds(low, high, _flag(False))

    def scanned(self, block: Expr) -> dict[int, Bounds]:
        return {
            n: Bounds(low[block], high[block], unknown[block] > _number(0))
            for n, (low, high, unknown) in self._columns.items()
        }

    def _index(self, block: Expr, offset: Expr) -> Expr:
        """An index past the end stands for the last one."""
        index = (self._first_block + block) * self._size + offset
        return tirx.min(index, self._length - 1).astype("int32")

    def _scan(self, known: Known, axis: str, count: int) -> None:
        with ir.row(count) as block:
            for columns in self._columns.values():
                for column, start in zip(columns, (math.inf, -math.inf, 0), strict=True):
                    assign(column[block], start)
        with ir.loop("offset", tirx.min(self._size, self._length)) as offset:
            with known.mod.lanes(count) as block:
                values = known.given(**{axis: self._index(block, offset)}).values
                for n, (low, high, unknown) in self._columns.items():
                    point = _point(values[n])
                    assign(low[block], tirx.min(low[block], point.low))
                    assign(high[block], tirx.max(high[block], point.high))
                    assign(unknown[block], tirx.max(unknown[block], _bit(point.is_unknown)))


def settled_state(known: Known, rows: Side, row: Expr, keys: Side, key: Expr) -> Expr:
    """Returns SHOWS or HIDES if the bounds prove it for a block, and else 0.

    `known` has been given the sequence and the head.
    """
    mod = known.mod
    leaves = rows.scanned(row) | keys.scanned(key)
    found: dict[int, Bounds] = {}
    for n in _needed(mod.program):
        x = mod.program[n]
        if n in known.values:
            bounds = _point(known.values[n])
        elif n in leaves:
            bounds = leaves[n]
        elif x.op in ("i", "j"):
            bounds = rows.indices(row) if x.op == "i" else keys.indices(key)
        elif rule := _rule_of(x):
            bounds = rule(*(found[m] for m in x.operands))
        else:
            bounds = Bounds(_number(0), _number(0), _flag(True))
        if x.kind != "bool" and x.op not in ("i", "j"):
            bounds = _with_margin(bounds, x, mod.float_of)
        found[n] = Bounds(*(ir.opaque("bound", part) for part in bounds))
    low, high, is_unknown = found[len(mod.program) - 1]
    states = [tirx.const(state, "int32") for state in (0, SHOWS, HIDES)]
    state = tirx.Select(low > _number(0), states[1], states[2])
    return tirx.Select(tirx.any(is_unknown, low < high), states[0], state)


@functools.cache
def _axes(program: Program) -> list[frozenset[str]]:
    """Returns which of the indices i and j each instruction depends on."""
    axes: list[frozenset[str]] = []
    for x in program:
        axes.append(frozenset({x.op} & {"i", "j"}).union(*(axes[m] for m in x.operands)))
    return axes


def _needed(program: Program) -> list[int]:
    """Returns the instructions whose bounds lead to the result's, in order."""
    needed = {len(program) - 1}
    for n, x in reversed(list(enumerate(program))):
        if n in needed and _axes(program)[n] and _rule_of(x):
            needed.update(x.operands)
    return sorted(needed)


def _scanned(program: Program, axis: str) -> list[int]:
    axes = _axes(program)
    along = (n for n in _needed(program) if axes[n] == {axis})
    return [n for n in along if program[n].op != axis and not _rule_of(program[n])]


def _number(value: float) -> Expr:
    return tirx.const(value, "float64")


def _flag(value: bool) -> Expr:
    return tirx.const(value, "bool")


def _bit(condition: Expr) -> Expr:
    return tirx.Select(condition, _number(1), _number(0))


def _point(value: Value) -> Bounds:
    dtype = ir.dtype_of(value.expr)
    exact = let("exact", _bit(value.expr) if dtype == "bool" else value.expr.astype("float64"))
    is_unknown = ir.is_nan(value.expr) if "float" in dtype else _flag(False)
    return Bounds(exact, exact, is_unknown if value.fault is None else is_unknown | value.fault)


def _with_margin(bounds: Bounds, x: Instruction, float_of: dict[str, str]) -> Bounds:
    low, high = ir.opaque("low", bounds.low), ir.opaque("high", bounds.high)
    reach = let("reach", tirx.max(tirx.abs(low), tirx.abs(high)))
    if x.kind in FLOAT_KINDS:
        # A cast to fewer bits than float32 has no rule, so its bounds are values after the cast.
        rounded_to = x.dtype if x.op == "narrow" and _rule_of(x) else float_of[x.kind]
        margin = reach * _number(_MARGINS[rounded_to]) + _number(_TINY)
    else:
        share = reach * _number(_MARGINS["float64"])
        margin = tirx.Select(reach > _number(_EXACT), share, _number(0))
    margin = let("margin", margin)
    return Bounds(low - margin, high + margin, bounds.is_unknown | (reach > _number(_LARGEST)))


def _either(*operands: Bounds) -> Expr:
    return tirx.any(*(x.is_unknown for x in operands))


def _rising(function: Callable[..., Expr]) -> Callable[..., Bounds]:
    """Returns the rule of a function that never falls as an operand rises."""

    def rule(*operands: Bounds) -> Bounds:
        low, high = (function(*(x[end] for x in operands)) for end in (0, 1))
        return Bounds(low, high, _either(*operands))

    return rule


def _at_corners(function: Callable[[Expr, Expr], Expr], a: Bounds, b: Bounds) -> Bounds:
    corners = [let("corner", function(x, y)) for x in a[:2] for y in b[:2]]
    low, high = (functools.reduce(pick, corners) for pick in (tirx.min, tirx.max))
    return Bounds(low, high, _either(a, b))


def _negative(a: Bounds) -> Bounds:
    return Bounds(a.high * like(a.high, -1), a.low * like(a.low, -1), a.is_unknown)


def _absolute(a: Bounds) -> Bounds:
    minus = _negative(a)
    low = tirx.max(tirx.max(a.low, minus.low), _number(0))
    return Bounds(low, tirx.max(a.high, minus.high), a.is_unknown)


def _product(a: Bounds, b: Bounds) -> Bounds:
    if a is b:  # A square is never negative.
        return _rising(lambda x: x * x)(_absolute(a))
    return _at_corners(tirx.Mul, a, b)


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    low, high, is_unknown = _at_corners(tirx.Div, a, b)
    return Bounds(low, high, is_unknown | tirx.all(b.low <= _number(0), b.high >= _number(0)))


def _floor_quotient(a: Bounds, b: Bounds) -> Bounds:
    return _rising(tirx.floor)(_quotient(a, b))


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    """The remainder rises with `a` until the quotient changes."""
    first, last, is_unknown = _floor_quotient(a, b)
    rises = let("rises", tirx.all(first.equal(last), b.low.equal(b.high)))
    low = tirx.Select(rises, a.low - first * b.low, tirx.min(b.low, _number(0)))
    high = tirx.Select(rises, a.high - first * b.low, tirx.max(b.high, _number(0)))
    return Bounds(low, high, is_unknown)


def _root(a: Bounds) -> Bounds:
    low, high, is_unknown = _rising(tirx.sqrt)(a)
    return Bounds(low, high, is_unknown | (a.low < _number(0)))


def _rounding(a: Bounds) -> Bounds:
    """These bounds hold for a rounding in any direction."""
    return Bounds(tirx.floor(a.low), ON_FLOATS["ceil"](a.high), a.is_unknown)


def _narrowed(dtype: str, a: Bounds) -> Bounds:
    """An integer that fits the dtype stays as it is."""
    values = 2.0 ** int(dtype.lstrip("uint"))
    lowest = 0 if dtype.startswith("u") else -values / 2
    wraps = tirx.any(a.low < _number(lowest), a.high >= _number(lowest + values))
    return Bounds(a.low, a.high, a.is_unknown | wraps)


def _ordered(compare: Callable[[Expr, Expr], Expr], a: Bounds, b: Bounds) -> Bounds:
    return Bounds(_bit(compare(a.high, b.low)), _bit(compare(a.low, b.high)), _either(a, b))


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return _rising(tirx.min)(_ordered(tirx.LE, a, b), _ordered(tirx.LE, b, a))


def _not(a: Bounds) -> Bounds:
    return Bounds(_number(1) - a.high, _number(1) - a.low, a.is_unknown)


def _and(a: Bounds, b: Bounds) -> Bounds:
    """An operand that is known to be false decides alone, as it does for a single pair."""
    low, high, is_unknown = _rising(tirx.min)(a, b)
    may_hold = (x.is_unknown | (x.high > _number(0)) for x in (a, b))
    return Bounds(low, high, tirx.all(is_unknown, *may_hold))


def _where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    is_a, is_b = condition.low > _number(0), condition.high < _number(1)
    both = tirx.min(a.low, b.low), tirx.max(a.high, b.high), _either(a, b)
    low, high, is_unknown = (
        tirx.Select(is_a, x, tirx.Select(is_b, y, z)) for x, y, z in zip(a, b, both, strict=True)
    )
    return Bounds(low, high, is_unknown | condition.is_unknown)


Rule = Callable[..., Bounds]
_ON_ALL: dict[str, Rule] = {"where": _where, "detach": lambda a: a}
_ON_NUMBERS: dict[str, Rule] = {
    **_ON_ALL,
    "add": _rising(tirx.Add),
    "sub": lambda a, b: _rising(tirx.Add)(a, _negative(b)),
    "mul": _product,
    "neg": _negative,
    "abs": _absolute,
    "min": _rising(tirx.min),
    "max": _rising(tirx.max),
}
_ON_FLOATS: dict[str, Rule] = {
    **_ON_NUMBERS,
    "cast": lambda a: a,
    "div": _quotient,
    "sqrt": _root,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), _rounding),
}
# These are the rules for each kind of result.
_RULES: dict[str, dict[str, Rule]] = {
    "bool": {
        **_ON_ALL,
        "lt": functools.partial(_ordered, tirx.LT),
        "le": functools.partial(_ordered, tirx.LE),
        "eq": _equal,
        "ne": lambda a, b: _not(_equal(a, b)),
        "xor": lambda a, b: _not(_equal(a, b)),
        "not": _not,
        "and": _and,
        "or": lambda a, b: _not(_and(_not(a), _not(b))),
    },
    "int": {**_ON_NUMBERS, "cast": _rounding, "floordiv": _floor_quotient, "mod": _remainder},
    **dict.fromkeys(FLOAT_KINDS, _ON_FLOATS),
}


def _rule_of(x: Instruction) -> Rule | None:
    if x.op != "narrow":
        return _RULES[x.kind].get(x.op)
    if x.kind == "int":
        return functools.partial(_narrowed, x.dtype)
    return _ON_FLOATS["cast"] if x.dtype in _MARGINS else None
