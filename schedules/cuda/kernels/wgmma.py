"""Hopper's products, which a warpgroup starts on tiles in shared memory and waits for later."""

from __future__ import annotations

from collections.abc import Callable

from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.schedules.cuda.kernels.fragments import (
    PTX_TYPES,
    Fragment,
    sum_registers,
    weight_registers,
)
from tvm_attn.schedules.cuda.kernels.tiles import CHUNKS, ROW_BYTES, Tile
from tvm_attn.schedules.cuda.threads import ptx, registers, u32, unrolled, wide

GROUP = 128  # the threads of a warpgroup
GROUP_ROWS = 64
# The last operands of `wgmma` give each factor's sign, and say whether it is transposed.
KEEP_SIGN = 1
AS_STORED = 0
TRANSPOSED = 1
# The compiler must not move a register's uses across the instructions that order a `wgmma`.
_PIN = """
__forceinline__ __device__ void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
__forceinline__ __device__ void pin(unsigned& x) { asm volatile("" : "+r"(x) :: "memory"); }
"""


def descriptor(start: Expr, panel_bytes: int) -> Expr:
    """Returns the `wgmma` descriptor of swizzled rows.

    `start` is in units of 16 bytes, as are the strides to the next panel and to the next 8 rows.
    """
    with_swizzle = 1 << 62
    return start + (with_swizzle + (8 * ROW_BYTES >> 4 << 32) + (panel_bytes >> 4 << 16))


def describe(tile: Tile, stage: Expr, row: Expr, chunk: Expr, is_transposed: bool = False) -> Expr:
    """Returns the descriptor of a tile from `row` on, which is a multiple of 8.

    Only a transposed factor crosses panels within one instruction.
    """
    # All in the lower word, so that each further slice costs one addition.
    fixed = descriptor(0, tile.rows * ROW_BYTES if is_transposed else 16)
    upper, lower = divmod(fixed, 2**32)
    first = ((tile.start & u32(0x3FFFF)) >> u32(4)) + u32(stage * (tile.bytes >> 4) + lower)
    word = first + u32(((chunk >> 3) * tile.rows + row) * CHUNKS + (chunk & 7))
    return ir.unsigned(wide(word) | ir.index(upper << 32))


def start(sums: Fragment, dtype: str, slices: int, factors: Callable[[Expr], list[Expr]]) -> None:
    """Starts one group of products. `factors` gives the operands for each slice of 16 terms."""
    kind = PTX_TYPES[dtype]
    columns = 4 * sums.columns
    pin(sums.values)
    ptx("wgmma.fence.sync.aligned")
    with unrolled(slices) as part:
        held = (sums[x] for n in range(columns // 8) for x in sum_registers(0, n))
        ptx(
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}",
            *held,
            *factors(part),
        )
    ptx("wgmma.commit_group.sync.aligned")


def multiply(
    sums: Fragment, left: Tile, first_row: Expr, right: Tile, stage: Expr, left_stage: Expr = 0
) -> None:
    """Starts setting `sums` to 64 rows of `left` times the transpose of a stage of `right`."""

    def factors(part: Expr) -> list[Expr]:
        a = describe(left, left_stage, first_row, 2 * part)
        b = describe(right, stage, 0, 2 * part)
        accumulates = part > 0
        return [a, b, accumulates, KEEP_SIGN, KEEP_SIGN, AS_STORED, AS_STORED]

    start(sums, left.dtype, left.slices, factors)


def multiply_held(sums: Fragment, left: Buffer, right: Tile, stage: Expr) -> None:
    """This is `multiply` with the left factor in registers, as `left_factor` gives them."""

    def factors(part: Expr) -> list[Expr]:
        a = [left[part, x] for x in range(4)]
        return [*a, describe(right, stage, 0, 2 * part), part > 0, KEEP_SIGN, KEEP_SIGN, AS_STORED]

    start(sums, right.dtype, right.slices, factors)


def add_weighted(sums: Fragment, weights: Buffer, values: Tile, stage: Expr) -> None:
    """Starts adding `weights`, as `Fragment.round_into` leaves them, times a stage's rows."""

    def factors(part: Expr) -> list[Expr]:
        a = [weights[x] for x in weight_registers(0, part)]
        b = describe(values, stage, 16 * part, 0, is_transposed=True)
        return [*a, b, T.ptx.pred(1), KEEP_SIGN, KEEP_SIGN, TRANSPOSED]

    pin(weights)
    start(sums, values.dtype, values.rows // 16, factors)


def wait(running: int, *used: Buffer) -> None:
    """Waits until only `running` groups of products are left, and then frees `used`."""
    ptx("wgmma.wait_group.sync.aligned", running)
    for buffer in used:
        pin(buffer)


def pin(buffer: Buffer) -> None:
    with unrolled(int(buffer.shape[0])) as r, unrolled(int(buffer.shape[1])) as c:
        T.evaluate(T.cuda.func_call("pin", buffer[r, c], source_code=_PIN))


def unhoisted(value: Expr) -> Expr:
    """Returns an int32 that seems to change here, so no descriptor made of it leaves its loop.

    Such descriptors would take two registers for each slice.
    """
    held = registers("held", "uint32", 1, 1)
    ir.assign(held[0, 0], u32(value))
    pin(held)
    return ir.let("unhoisted", held[0, 0].astype("int32"))


def share_writes(barrier: Expr, threads: int) -> None:
    """Makes writes to shared memory visible to so many threads and to their tensor cores."""
    ptx("fence.proxy.async.shared::cta")
    ptx("bar.sync", u32(barrier), u32(threads))
