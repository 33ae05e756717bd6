"""What a kernel needs beyond `kernels.ir` when it is written for single threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let

WARP = 32
GRID, ON_HOST = "grid", "tvm_attn_host_"  # names that lowering looks for
THREAD, BLOCK = tirx.Var("threadIdx.x", "int32"), tirx.Var("blockIdx.x", "int32")
TENSOR_MAPS = [tirx.Var(f"map{n}", T.handle("tensormap").ty) for n in range(2)]
LANE, WARP_INDEX = THREAD & (WARP - 1), THREAD >> 5
_ALL_LANES = tirx.const(2**WARP - 1, "uint32")


@contextmanager
def grid(name: str, count: Expr, threads: int) -> Iterator[Expr]:
    """A launch of `count` blocks, whose every thread runs the body."""
    with ir.block(GRID, let("blocks", count)) as (task,):
        T.sblock_attr({"name": name, "threads": threads})
        with ir.stage("work"):
            yield task


@contextmanager
def unrolled(extent: int) -> Iterator[Expr]:
    """An array stays in registers only if every loop that indexes it is one of these."""
    with T.unroll(0, extent) as counter:
        yield counter


@contextmanager
def pipelined(extent: Expr, depth: int) -> Iterator[Expr]:
    """A loop that keeps the loads of so many turns in flight."""
    with T.serial(ir.index(0), extent, annotations={"pragma_unroll": depth}) as counter:
        yield counter


@contextmanager
def either(condition: Expr) -> Iterator[tuple[Any, Any]]:
    """The contexts of both branches."""
    with T.If(condition):
        yield T.Then(), T.Else()


def registers(name: str, dtype: str, *shape: int) -> ir.Buffer:
    return ir.allocate(name, shape, dtype, "local")


def ptx(instruction: str, *operands: Any) -> None:
    T.evaluate(T.ptx[instruction](*operands))


def result_of(instruction: str, dtype: str, *operands: Any) -> Expr:
    result = ir.variable("result", dtype)
    ptx(instruction, result, *operands)
    return let("result", result)


def u32(value: Expr) -> Expr:
    return tirx.const(value, "uint32") if isinstance(value, int) else value.astype("uint32")


def wide(value: Expr) -> Expr:
    return ir.index(value).astype("int64")


def shared_address(element: Expr) -> Expr:
    address = tirx.call_extern("uint64", "__cvta_generic_to_shared", tirx.address_of(element))
    return let("address", u32(address))


def barrier(width: int = 0) -> tirx.Stmt:
    """Among a block's threads, or among those of a warp."""
    return tirx.Evaluate(
        tirx.call_extern("int32", "__syncwarp" if width == WARP else "__syncthreads")
    )


def synchronize() -> None:
    T.evaluate(barrier().value)


def from_lane(value: Expr, lane: Expr) -> Expr:
    return let(
        "passed", tirx.call_extern(ir.dtype_of(value), "__shfl_sync", _ALL_LANES, value, lane)
    )


def across_lanes(value: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr] = tirx.Add) -> Expr:
    """Every lane gets the combination of its group of so many neighbours."""
    for step in range(lanes.bit_length() - 1):
        value = let("own", value)
        other = tirx.call_extern(
            ir.dtype_of(value), "__shfl_xor_sync", _ALL_LANES, value, 1 << step
        )
        value = combine(value, let("other", other))
    return let("combined", value)


def on_host(function: str, *arguments: Expr) -> None:
    """Call this part of `cuda_entry.c` before the launches that follow."""
    T.evaluate(tirx.call_extern("int32", ON_HOST + function, *arguments))
