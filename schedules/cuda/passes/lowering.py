"""Turns a spec's variants into CUDA source, and into the host's plan for launching it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.parameters import HEADER_BYTES, MOST_PASSED
from tvm_attn.schedules import nodes
from tvm_attn.schedules.cuda.passes import statements as st
from tvm_attn.schedules.cuda.passes.device import DeviceFunction
from tvm_attn.schedules.cuda.passes.launches import Launch, Outline, needed_by
from tvm_attn.schedules.cuda.passes.statements import Stmt
from tvm_attn.schedules.cuda.space.limits import SHARED_BYTES
from tvm_attn.schedules.cuda.threads import ON_HOST
from tvm_attn.schedules.cuda.variants import Variant
from tvm_attn.spec import CUDA_TARGETS

_MOST_BLOCKS = 2**20  # of a launch whose blocks go on to further tasks


class Generated(NamedTuple):
    source: str
    names: list[str]  # of the device's functions, by the numbers that the plan launches
    plan: tvm.runtime.Module  # `tvm_attn_plan`, which `cuda_entry.c` calls


def cuda_target(name: str) -> tvm.target.Target:
    return tvm.target.Target({"kind": "cuda", "arch": CUDA_TARGETS[name]})


def generate(variants: Sequence[Variant], target: str, host: tvm.target.Target) -> Generated:
    pointer = tirx.Var("values", T.handle().ty)
    values, declaration = st.view(pointer, "int64")
    functions: list[DeviceFunction] = []
    plans = [_plan(variant, values, functions) for variant in variants]
    for one in functions:
        if (size := one.placement.shared_bytes) > SHARED_BYTES[target]:
            raise ValueError(
                f"decisions: {one.name} would take {size} bytes of shared memory, expected at most "
                f"{SHARED_BYTES[target]} on {target}"
            )
    body = plans[-1][1]
    for condition, plan in reversed(plans[:-1]):
        body = tirx.IfThenElse(condition, plan, body)
    plan = tirx.PrimFunc([pointer], st.sequence([declaration, body]))
    plan = plan.with_attr("global_symbol", "tvm_attn_plan")
    with _source_only():
        device = _build({x.name: x.function for x in functions}, cuda_target(target))
    names = [x.name for x in functions]
    return Generated(device.inspect_source("cuda"), names, _build({"tvm_attn_plan": plan}, host))


@contextmanager
def _source_only() -> Iterator[None]:
    """Keeps TVM from compiling the source itself, as it would where it finds a GPU."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def _plan(
    variant: Variant, values: ir.Buffer, functions: list[DeviceFunction]
) -> tuple[Expr, Stmt]:
    """Returns the condition under which a call takes this variant, and what the host then does."""
    outline = Outline(variant.function)
    args = ir.Arguments(**outline.parameters)
    actions = []
    own = []
    for action in outline.actions:
        if isinstance(action, Launch):
            own.append(one := DeviceFunction(outline, action, variant, len(functions)))
            most = (
                args.threads
                if one.is_persistent
                else ir.index(2**31 if action.grid else _MOST_BLOCKS)
            )
            sizes = (
                len(functions),
                tirx.min(action.count, most),
                one.threads,
                one.placement.shared_bytes,
                int(variant.overlaps),
                int(variant.cooperates),
            )
            assert len(one.passed) <= MOST_PASSED, "the host has no room for so many values"
            actions += [tirx.Evaluate(_call("pass", x)) for x in one.passed]
            action = tirx.Evaluate(_call("launch", *sizes))
            functions.append(one)
        actions.append(action)
    scratch = max(x.placement.scratch_bytes for x in own)
    has_header = tirx.any(*(x.needs_header for x in own), False)
    asked = (
        x.var for x in outline.definitions if isinstance(x, tirx.Bind) and x.var.name == ir.NEEDED
    )
    header = tirx.Select(has_header, ir.index(HEADER_BYTES), ir.index(0))
    reserve = _call("reserve", args.threads * scratch + header, next(asked, 0))
    if not variant.clears_status:
        actions.insert(0, st.only_if(has_header, tirx.Evaluate(_call("clear_header"))))
    body = st.only_if(reserve.equal(0), *actions)

    def cleared(node: list[Stmt]) -> list[Stmt]:
        return nodes.rewrite(
            node, st.Load, lambda x: ir.index(0) if outline.is_status(x.source) else x
        )

    body = st.sequence([*needed_by([body], cleared(outline.definitions)), body])
    assert not nodes.find(body, st.Load), "the host cannot read the device's memory"
    given = {var: _read(values[n], var) for n, var in enumerate(outline.parameters.values())}
    return nodes.substitute(variant.suits(args), given), nodes.substitute(body, given)


def _call(function: str, *arguments: Expr) -> Expr:
    return tirx.call_extern("int32", ON_HOST + function, *map(ir.index, arguments))


def _read(word: Expr, var: Expr) -> Expr:
    is_pointer = isinstance(var.ty, tvm.ir.PointerType)
    return tirx.reinterpret(var.ty, word.astype("uint64") if is_pointer else word)


def _build(functions: dict[str, tirx.PrimFunc], target: tvm.target.Target) -> tvm.runtime.Module:
    """Generates code. Values are sealed meanwhile, or TVM's analyzer would expand them all."""
    numbers = itertools.count()

    def seal(bind: tirx.Bind) -> Stmt:
        if not isinstance(bind.var.ty, tvm.ir.PrimType) or _is_sealed(bind.value):
            return bind
        sealed = tirx.call_extern(ir.dtype_of(bind.var), ir.SEALED, bind.value, next(numbers))
        return tirx.Bind(bind.var, sealed)

    def unseal(bind: tirx.Bind) -> Stmt:
        return tirx.Bind(bind.var, bind.value.args[1]) if _is_sealed(bind.value) else bind

    def each_node(kind: type, change: Callable[[Stmt], Stmt]) -> tvm.transform.Pass:
        return tirx.transform.Apply(lambda x: x.with_body(nodes.rewrite(x.body, kind, change)))

    module = tvm.IRModule({name: x.with_attr("target", target) for name, x in functions.items()})
    for apply in (
        each_node(tirx.Bind, seal),
        tirx.transform.FlattenBuffer(),
        tirx.transform.LowerIntrin(),
        each_node(tirx.Bind, unseal),
        each_node(tvm.ir.Call, _without_literal),
    ):
        module = apply(module)
    return tvm.get_global_func(f"target.build.{target.kind.name}")(module, target)


def _without_literal(call: Expr) -> Expr:
    """Wraps a reinterpreted literal, whose address the C generator would otherwise take."""
    if call.op.name != "tirx.reinterpret" or not isinstance(call.args[0], tirx.IntImm):
        return call
    return tirx.reinterpret(call.ty, tirx.Max(call.args[0], call.args[0]))


def _is_sealed(value: Expr) -> bool:
    return st.callee(tirx.Evaluate(value)) == ir.SEALED
