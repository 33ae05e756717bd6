"""Replaces each attention of a function by a call that names a `Site`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax

from tvm_attn.relax import sizes, views
from tvm_attn.relax.graph import (
    Binding,
    Emitter,
    Graph,
    Unfusable,
    Value,
    as_shape,
    constant,
    dtype_of,
    live,
    operands,
    reshape,
    shape_of,
)
from tvm_attn.relax.recogniser import Attention, is_anchor, recognise
from tvm_attn.relax.site import Site
from tvm_attn.relax.views import Quant, View
from tvm_attn.runtime.report import Finding, Report
from tvm_attn.spec import FLOAT_DTYPES, MAX_HEAD_DIM, real_of


class Fusion:
    """Rewrites functions, and gathers their `sites` and a `report`. Variables keep their identity.

    Args:
        label: what the report calls a variable, if not by its name.
        accept: takes the softmax or operator, and the new bindings, of which the last replaces an
            old one. It may raise `Unfusable`.
    """

    def __init__(
        self,
        label: Callable[[Value], str | None] = lambda _: None,
        accept: Callable[[Value, Site, list[Binding]], None] = lambda *_: None,
    ) -> None:
        self.label = lambda x: label(x) or str(x.name)
        self.accept = accept
        self.sites: dict[str, Site] = {}
        self.report = Report()

    def rewrite(self, expr: Value) -> Value:
        if isinstance(expr, relax.Function):
            body = self.rewrite(expr.body)
            return relax.Function(expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs)
        if isinstance(expr, relax.If):
            return relax.If(expr.cond, *map(self.rewrite, (expr.true_branch, expr.false_branch)))
        reads = [
            {x for one in block.bindings for x in operands(one.value)} for block in expr.blocks
        ]
        blocks = [
            self._block(block, set(operands(expr.body)).union(*reads[n + 1 :]))
            for n, block in enumerate(expr.blocks)
        ]
        return relax.SeqExpr(blocks, expr.body)

    def _block(self, block: relax.BindingBlock, escaping: set[Value]) -> relax.BindingBlock:
        graph = Graph(block.bindings, escaping)
        replaced = {}
        for var, value in list(graph.values.items()):
            if isinstance(value, relax.If | relax.Function):
                replaced[var] = [relax.VarBinding(var, self.rewrite(value))]
            emit = Emitter(isinstance(block, relax.DataflowBlock))
            try:
                if not is_anchor(graph, var):
                    continue
                site, result = _call(graph, recognise(graph, var), emit)
                self.accept(var, site, emit.bindings)
            except Unfusable as reason:
                self.report.left.append(Finding(self.label(var), str(reason)))
                continue
            replaced[result] = emit.bindings
            self.sites[site.name] = site
            del graph.values[result]  # A later attention must look no further back than this.
            self.report.fused.append(Finding(self.label(var), _describe(site)))
        if not replaced:
            return block
        bindings = [new for old in graph.bindings for new in replaced.get(old.var, [old])]
        return type(block)(live(bindings, escaping))


def _call(graph: Graph, found: Attention, emit: Emitter) -> tuple[Site, Value]:
    """Emits the kernel's call, and returns its site and the variable that it binds anew."""
    chosen = [x.made_strided(emit) for x in _choose_operands(found)]
    out = next((x for x in reversed(found.results) if x.is_strided), found.results[0])
    written = out if out.is_strided else replace(out, roles=tuple("".join(out.roles)))
    extras = {name: emit(x) for name, x in found.extras.items()}
    out_quant, rounded = _result_quant(graph, out.value) if found.p_quant else (None, None)
    site = _site(found, chosen, written, extras, out_quant)

    inputs = [_converted(x.value, site.dtype) for x in chosen]
    target = out.value
    shape = target.ty.shape if out.is_strided else as_shape(map(out.size, written.roles))
    kind = relax.TensorType(shape, site.dtype, target.ty.vdevice)
    value = emit(relax.call_dps_packed(site.name, [*inputs, *extras.values()], kind))
    if not out.is_strided:
        value = emit(reshape(value, shape_of(target)))
    if rounded is not None:
        target = rounded
    elif out_quant:  # Quantizing this again gives the same levels.
        pair = constant(out_quant[0], "float32"), constant(out_quant[1], "uint8")
        value = emit(relax.op.dequantize(value, *pair))
    value = emit(_converted(value, dtype_of(target)))
    if found.gain != 1:
        emit(relax.op.multiply(value, constant(found.gain, dtype_of(target))))
    emit.bindings[-1] = relax.VarBinding(target, emit.bindings[-1].value)
    return site, target


def _site(
    found: Attention, chosen: list[View], out: View, extras: dict[str, Value], quant: Quant | None
) -> Site:
    q, k, v = chosen
    dims = (q.size("d"), v.size("d"))
    dtypes = {dtype_of(x.value) for x in chosen}
    if not all(isinstance(x, int) and 1 <= x <= MAX_HEAD_DIM for x in dims):
        raise Unfusable(f"the head sizes are {dims}, not constants from 1 to {MAX_HEAD_DIM}")
    quants: tuple[Quant, ...] = ()
    if found.p_quant and quant:
        dtype = "uint8"
        quants = (*(_as_unsigned(x.quant, x.value) for x in chosen), found.p_quant, quant)
    elif dtypes <= set(FLOAT_DTYPES):
        dtype = dtypes.pop() if len(dtypes) == 1 else max(map(real_of, dtypes))
    else:
        raise Unfusable(f"there is no kernel for {' and '.join(sorted(dtypes))}")
    kinds = {name: dtype_of(x) for name, x in extras.items()}
    if kinds.get("mask", "bool") not in ("bool", *FLOAT_DTYPES):
        raise Unfusable(f"the mask is {kinds['mask']}")
    if not {kinds.get(x, "int64") for x in ("q_offsets", "k_offsets")} <= {"int32", "int64"}:
        raise Unfusable("the offsets are neither int32 nor int64")
    options = replace(found.options, scale=found.options.scale * q.scale * k.scale)
    if not abs(options.scale) <= float(np.finfo(real_of(dtype)).max):
        raise Unfusable(f"the scale is {options.scale}")
    axes = tuple(x.axes for x in (*chosen, out))
    return Site(dtype, dims, axes, len(out.roles), options, tuple(kinds.items()), quants)


def _choose_operands(found: Attention) -> list[View]:
    """Returns the earliest forms of q, k and v that need no copy, with K's heads equal to V's."""
    choices = []
    for forms in found.operands:
        forms = [x for x in forms if bool(x.quant) == bool(found.p_quant)]
        if not forms:
            raise Unfusable("the probabilities are quantized, but q, k and v are not all 8-bit")
        choices.append([x for x in reversed(forms) if x.is_strided] + forms[:1])
    for k, v in itertools.product(*choices[1:]):
        if sizes.same(k.size("h"), v.size("h")) and "g" not in "".join(k.roles + v.roles):
            return [choices[0][0], k, v]
    raise Unfusable("K and V may differ in their numbers of heads")


def _result_quant(graph: Graph, out: Value) -> tuple[Quant, Value | None]:
    """Returns the result's scale and zero point as for uint8.

    It also returns the result of the `quantize`, if the kernel's own can stand for it.
    """
    value = out
    while (user := graph.only_user(value)) is not None:
        name, call = graph.producer(user)
        is_8_bit = name == "quantize" and dtype_of(user) in ("uint8", "int8")
        if is_8_bit and (quant := views.quant_of(graph, call.args)):
            is_direct = value.same_as(out) and dtype_of(user) == "uint8"
            return _as_unsigned(quant, user), user if is_direct else None
        if name not in ("copy", "reshape", "permute_dims"):
            break
        value = user
    raise Unfusable("the probabilities are quantized, but the result is not")


def _as_unsigned(quant: Quant | None, value: Value) -> Quant:
    assert quant
    return views.as_unsigned(quant, dtype_of(value))


def _converted(value: Value, dtype: str) -> Value:
    if dtype_of(value) == "int8":  # As uint8, its values and its zero point are 128 higher.
        value = relax.op.add(relax.op.astype(value, "int32"), constant(128, "int32"))
    elif dtype_of(value) == dtype:
        return value
    return relax.op.astype(value, dtype)


def _describe(site: Site) -> str:
    parts = [site.op, site.dtype, f"head size {site.dims[0]}", f"scale {site.options.scale:.4g}"]
    if site.options.right == 0:
        parts.append("causal")
    if site.options.softcap:
        parts.append("softcap")
    return ", ".join(parts + [f"{dtype} {name}" for name, dtype in site.extras])
