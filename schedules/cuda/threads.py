"""What a kernel needs beyond `kernels.tir.ir` when it is written for single threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let

WARP = 32
# The passes look for these names.
GRID = "grid"
ON_HOST = "tvm_attn_host_"
FROM_HOST = "from_host_"
AFRESH = "thread_afresh"
THREAD = tirx.Var("threadIdx.x", "int32")
BLOCK = tirx.Var("blockIdx.x", "int32")
TENSOR_MAPS = [tirx.Var(f"map{n}", T.handle("tensormap").ty) for n in range(2)]
LANE = THREAD & (WARP - 1)
WARP_INDEX = THREAD >> 5
_FIRST_OPERAND = 0xF0  # as a truth table of `lop3`
QUEUE_WORD = 2  # In the workspace's header, the next task's number follows the 64-bit status.
TEAM_BARRIER = 1  # the named barrier of a block's first threads
_ALL_LANES = tirx.const(2**WARP - 1, "uint32")


@contextmanager
def grid(
    name: str, count: Expr, threads: int, resident: int = 1, has_queue: Expr = False
) -> Iterator[Expr]:
    """Opens a launch of `count` blocks, in which every thread runs the body.

    The compiler leaves registers for `resident` blocks on a multiprocessor. In the calls for
    which `has_queue` holds, the body may call `next_in_queue`.
    """
    with ir.block(GRID, let("blocks", count)) as (task,):
        T.sblock_attr(
            {"name": name, "threads": threads, "resident": resident, "has_queue": has_queue}
        )
        with ir.stage("work"):
            yield task


def next_in_queue(args: ir.Arguments) -> Expr:
    """Returns how often any thread of this call has asked before."""
    word = tirx.address_of(ir.memory(args.workspace, "uint32")[ir.index(QUEUE_WORD)])
    return wide(let("queued", tirx.call_extern("uint32", "atomicAdd", word, u32(1))))


@contextmanager
def unrolled(extent: int) -> Iterator[Expr]:
    """Opens an unrolled loop. An array stays in registers only if no other loop indexes it."""
    with T.unroll(0, extent) as counter:
        yield counter


@contextmanager
def pipelined(extent: Expr, depth: int) -> Iterator[Expr]:
    """Opens a loop that keeps the loads of `depth` iterations in flight."""
    with T.serial(ir.index(0), extent, annotations={"pragma_unroll": depth}) as counter:
        yield counter


@contextmanager
def either(
    condition: Expr,
) -> Iterator[tuple[AbstractContextManager[object], AbstractContextManager[object]]]:
    """Gives the contexts of both branches."""
    with T.If(condition):
        yield T.Then(), T.Else()


def registers(name: str, dtype: str, *shape: int) -> ir.Buffer:
    return ir.allocate(name, shape, dtype, "local")


def ptx(instruction: str, *operands: Expr) -> None:
    T.evaluate(T.ptx[instruction](*operands))


def result_of(instruction: str, dtype: str, *operands: Expr) -> Expr:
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
    """Returns a barrier for a warp's threads if `width` is a warp's, and else for a block's."""
    return tirx.Evaluate(
        tirx.call_extern("int32", "__syncwarp" if width == WARP else "__syncthreads")
    )


def synchronize(width: int = 0) -> None:
    T.evaluate(barrier(width).value)


def in_any_thread(condition: Expr) -> Expr:
    """Whether the condition holds in any thread of the block. This is a barrier."""
    vote = let("vote", condition).astype("int32")
    return let("in_any", tirx.call_extern("int32", "__syncthreads_or", vote)) != 0


def in_any_lane(condition: Expr) -> Expr:
    return let("in_any", tirx.call_extern("int32", "__any_sync", _ALL_LANES, condition) != 0)


def in_any_of_team(condition: Expr, threads: int) -> Expr:
    """Waits for the block's first threads, and returns whether the condition holds in one."""
    vote = let("vote", tirx.const(True, "bool") if condition is True else condition)
    found = result_of("bar.red.or.pred", "uint32", u32(TEAM_BARRIER), u32(threads), vote)
    return found != u32(0)


def from_lane(value: Expr, lane: Expr) -> Expr:
    """Returns the value that another lane of this warp has."""
    return let(
        "passed", tirx.call_extern(ir.dtype_of(value), "__shfl_sync", _ALL_LANES, value, lane)
    )


def from_other_lane(value: Expr, flipped: int) -> Expr:
    """Returns the value of the lane whose number differs from this one's in these bits."""
    other = tirx.call_extern(ir.dtype_of(value), "__shfl_xor_sync", _ALL_LANES, value, flipped)
    return let("other", other)


def across_lanes(value: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr] = tirx.Add) -> Expr:
    """Combines a value over each group of so many neighbouring lanes, and gives it to all."""
    for bit in range(lanes.bit_length() - 1):
        value = let("own", value)
        value = combine(value, from_other_lane(value, 1 << bit))
    return let("combined", value)


def on_host(function: str, *arguments: Expr) -> None:
    """Calls this function of `cuda_entry.c` before the launches that follow."""
    T.evaluate(tirx.call_extern("int32", ON_HOST + function, *arguments))


def from_host(name: str, value: Expr) -> Expr:
    """This is `let` for an int64 that the host computes, and that spares each thread a division."""
    return let(FROM_HOST + name, value)


def forget_thread() -> None:
    """From here to the end of this scope, what follows from the thread's number is computed anew.

    The compiler would otherwise lift it all out of the enclosing loop, and run out of registers.
    """
    copy = result_of("lop3.b32", "uint32", u32(THREAD), u32(0), u32(0), _FIRST_OPERAND)
    let(AFRESH, copy.astype("int32"))
