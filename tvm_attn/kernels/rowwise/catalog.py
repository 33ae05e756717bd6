"""The kernels of the family "rows", by name."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tvm_attn.kernels.common.merge import merge_states
from tvm_attn.kernels.flex.sorting import sort_blocks
from tvm_attn.kernels.rowwise.activation import activation
from tvm_attn.kernels.rowwise.convert import convert
from tvm_attn.kernels.rowwise.copy_slots import copy_slots
from tvm_attn.kernels.rowwise.padding import padding
from tvm_attn.kernels.rowwise.rotary import rotary
from tvm_attn.kernels.rowwise.rows import RowTiling
from tvm_attn.kernels.rowwise.write_cache import write_cache
from tvm_attn.kernels.tir import ir
from tvm_attn.spec import KernelSpec

_BODIES = {
    x.__name__: x
    for x in (activation, convert, copy_slots, merge_states, padding, rotary, write_cache)
}


def row_kernel(spec: KernelSpec, tiling: RowTiling) -> tirx.PrimFunc:
    if spec.op == "sort_blocks":
        return sort_blocks(spec)

    def body(args: ir.Arguments) -> None:
        own = tiling if spec.is_cuda else replace(tiling, threads=args.threads)
        _BODIES[spec.op](args, spec.real, own)

    return ir.kernel(spec.op, body)
