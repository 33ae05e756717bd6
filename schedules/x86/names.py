"""Keeps TVM's analyzer from expanding named values.

It would put each one's formula into every use. That doubles the compile time of a plain kernel, and
takes exponential time on a long mod.
"""

from __future__ import annotations

import itertools

import tvm
from tvm import tirx

from tvm_attn.kernels.tir import ir


class Concealer:
    """This parts each value from its name for the passes on blocks, and joins the two again."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._value = None

    def conceal(self, bind: tirx.Bind) -> tirx.Stmt:
        if not isinstance(bind.var.ty, tvm.ir.PrimType):
            return bind
        value = bind.value.args[1] if bind.var.name.startswith(ir.SEALED) else bind.value
        value = tirx.Evaluate(tirx.call_extern("int32", "concealed", value))
        stand_in = tirx.call_extern(ir.dtype_of(bind.var), "concealed", next(self._numbers))
        return tirx.SeqStmt([value, tirx.Bind(bind.var, stand_in)])

    def reveal(self, statement: tirx.Bind | tirx.Evaluate) -> tirx.Stmt:
        call = statement.value
        if not isinstance(call, tvm.ir.Call) or getattr(call.args[0], "value", "") != "concealed":
            return statement
        if isinstance(statement, tirx.Bind):
            return tirx.Bind(statement.var, self._value)
        self._value = call.args[1]
        return tirx.Evaluate(0)


def seal(bind: tirx.Bind) -> tirx.Stmt:
    """Hides a value from the code generator, by a trip through memory that LLVM then removes.

    Vectors need this too, because the range analysis fails on them.
    """
    if not isinstance(bind.var.ty, tvm.ir.PrimType):
        return bind
    lanes = bind.var.ty.dtype.lanes
    dtype = ir.dtype_of(bind.var)
    if lanes == 1 and not bind.var.name.startswith(ir.SEALED):
        return bind
    stored = dtype.replace("bool", "int32")
    cell = tirx.decl_buffer((ir.index(lanes),), stored.split("x")[0], scope="local", layout=None)
    place = ir.span(0, lanes)
    store = tirx.BufferStore(cell, bind.value.astype(stored), [place])
    loaded = cell[place]
    if stored != dtype:  # The call hides the comparison too.
        loaded = tirx.call_intrin(dtype, "tirx.reinterpret", tirx.NE(loaded, ir.like(loaded, 0)))
    return tirx.SeqStmt([tirx.AllocBuffer(cell), store, tirx.Bind(bind.var, loaded)])
