"""Which schedules a CUDA kernel's file holds, and how a call chooses among them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.backward.gradients import backward as plain_backward
from tvm_attn.kernels.backward.probabilities import probabilities
from tvm_attn.kernels.common.tiling import Tiling
from tvm_attn.kernels.int8.dynamic import dynamic
from tvm_attn.kernels.int8.static import quantized
from tvm_attn.kernels.model.linear import Part, linear
from tvm_attn.kernels.prefill.forward import forward as plain_forward
from tvm_attn.kernels.rowwise.catalog import row_kernel
from tvm_attn.kernels.rowwise.rows import RowTiling
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.schedules.cuda.kernels import copies, forward_sm80, forward_sm90, split_kv, streaming
from tvm_attn.schedules.cuda.kernels.backward import backward
from tvm_attn.schedules.cuda.kernels.int8 import dynamic as dynamic_bytes
from tvm_attn.schedules.cuda.kernels.int8 import static as static_bytes
from tvm_attn.schedules.cuda.passes.sums import DOT_DEPTH
from tvm_attn.schedules.cuda.space import (
    MANY_ROW_WARPS,
    MMA_ROWS,
    RowDecisions,
    SplitDecisions,
    TileDecisions,
    uses_integer_cores,
    uses_tensor_cores,
    uses_warpgroups,
)
from tvm_attn.schedules.cuda.threads import WARP
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.spec import INTEGER_FAMILIES, KernelSpec

_PLAIN = {
    "forward": plain_forward,
    "backward": plain_backward,
    "quantized": quantized,
    "dynamic": dynamic,
}
_MERGING_THREADS = 128
_LINEAR_PART = Part(side=64, depth=32)


class Variant(NamedTuple):
    """One schedule of a kernel, and the calls that it `suits`."""

    function: tirx.PrimFunc
    threads: int  # of a block that shares one of its tasks
    suits: Callable[[ir.Arguments], Expr] = lambda _: tirx.const(True, "bool")
    resident: int = 2  # So many such blocks have to fit a multiprocessor's registers.


def variants(spec: KernelSpec, *decisions: Decisions) -> list[Variant]:
    """Returns the variants for these decisions. A call takes the first one that suits it."""
    found: list[Variant] = []
    for one in decisions:
        match one:
            case TileDecisions() if uses_integer_cores(spec):
                found += _in_bytes(spec, one)
            case TileDecisions():
                found.append(_tiled(spec, one))
            case SplitDecisions():
                found[:0] = _split(spec, one)
            case RowDecisions() if spec.op in ("copy", "upload"):
                found.append(Variant(ir.kernel(spec.op, getattr(copies, spec.op)), WARP))
            case RowDecisions():
                tiling = RowTiling(one.task_elements, heads=1)
                found.append(Variant(row_kernel(spec, tiling), one.warps * WARP))
    return found


def _tiled(spec: KernelSpec, decisions: TileDecisions) -> Variant:
    threads = decisions.warps * WARP
    keys = decisions.key_tile
    if uses_tensor_cores(spec):
        decisions = decisions.with_options(spec)
        if uses_warpgroups(spec):
            kernel = forward_sm90.forward
        elif spec.family == "backward":
            kernel = backward
        else:
            kernel = forward_sm80.forward
        return Variant(kernel(spec, decisions), threads)
    if spec.op == "linear":
        side = _LINEAR_PART.side
        return Variant(
            linear(spec, Tiling(side, strips=1, key_tile=side, key_group=side), _LINEAR_PART),
            threads,
        )
    # A strip takes a whole tile of keys at once, and all threads share its products.
    depth = DOT_DEPTH if spec.family in INTEGER_FAMILIES else 1
    tiling = Tiling(
        MMA_ROWS * decisions.row_tiles,
        strips=1,
        key_tile=keys,
        key_group=keys,
        key_multiple=keys,
        head_multiple=depth,
        depth=depth,
    )
    plain = probabilities if spec.op == "probabilities" else _PLAIN[spec.family]
    would_spill = spec.family in ("backward", "dynamic") or spec.score_mod or spec.mask_mod
    return Variant(plain(spec, tiling), threads, resident=1 if would_spill else 2)


def _in_bytes(spec: KernelSpec, decisions: TileDecisions) -> list[Variant]:
    threads = decisions.warps * WARP
    decisions = decisions.with_options(spec)
    if spec.family == "dynamic":
        return [Variant(dynamic_bytes.dynamic(spec, decisions), threads)]
    usual = Variant(static_bytes.quantized(spec, decisions), threads, static_bytes.fits_32_bits)
    return [usual, _tiled(spec, TileDecisions.without_tensor_cores(spec))]


def _split(spec: KernelSpec, decisions: SplitDecisions) -> list[Variant]:
    """Returns split-KV's variants, from the fewest rows to the most.

    `attention` needs none for many rows, since it has its forward schedule.
    """

    def streamed(rows: int) -> split_kv.Loop:
        threads = decisions.warps * WARP
        work = partial(streaming.stream, threads=threads, depth=decisions.stages)
        return split_kv.Loop(rows, threads, work)

    def multiplied(warps: int) -> split_kv.Loop:
        tiles = TileDecisions(
            warps, row_tiles=1, key_tile=decisions.key_tile, stages=decisions.stages
        )
        return split_kv.Loop(
            tiles.rows, warps * WARP, partial(split_kv.on_tensor_cores, decisions=tiles)
        )

    def variant(suits: Callable[[ir.Arguments], Expr], *loops: split_kv.Loop) -> Variant:
        return Variant(split_kv.split_kv(spec, decisions, *loops), _MERGING_THREADS, suits)

    def splits(args: ir.Arguments) -> Expr:
        is_asked = spec.op == "flex_attention" and args.partition_size > 0
        can_split = _has_rows(split_kv.MOST_SPLIT_ROWS, args)
        return tirx.any(_has_rows(MMA_ROWS, args), tirx.all(is_asked, can_split))

    most = streamed(streaming.most_rows(spec))
    if not uses_tensor_cores(replace(spec, op="decode")):
        if spec.is_packed:
            return [variant(splits, most)]
        return [variant(partial(_has_rows, 1), streamed(1)), variant(splits, most)]
    few, many = multiplied(1), multiplied(MANY_ROW_WARPS)
    if not spec.is_cached:
        return [variant(splits, few)]
    if spec.is_packed:  # Each sequence takes a loop by its own rows.
        few = few._replace(takes=lambda sequence: sequence.rows <= MMA_ROWS)
        return [variant(splits, many._replace(takes=lambda x: x.rows > MMA_ROWS), few)]
    # An int8 result takes float32 weights, since 16-bit ones could round it the other way.
    to_int8 = variant(lambda args: args.out_type.equal(TYPE_CODES["int8"]), most)
    return [to_int8, variant(partial(_has_rows, MMA_ROWS), few), variant(splits, many)]


def _has_rows(most: int, args: ir.Arguments) -> Expr:
    return args.queries * args.heads <= most * args.kv_heads
