"""Reads and builds the statements that the passes here work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import tvm
from tvm import s_tir, tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.schedules.nodes import Node, find, rewrite

Stmt: TypeAlias = tirx.Stmt
Load = tvm.ir.TensorLoad


class Access(NamedTuple):
    buffer: Buffer
    indices: list[Expr]
    writes: bool


class Nest(NamedTuple):
    """A block, and the extents of the loops around it."""

    block: s_tir.SBlock
    axes: list[Expr]
    extents: list[Expr]


def accesses(node: Node) -> list[Access]:
    return [
        Access(x.source, list(x.indices), False)
        if isinstance(x, Load)
        else Access(x.buffer, list(x.indices), True)
        for x in find(node, (Load, tirx.BufferStore))
    ]


def parts(stmt: Stmt) -> Iterator[Stmt]:
    if isinstance(stmt, tirx.SeqStmt):
        for part in stmt.seq:
            yield from parts(part)
    else:
        yield stmt


def sequence(stmts: Iterable[Stmt]) -> Stmt:
    flat = [part for stmt in stmts for part in parts(stmt)]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)


def nest_of(stmt: Stmt) -> Nest | None:
    extents = []
    while isinstance(stmt, tirx.For):
        extents.append(stmt.extent)
        stmt = stmt.body
    if isinstance(stmt, s_tir.SBlockRealize) and len(stmt.iter_values) == len(extents) > 0:
        return Nest(stmt.block, [axis.var for axis in stmt.block.iter_vars], extents)
    return None


def is_each(stmt: Stmt) -> bool:
    first = next(parts(stmt.body)) if isinstance(stmt, tirx.For) else None
    return isinstance(first, tirx.Bind) and first.var.name.startswith(ir.EACH)


def callee(stmt: Stmt) -> str:
    """Returns the name of the function that a statement calls, or ""."""
    call = stmt.value if isinstance(stmt, tirx.Evaluate) else None
    is_extern = isinstance(call, tvm.ir.Call) and call.op.name == "tirx.call_extern"
    return str(call.args[0].value) if call is not None and is_extern else ""


def loop(var: Expr, extent: Expr, body: Stmt, start: Expr = 0, stride: int | Expr = 1) -> Stmt:
    """Returns a loop of `var` from `start` up to `extent`."""
    dtype = ir.dtype_of(var)
    start, extent, stride = (ir.index(x).astype(dtype) for x in (start, extent, stride))
    iteration = tirx.Var("iteration", dtype)
    iterations = tirx.truncdiv(extent - start + (stride - ir.like(var, 1)), stride)
    body = sequence([tirx.Bind(var, start + iteration * stride), body])
    return tirx.For(iteration, ir.like(var, 0), iterations, tirx.ForKind.SERIAL, body)


def unroll(var: Expr, extent: int, body: Stmt) -> Stmt:
    return tirx.For(var, ir.like(var, 0), ir.like(var, extent), tirx.ForKind.UNROLLED, body)


def only_if(condition: Expr, *stmts: Stmt) -> Stmt:
    return tirx.IfThenElse(condition, sequence(stmts), None)


def local(name: str, dtype: str, *shape: int) -> Buffer:
    return tirx.decl_buffer([ir.index(n) for n in shape], dtype, name, scope="local", layout=None)


def view(pointer: Expr, dtype: str) -> tuple[Buffer, Stmt]:
    """Does what `ir.memory` does outside a builder, and returns the buffer and its declaration."""
    buffer = tirx.decl_buffer((ir.index(2**62),), dtype, "view", layout=None)
    return buffer, tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, pointer))


def without_blocks(stmt: Stmt, declares: Callable[[Buffer], bool]) -> Stmt:
    """Turns blocks into plain loops. A buffer that `declares` accepts is allocated in place."""

    def opened(realize: s_tir.SBlockRealize) -> Stmt:
        block = realize.block
        assert block.init is None, f"{block.name_hint} sums inside a loop that is dealt out"
        axes = map(tirx.Bind, (axis.var for axis in block.iter_vars), realize.iter_values)
        buffers = map(tirx.AllocBuffer, filter(declares, block.alloc_buffers))
        return sequence([*axes, *buffers, block.body])

    return rewrite(stmt, s_tir.SBlockRealize, opened)
