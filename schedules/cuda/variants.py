"""Which schedules a CUDA kernel's file holds, and how a call chooses among them."""

from __future__ import annotations

from collections.abc import Callable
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
from tvm_attn.schedules.cuda import chain
from tvm_attn.schedules.cuda.kernels import copies, forward_sm80, forward_sm90, step
from tvm_attn.schedules.cuda.kernels.backward.kernel import backward
from tvm_attn.schedules.cuda.kernels.int8 import dynamic as dynamic_bytes
from tvm_attn.schedules.cuda.kernels.int8 import static as static_bytes
from tvm_attn.schedules.cuda.kernels.split_kv import loops
from tvm_attn.schedules.cuda.kernels.split_kv.kernel import split_kv
from tvm_attn.schedules.cuda.kernels.split_kv.merge import merging_threads
from tvm_attn.schedules.cuda.passes.sums import DOT_DEPTH
from tvm_attn.schedules.cuda.space.limits import MMA_ROWS
from tvm_attn.schedules.cuda.space.rows import RowDecisions
from tvm_attn.schedules.cuda.space.split_kv import SplitDecisions
from tvm_attn.schedules.cuda.space.tiled import (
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
_MERGING_THREADS = 768  # So many are to fit a multiprocessor.
_LINEAR_PART = Part(side=64, depth=32)


class Variant(NamedTuple):
    """One schedule of a kernel, and the calls that it `suits`."""

    function: tirx.PrimFunc
    threads: int  # of a block that shares one of its tasks
    suits: Callable[[ir.Arguments], Expr] = lambda _: tirx.const(True, "bool")
    resident: int = 2  # So many such blocks have to fit a multiprocessor's registers.
    clears_status: bool = False  # It needs no memset.
    overlaps: bool = False  # Its launches form a chain.
    cooperates: bool = False  # All blocks of its launch run at once, and may wait for each other.


def variants(spec: KernelSpec, *decisions: Decisions) -> list[Variant]:
    """Returns the variants for these decisions. A call takes the first one that suits it."""
    found: list[Variant] = []
    for one in decisions:
        match one:
            case TileDecisions() if uses_integer_cores(spec):
                found += _in_bytes(spec, one)
            case TileDecisions() if uses_tensor_cores(spec):
                found.append(_on_tensor_cores(spec, one))
            case TileDecisions() if spec.op == "linear":
                found.append(_linear(spec, one))
            case TileDecisions():
                found.append(_plain(spec, one))
            case SplitDecisions():
                found[:0] = _split(spec, one)  # The tiled kernel suits all calls, so it goes last.
            case RowDecisions() if spec.op in ("copy", "upload"):
                found.append(Variant(ir.kernel(spec.op, getattr(copies, spec.op)), WARP))
            case RowDecisions() if spec.op == "start_step":
                function = ir.kernel(spec.op, step.start_step)
                found.append(Variant(function, step.THREADS, clears_status=True, cooperates=True))
            case RowDecisions():
                tiling = RowTiling(one.task_elements, heads=1)
                found.append(Variant(row_kernel(spec, tiling), one.warps * WARP))
    return found


def _on_tensor_cores(spec: KernelSpec, decisions: TileDecisions) -> Variant:
    threads = decisions.warps * WARP
    if spec.family == "backward":
        return Variant(backward(spec, decisions), threads)
    forward = forward_sm90.forward if uses_warpgroups(spec) else forward_sm80.forward
    return Variant(forward(spec, decisions.with_options(spec)), threads)


def _linear(spec: KernelSpec, decisions: TileDecisions) -> Variant:
    side = _LINEAR_PART.side
    tiling = Tiling(side, strips=1, key_tile=side, key_group=side)
    return Variant(linear(spec, tiling, _LINEAR_PART), decisions.warps * WARP)


def _plain(spec: KernelSpec, decisions: TileDecisions) -> Variant:
    """Returns the kernel that the CPU runs too, for the passes to deal out to a block's threads."""
    threads = decisions.warps * WARP
    keys = decisions.key_tile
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
    return [usual, _plain(spec, TileDecisions.without_tensor_cores(spec))]


def _split(spec: KernelSpec, decisions: SplitDecisions) -> list[Variant]:
    threads = merging_threads(spec)
    return [
        Variant(
            split_kv(spec, decisions, *own),
            threads,
            suits,
            resident=_MERGING_THREADS // threads,
            clears_status=True,
            overlaps=chain.overlaps(spec.target),
        )
        for suits, own in loops.choices(spec, decisions)
    ]
