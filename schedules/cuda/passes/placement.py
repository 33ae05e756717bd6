"""Gives a launch's tiles their places: in shared memory, and what does not fit in the workspace."""

from __future__ import annotations

import math

import tvm
from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr
from tvm_attn.parameters import HEADER_BYTES
from tvm_attn.schedules import nodes
from tvm_attn.schedules.cuda.passes import statements as st
from tvm_attn.schedules.cuda.passes.statements import Stmt
from tvm_attn.schedules.cuda.space.limits import SHARED_BYTES, TILE_ALIGNMENT
from tvm_attn.schedules.cuda.threads import BLOCK

# The workspace starts with a header, which has a status word and the queue of tasks.
_MEMORY = tirx.decl_buffer((0,), "uint8", "memory", scope="shared.dyn", layout=None)


class Placement:
    def __init__(self) -> None:
        self.shared_bytes = self.scratch_bytes = 0
        self.moved: dict[Buffer, Buffer] = {}
        self._declarations: list[Stmt] = [tirx.AllocBuffer(_MEMORY)]
        self._scratch_start = tirx.Var("scratch_start", "int64")

    def place_exactly(self, tiles: list[Buffer]) -> None:
        """Places tiles in their declared layout, the large ones on a swizzle's period."""
        address = tirx.call_extern("uint64", "__cvta_generic_to_shared", _MEMORY.data).astype(
            "int32"
        )
        start = tirx.Var("start", "int32")
        self._declarations.append(
            tirx.Bind(start, (TILE_ALIGNMENT - address) & (TILE_ALIGNMENT - 1))
        )
        for tile in sorted(tiles, key=lambda x: _bytes(x) % TILE_ALIGNMENT > 0):
            self._declare(tile, None, _MEMORY.data, start + self.shared_bytes)
            self.shared_bytes += _whole(_bytes(tile))
        if tiles:
            self.shared_bytes += TILE_ALIGNMENT

    def place_padded(
        self, tiles: list[Buffer], dense_axes: dict[Buffer, int], workspace: Expr
    ) -> None:
        """Places padded tiles, the smallest first, in shared memory while they fit."""
        for tile in sorted(tiles, key=_bytes):
            strides, size = _padded(tile, dense_axes.get(tile, len(tile.shape) - 1))
            if self.shared_bytes + size <= SHARED_BYTES["cuda-sm80"]:
                self._declare(tile, strides, _MEMORY.data, self.shared_bytes)
                self.shared_bytes += size
            else:
                self._declare(tile, strides, workspace, self._scratch_start + self.scratch_bytes)
                self.scratch_bytes += size

    def keep_in_threads(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            self.moved[buffer] = st.local(buffer.name, str(buffer.dtype), *buffer.shape)
            self._declarations.append(tirx.AllocBuffer(self.moved[buffer]))

    def around(self, body: Stmt) -> Stmt:
        start = BLOCK.astype("int64") * self.scratch_bytes + HEADER_BYTES
        body = nodes.substitute(body, self.moved)
        return st.sequence([tirx.Bind(self._scratch_start, start), *self._declarations, body])

    def _declare(self, tile: Buffer, strides: list[int] | None, base: Expr, offset: Expr) -> None:
        typed = strides and [ir.index(stride) for stride in strides]
        moved = tirx.decl_buffer(tile.shape, tile.dtype, tile.name, strides=typed, layout=None)
        address = tirx.reinterpret(moved.data.ty, tirx.handle_add_byte_offset(base, offset))
        self.moved[tile] = moved
        self._declarations.append(tirx.DeclBuffer(moved, data=address))


def _item_bytes(tile: Buffer) -> int:
    return tvm.DataType(str(tile.dtype)).itemsize


def _bytes(tile: Buffer) -> int:
    return math.prod(map(int, tile.shape)) * _item_bytes(tile)


def _whole(size: int) -> int:
    return -(-size // 16) * 16


def _padded(tile: Buffer, dense: int) -> tuple[list[int], int]:
    """Returns a tile's strides and bytes. Rows of an odd number of words avoid bank conflicts."""
    shape = [int(size) for size in tile.shape]
    per_word = max(4 // _item_bytes(tile), 1)
    strides, stride = [1] * len(shape), (-(-shape[dense] // per_word) | 1) * per_word
    for axis in reversed(range(len(shape))):
        if axis != dense:
            strides[axis] = stride
            stride = stride * shape[axis]
    return strides, _whole(stride * _item_bytes(tile))
