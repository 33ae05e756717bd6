"""Compiles a Relax module to one file, through this library's back end."""

from __future__ import annotations

import os

import tvm
from tvm import relax, tirx

from tvm_attn.relax.backend import output as back_end
from tvm_attn.relax.backend.model import DTYPES, Model, Port
from tvm_attn.relax.backend.obstacles import Obstacles
from tvm_attn.relax.graph import Unfusable, Value, dtype_of, shape_of
from tvm_attn.relax.preparation import Preparation
from tvm_attn.runtime.report import Report


def compile(
    module: tvm.IRModule,
    output: str | os.PathLike[str],
    target: str = "host",
    *,
    keep_cache: bool = False,
) -> Report:
    """Compile a module's `main`, with its constants, to a file that `tvm_attn.onnx.load` opens.

    The feeds are named as `main`'s parameters, and the results are `output_0`, `output_1` and so
    on. What cannot be compiled is one ValueError, which lists all such operators.

    Args:
        module: a module before `LegalizeOps` and `FuseAttention`.
        target: a CPU tier, or "x86" for all of them. Compiling needs no such CPU.
        keep_cache: whether `run` is to keep a KV cache in place, as in `tvm_attn.onnx.compile`.

    Returns:
        Which attention was fused, and which was left and why.
    """
    checked = back_end.checked_output(output, target)
    if not isinstance(module, tvm.IRModule):
        raise TypeError(f"module: got {type(module).__name__}, expected a tvm.IRModule")
    if "main" not in module or not isinstance(module["main"], relax.Function):
        raise ValueError("module: it has no Relax function named main")
    if "external_mods" in (module.attrs or {}):
        raise ValueError("module: it links other libraries; pass it as it was before FuseAttention")
    module = _inlined(module)
    inputs = _inputs(module["main"])
    prepared = Preparation(module["main"])
    results = prepared.function.body.body.ty.fields
    outputs = [
        Port(f"output_{n}", _declared(relax.Var("result", x))) for n, x in enumerate(results)
    ]
    model = Model(module, prepared.function, inputs, outputs, prepared.labels)
    return back_end.write(model, checked, keep_cache)


def _inlined(module: tvm.IRModule) -> tvm.IRModule:
    """TVM inlines only the functions that have no symbol."""
    module = module.clone()
    for name, function in list(module.functions.items()):
        if isinstance(function, relax.Function):
            module[name] = function.without_attr("global_symbol")
    module["main"] = module["main"].with_attr("global_symbol", "main")
    return relax.transform.InlinePrivateFunctions()(module)


def _inputs(main: Value) -> list[Port]:
    obstacles = Obstacles()
    ports = list[Port]()
    for parameter in main.params:
        label = f"the parameter {parameter.name!r}"
        if not isinstance(parameter.ty, relax.TensorType) or parameter.ty.shape is None:
            obstacles.add(label, "it is no tensor with a known shape")
        elif dtype_of(parameter) not in DTYPES:
            obstacles.add(label, f"the type {dtype_of(parameter)} is not supported")
        elif None in _declared(parameter):
            obstacles.add(label, "one of its sizes is a formula, expected a name or a number")
        elif any(x.name == parameter.name for x in ports):
            obstacles.add(label, "an earlier one has that name")
        else:
            ports.append(Port(parameter.name, _declared(parameter)))
    obstacles.refuse()
    return ports


def _declared(value: Value) -> list[int | str | None]:
    try:
        dims = shape_of(value)
    except Unfusable:
        return []
    return [x if isinstance(x, int) else x.name if isinstance(x, tirx.Var) else None for x in dims]
