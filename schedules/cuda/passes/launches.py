"""Cuts a kernel into launches: one for each loop of tasks, and one for the checks before it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import tvm
from tvm import s_tir, tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.schedules import nodes
from tvm_attn.schedules.cuda.passes import statements as st
from tvm_attn.schedules.cuda.passes.barriers import STATUS
from tvm_attn.schedules.cuda.passes.statements import Stmt
from tvm_attn.schedules.cuda.threads import GRID, ON_HOST


@dataclass(frozen=True)
class Launch:
    """One launch of `count` tasks. A launch of checks has no `task`, and runs once."""

    definitions: list[Stmt]
    body: Stmt
    count: Expr
    task: Expr | None = None
    grid: dict[str, object] | None = None  # the annotations of one that is written for threads


class Outline:
    """A kernel as a list of `actions`, each a launch or a statement for the host."""

    def __init__(self, function: tirx.PrimFunc) -> None:
        self.parameters = {x.name: x for x in function.params}
        call = next(x for x in nodes.find(function.body, s_tir.SBlock) if x.name_hint == ir.CALL)
        self.variables = list(call.alloc_buffers)
        self.definitions: list[Stmt] = []
        self.memories = self._trace_pointers(call.body)
        self.actions = list(self._actions(call.body, tirx.const(True, "bool")))

    def is_status(self, buffer: Buffer) -> bool:
        return self.memories.get(buffer) == STATUS

    def _trace_pointers(self, body: Stmt) -> dict[Buffer, str]:
        """Returns the parameter that each pointer and view comes from."""
        names = {var: name for name, var in self.parameters.items() if _is_pointer(var)}
        for stmt in nodes.find(body, (tirx.Bind, tirx.DeclBuffer)):
            var, value = (
                (stmt.var, stmt.value) if isinstance(stmt, tirx.Bind) else (stmt.buffer, stmt.data)
            )
            if isinstance(stmt, tirx.DeclBuffer) or _is_pointer(var):
                names[var] = next(
                    (names[x] for x in nodes.find(value, tirx.Var) if x in names), "a table"
                )
        return names

    def _actions(self, body: Stmt, condition: Expr) -> Iterator[Launch | Stmt]:
        checks: list[Stmt] = []
        before: list[Stmt] = []
        for stmt in st.parts(body):
            if isinstance(stmt, tirx.Bind | tirx.DeclBuffer):
                self.definitions.append(stmt)
                if checks:
                    checks.append(stmt)
            elif st.callee(stmt).startswith(ON_HOST):
                yield stmt
            elif any(x.name_hint in (ir.TASK, GRID) for x in nodes.find(stmt, s_tir.SBlock)):
                if checks:
                    yield Launch(before, st.sequence(checks), ir.index(1))
                    checks = []
                yield from self._tasks(stmt, condition)
            elif not self._asks_for_memory(stmt):
                before = before if checks else list(self.definitions)
                checks.append(stmt)

    def _tasks(self, stmt: Stmt, condition: Expr) -> Iterator[Launch | Stmt]:
        if isinstance(stmt, tirx.IfThenElse):
            yield from self._actions(stmt.then_case, tirx.all(condition, stmt.condition))
            return
        nest = st.nest_of(stmt)
        assert nest
        count = tirx.Select(condition, nest.extents[0], ir.index(0))
        grid = dict(nest.block.annotations) if nest.block.name_hint == GRID else None
        yield Launch(list(self.definitions), nest.block.body, count, nest.axes[0], grid)

    def _asks_for_memory(self, stmt: Stmt) -> bool:
        """Whether it asks for shared memory, which the host has already reserved."""
        return any(x.name == ir.NEEDED for x in nodes.find(stmt, tirx.Var))


def needed_by(users: list[object], definitions: list[Stmt]) -> list[Stmt]:
    """Returns the definitions that `users` need, directly or through each other."""
    used = set(nodes.find(users, tirx.Var))
    kept = []
    for stmt in reversed(definitions):
        if (stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer) in used:
            kept.append(stmt)
            used.update(nodes.find(stmt, tirx.Var))
    return kept[::-1]


def _is_pointer(var: Expr) -> bool:
    return isinstance(var.ty, tvm.ir.PointerType)
