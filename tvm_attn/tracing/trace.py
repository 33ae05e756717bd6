"""A traced mod: the program that names its kernel, and the values that the kernel reads."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tvm_attn.runtime.tensors import View
from tvm_attn.spec import Instruction, Program
from tvm_attn.tracing import graph, values
from tvm_attn.tracing.graph import Node, TraceError

_POSITIONS = [values.Traced(Node(name, "int")) for name in "bhij"]
_SCORE = values.Traced(Node("score", "float"))
CAPTURED = "'s tensor "  # in the name of a mod's input
# The time to compile a mod grows faster than its size, and fastest with its reads of tensors.
MOST_OPERATIONS = 512
MOST_READS = 64

ModFunction = Callable[..., object]  # a mod as the caller writes it


class ModIndexError(ValueError, IndexError):
    """A mod indexed outside a tensor, or divided an integer by zero, for a visible pair."""


class Mod:
    """`captures` has the value of each number, and the table of each load, in program order."""

    def __init__(self, name: str, program: Program, captures: list[Any]) -> None:
        self.name = name
        self.program = program
        self.captures = captures
        self.tables = [x for x in captures if isinstance(x, View)]

    def words(self, tables: list[View]) -> np.ndarray:
        """The captures as a kernel reads them, with these in the place of the mod's own tables."""
        words: list[float] = []
        others = iter(tables)
        for x in self.captures:
            if isinstance(x, View):
                table = next(others)
                words += (
                    table.pointer,
                    *x.shape,
                    *(table.strides if 0 not in x.shape else x.strides),
                )
            else:
                words.append(x)
        form = "".join("d" if type(x) is float else "q" for x in words)
        return np.frombuffer(struct.pack(form + "x", *words), np.uint8)

    def inputs(self) -> dict[str, View]:
        return {f"{self.name}{CAPTURED}{n + 1}": x for n, x in enumerate(self.tables)}

    def uses(self, index: str) -> bool:
        return any(x.op == index for x in self.program)

    def reindexed(self, index: str, op: str, number: int) -> Mod:
        """Returns this mod with `op(index, number)` as that index. Tables keep their order."""
        if not self.uses(index):
            return self
        captures = iter(self.captures)
        nodes: list[Node] = []
        for x in self.program:
            detail = next(captures) if x.op in ("number", "load") else x.dtype
            node = Node(x.op, x.kind, *(nodes[n] for n in x.operands), detail=detail)
            nodes.append(Node(op, "int", node, graph.node(number)) if x.op == index else node)
        return Mod(self.name, *_in_order(nodes[-1]))

    def possible_faults(self) -> list[str]:
        shapes = ", ".join(dict.fromkeys(str(table.shape) for table in self.tables if table.shape))
        faults = []
        if shapes:
            faults.append(f"an index outside a captured tensor, of shape {shapes}")
        if any(x.op in ("floordiv", "mod") and x.kind == "int" for x in self.program):
            faults.append("an integer division by zero")
        return faults


def trace(name: str, function: object, real: str, is_torch: bool) -> Mod:
    """`name` is "score_mod" or "mask_mod"."""
    if not callable(function):
        raise TypeError(f"{name}: got {type(function).__name__}, expected a function")
    try:
        return _trace(name, function, real, is_torch)
    except (TypeError, ValueError):
        if "torch" in sys.modules:  # it may expect the other library's `.dtype`
            with suppress(TypeError, ValueError):
                return _trace(name, function, real, not is_torch)
        raise


def _trace(name: str, function: ModFunction, real: str, is_torch: bool) -> Mod:
    token = values.dialect.set((real, is_torch))
    try:
        if name == "score_mod":
            result = graph.as_kind(function(_SCORE, *_POSITIONS), "float")
        elif (result := graph.node(function(*_POSITIONS))).kind != "bool":
            raise TraceError(f"got a result of kind {result.kind}, expected a bool")
    except TypeError as error:
        raise TypeError(f"{name}: {error}").with_traceback(error.__traceback__) from None
    finally:
        values.dialect.reset(token)
    mod = Mod(name, *_in_order(result))
    _require_small(mod)
    return mod


def _require_small(mod: Mod) -> None:
    operations = sum(bool(x.operands) for x in mod.program)
    reads = sum(x.op == "load" and bool(x.operands) for x in mod.program)
    if operations > MOST_OPERATIONS or reads > MOST_READS:
        raise ValueError(
            f"{mod.name}: got {operations} operations, of which {reads} index a tensor; expected "
            f"at most {MOST_OPERATIONS} and {MOST_READS}, since more would compile for minutes. "
            "Compute a table beforehand, and index it once"
        )


def _in_order(result: Node) -> tuple[Program, list[Any]]:
    """Numbers are never merged, or the program would change with their values."""
    places: dict[Node, int] = {}
    program: list[Instruction] = []
    captures = []
    stack = [result]
    while stack:
        node = stack[-1]
        if waiting := [x for x in node.operands if x not in places]:
            stack += waiting
        elif stack.pop() not in places:
            dtype = node.detail if node.op == "narrow" else ""
            if node.op in ("number", "load"):
                captures.append(node.detail)
                dtype = node.detail.dtype if node.op == "load" else ""
            operands = tuple(places[x] for x in node.operands)
            places[node] = len(program)
            program.append(Instruction(node.op, node.kind, operands, dtype))
    return tuple(program), captures


def fault(*mods: Mod | None) -> ModIndexError:
    causes = [(x.name, faults) for x in mods if x and (faults := x.possible_faults())]
    got = "; or ".join(f"{name}: got {' or '.join(faults)}" for name, faults in causes)
    return ModIndexError(f"{got}, for a visible pair; expected a value for every such pair")
