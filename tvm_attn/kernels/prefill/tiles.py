"""The tiled walk: a task's way over its keys, one tile at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.common.key_table import KeyTable
from tvm_attn.kernels.common.kv import KVTensor
from tvm_attn.kernels.common.tasks import KeyRange
from tvm_attn.kernels.prefill.rows import Rows
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Buffer, Expr, let
from tvm_attn.kernels.tir.operands import Operand


class Tile:
    """A tile has `count` keys from `origin` on. It is tile `number` of a walk that ends at `stop`.

    It is `loaded` when a strip first needs it, so a tile that all rows skip is never read.
    """

    def __init__(self, rows: Rows, number: Expr, tiles: Expr, origin: Expr, stop: Expr) -> None:
        self.rows = rows
        self.number = number
        self.origin = origin
        self.stop = stop
        self.is_first = number.equal(0)
        self.is_last = number.equal(tiles - 1)
        self.count = let("tile_keys", tirx.min(stop - origin, ir.index(rows.tiling.key_tile)))
        self.loaded = ir.Once("loaded")
        if rows.tiling.prefetch:
            self.fetched = ir.variable("fetched")  # So many of the next tile's keys are on the way.
            ir.assign(self.fetched, 0)

    def offset(self, operand: Operand, j: Expr) -> Expr:
        """Returns where key j's row starts. Keys past the walk's last stand for that one."""
        sequence = self.rows.sequence
        token = sequence.first_key + tirx.min(self.origin + j, self.stop - 1)
        return operand.offset(sequence.batch, self.rows.task.kv_head, token)

    def offset_ahead(self, operand: Operand, j: Expr) -> Expr:
        """Returns where key j's row starts in the tile that this thread is likely to load next."""
        ahead = self.offset(operand, self.rows.tiling.key_tile + j)
        task = self.rows.next_task
        if task is None:
            return ahead
        token = task.sequence.first_key + task.keys.start + j
        first = operand.offset(task.sequence.batch, task.kv_head, token)
        return tirx.Select(self.is_last, first, ahead)

    def load_scales(self, tensor: KVTensor) -> Buffer | None:
        return None


class CachedTile(Tile):
    """This tile's keys may lie anywhere in a cache, so it looks them up in a key table."""

    def __init__(
        self, rows: Rows, number: Expr, tiles: Expr, origin: Expr, table: KeyTable
    ) -> None:
        super().__init__(rows, number, tiles, origin, table.stop)
        with ir.when(self.count > 0):
            table.advance(number, origin, origin + table.key_tile)
        self._table = table
        self._kv_head = rows.task.kv_head
        self._half = table.half(number)
        self._next_half = table.half(number + 1)

    def offset(self, operand: Operand, j: Expr) -> Expr:
        return self._table.offset(operand, self._kv_head, self._half + j)

    def offset_ahead(self, operand: Operand, j: Expr) -> Expr:
        return self._table.offset(operand, self._kv_head, self._next_half + j)

    def load_scales(self, tensor: KVTensor) -> Buffer | None:
        return self._table.load_scales(tensor, self._kv_head, self._half)


@contextmanager
def each_tile(rows: Rows, keys: KeyRange) -> Iterator[Tile]:
    """Walk the tiles that cover `keys`. Their edges count from the start of the task's key range,
    so a row meets the same tiles whichever other rows share its task."""
    size = rows.tiling.key_tile
    edge = rows.task.keys.start
    skipped = ir.quotient(tirx.max(keys.start - edge, ir.index(0)), size)
    first = ir.opaque("first_origin", edge + skipped * size)
    # Rows that see no key still begin and finish, on one tile that they skip.
    tiles = ir.opaque("tiles", ir.ceil_div(tirx.max(keys.stop - first, ir.index(1)), size))
    table = None
    if rows.context.spec.is_cached:
        table = KeyTable(rows.task, size, rows.tiling.spare_keys, keys.stop)
    with ir.loop("tile", tiles) as t, ir.stage("tile"):
        origin = let("origin", first + t * size)
        if table:
            yield CachedTile(rows, t, tiles, origin, table)
        else:
            yield Tile(rows, t, tiles, origin, keys.stop)
