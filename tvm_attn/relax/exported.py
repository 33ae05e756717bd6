"""Imports a `torch.export` program with its attention whole."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import tvm
from tvm import relax, tirx

from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Value, as_shape, constant, dtype_of, reshape, shape_of
from tvm_attn.runtime.tensors import dtype_name

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import Node
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_SWAP = [0, 2, 1, 3]  # swaps heads and tokens


def from_exported_program(program: ExportedProgram, **options: Any) -> tvm.IRModule:
    """Import as TVM's function of this name does, but keep SDPA's arguments and type promotion."""
    import torch
    from tvm.relax.frontend import torch as frontend

    from tvm_attn.relax import images, promotion

    if not isinstance(program, torch.export.ExportedProgram):
        kind = type(program).__name__
        raise TypeError(f"program: got {kind}, expected the result of torch.export.export")
    if options.pop("run_ep_decomposition", True):
        table = torch.export.default_decompositions()
        table.pop(torch.ops.aten.scaled_dot_product_attention.default)
        program = program.run_decompositions(table)
    if written := [*program.graph_signature.buffers_to_mutate.values()]:
        raise ValueError(
            f"program: it writes the buffers {written}, but a Relax function keeps nothing between "
            "runs; call eval() before exporting, or take such state as an input and return it"
        )
    converters = {
        **promotion.converters_for(program),
        **images.CONVERTERS,
        "scaled_dot_product_attention.default": convert_sdpa,
        "cumsum.default": _convert_cumsum,
    }
    converters |= options.pop("custom_convert_map", None) or {}
    return frontend.from_exported_program(
        program, run_ep_decomposition=False, custom_convert_map=converters, **options
    )


def convert_sdpa(node: Node, importer: ExportedProgramImporter) -> Value:
    """Convert one SDPA node. It can also go into a `custom_convert_map` of your own."""
    given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
    if given.get("dropout_p"):
        problem = f"got dropout_p={given['dropout_p']}, expected 0"
        raise ValueError(f"{node.name}: {problem}; call eval() before exporting")
    emit = importer.block_builder.emit
    operands = [importer.env[given[name]] for name in _ARGUMENTS[:3]]
    shapes = [shape_of(x) for x in operands]
    rank = max(map(len, shapes))
    leads = [(1,) * (max(rank, 4) - len(x)) + x[:-2] for x in shapes]
    lead = [
        next((x for x in dims if not sizes.equals(x, 1)), 1) for dims in zip(*leads, strict=True)
    ]

    def with_four_axes(value: Value, full: list[sizes.Size]) -> Value:
        if not sizes.same_shape(shape_of(value), full):
            value = emit(relax.op.broadcast_to(value, as_shape(full)))
        return emit(reshape(value, (sizes.product(full[:-3]), *full[-3:]))) if rank > 4 else value

    for n, (value, shape) in enumerate(zip(operands, shapes, strict=True)):
        heads = leads[n][-1]
        if given.get("enable_gqa") and not sizes.same(heads, lead[-1]):
            repeats = sizes.quotient([lead[-1]], [heads])
            value = emit(relax.op.repeat(value, int(repeats), axis=len(shape) - 3))
        operands[n] = relax.op.permute_dims(with_four_axes(value, [*lead, *shape[-2:]]), _SWAP)
    bias = None
    if given.get("attn_mask") is not None:
        bias = importer.env[given["attn_mask"]]
        dtype = dtype_of(operands[0].args[0])
        if dtype_of(bias) == "bool":
            bias = emit(relax.op.where(bias, constant(0, dtype), constant(-math.inf, dtype)))
        bias = with_four_axes(bias, [*lead, shapes[0][-2], shapes[1][-2]])
    scale = None if given.get("scale") is None else tirx.FloatImm("float32", given["scale"])
    causal = "TopLeft" if given.get("is_causal") else None
    out = emit(relax.op.permute_dims(relax.op.nn.attention(*operands, bias, scale, causal), _SWAP))
    return out if rank == 4 else emit(reshape(out, (*lead, shapes[0][-2], shapes[2][-1])[-rank:]))


def _convert_cumsum(node: Node, importer: ExportedProgramImporter) -> Value:
    """PyTorch sums bools and narrow integers in int64, and TVM's converter keeps their dtype."""
    x, axis = node.args
    dtype = dtype_name(node.meta["val"].dtype)
    return importer.block_builder.emit(relax.op.cumsum(importer.env[x], axis, dtype))
