"""Gives the elementwise operators of an exported program the operands that PyTorch computes with.

TVM's converters cast a number to its tensor's dtype, divide integers as integers and ignore
`alpha`. So `torch.arange(n) * 0.5` would be all zeros. A dynamic size stays a number there, which
no operator on tensors takes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node, map_arg
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_attn.relax.graph import Value, as_shape, dtype_of, reshape
from tvm_attn.runtime.tensors import dtype_name

Converter = Callable[[Node, ExportedProgramImporter], Value]

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_CONDITIONS = {"where": 0, "masked_fill": 1}  # The operand at this place stays bool.
_SCALED = {"add": 1, "sub": 1, "rsub": 0}  # `alpha` multiplies the operand at this place.


def converters_for(program: ExportedProgram) -> dict[str, Converter]:
    """Returns a converter for each operator that the program uses in such a way."""
    names = {_name(node) for node in program.graph.nodes if _needs_help(node)}
    return dict.fromkeys(names & ExportedProgramImporter().convert_map.keys(), _convert)


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", ""))


def _family(node: Node) -> str:
    return _name(node).partition(".")[0].removesuffix("_")


def _needs_help(node: Node) -> bool:
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) and _family(node) != "cat":
        return False
    return bool(_promoted(node)) or _alpha(node) != 1 or _rounds_by_number(node)


def _alpha(node: Node) -> float:
    """The overloads that take a number have it as their third argument."""
    if _family(node) not in _SCALED:
        return 1
    return cast(float, node.args[2] if len(node.args) > 2 else node.kwargs.get("alpha", 1))


def _rounds_by_number(node: Node) -> bool:
    """TVM gives that number 32 bits, whatever the tensor has."""
    return _name(node) == "div.Tensor_mode" and isinstance(node.args[1], int | float)


def _computed_in(node: Node) -> torch.dtype:
    if _family(node) not in _COMPARISONS:
        dtype: torch.dtype = node.meta["val"].dtype
        return dtype
    operands = [x.meta["val"] if isinstance(x, Node) else x for x in node.args]
    # A symbolic number would be specialized, and only its kind matters.
    kinds = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    left, right = (cast(torch.Tensor | float, kinds.get(type(x), x)) for x in operands)
    return torch.result_type(left, right)


def _promoted(node: Node) -> list[Node]:
    """Returns the sizes, integers and bools that PyTorch converts before it computes."""
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return []
    dtype, found = _computed_in(node), list[Node]()
    operands = [x for n, x in enumerate(node.args) if n != _CONDITIONS.get(_family(node))]
    map_arg(operands, found.append)
    return [x for x in found if dtype != torch.bool and _is_integer_but_not(x.meta["val"], dtype)]


def _is_integer_but_not(value: object, dtype: torch.dtype) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point() and value.dtype != dtype
    return isinstance(value, torch.SymInt)


def _convert(node: Node, importer: ExportedProgramImporter) -> Value:
    """Hands TVM's converter a copy of the node, since the program belongs to the caller."""
    emit, scratch = importer.block_builder.emit, Graph()
    dtype, promoted = dtype_name(_computed_in(node)), _promoted(node)

    def stand_in(value: Value) -> Node:
        placeholder = scratch.placeholder("operand")
        importer.env[placeholder] = value
        return placeholder

    def unchanged(x: Node) -> Node:
        return stand_in(importer.env[x])

    def converted(x: Node) -> Node:
        value = importer.env[x]
        if x not in promoted:
            return stand_in(value)
        if not isinstance(getattr(value, "ty", None), relax.TensorType):
            value = emit(reshape(emit(relax.op.shape_to_tensor(as_shape([value]))), ()))
        return stand_in(emit(relax.op.astype(value, dtype)))

    condition = _CONDITIONS.get(_family(node))
    arguments = [
        map_arg(x, unchanged if n == condition else converted) for n, x in enumerate(node.args)
    ]
    options = dict(map_arg(node.kwargs, unchanged))
    if (alpha := _alpha(node)) != 1:
        del arguments[2:]
        options.pop("alpha", None)
        place = _SCALED[_family(node)]
        if isinstance(scaled := arguments[place], Node):
            value = importer.env[scaled]
            arguments[place] = stand_in(emit(value * relax.const(alpha, dtype_of(value))))
        else:
            arguments[place] = cast(float, scaled) * alpha
    if _rounds_by_number(node):
        arguments[1] = stand_in(relax.const(arguments[1], dtype))
    copy = scratch.create_node(node.op, node.target, tuple(arguments), options)
    copy.meta = node.meta
    return importer.create_convert_map()[_name(node)](copy)
