"""Reads the rows of a mask tensor in chunks of 16 bytes, wherever they start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from tvm import tirx

from tvm_attn.kernels.common.masks import Mask
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, assign, let
from tvm_attn.parameters import ALIGNMENT
from tvm_attn.schedules.cuda.kernels import tiles
from tvm_attn.schedules.cuda.kernels.fragments import QUAD, column_of
from tvm_attn.schedules.cuda.kernels.pairs import StagedMask
from tvm_attn.schedules.cuda.space.tiled import uses_warpgroups
from tvm_attn.schedules.cuda.threads import (
    LANE,
    WARP,
    either,
    pipelined,
    ptx,
    registers,
    shared_address,
    synchronize,
    u32,
    unrolled,
    wide,
)

if TYPE_CHECKING:
    from tvm_attn.schedules.cuda.kernels.rows import OwnRows

_EXISTS = tirx.const(True, "bool")


def item_bytes(mask: Mask) -> int:
    return int(mask.tensor.data.ty.dtype.dtype.bits) // 8


def skew_of(mask: Mask, offset: Expr) -> Expr:
    """Returns how many bytes of its aligned chunk lie before an entry.

    A chunk never crosses a page, so it is safe to read all of one that holds any entry.
    """
    return let("skew", ir.address_of(mask.tensor.data[offset]).astype("int32") & (ALIGNMENT - 1))


class MaskTile:
    """The mask's entries for a block's rows and one tile of keys, in shared memory.

    The four lanes that share a row copy its entries, so they wait for no other warp. They ask for
    the next tile's as soon as they have read one's.
    """

    def __init__(self, own: OwnRows) -> None:
        context = own.rows.context
        assert context.mask and own.rows.states
        self.own = own
        self.mask = mask = context.mask
        self.states = own.rows.states
        rows, self.size = self.states.shape
        # Between two tiles, `tiles.pipeline` commits one group of copies of its own.
        self._later_groups = 0 if uses_warpgroups(context.spec) else 1
        self._has_runs = mask.tensor.strides[3].equal(1)
        self._item = item_bytes(mask)
        # The spare chunk takes up the skew, and keeps the rows in different banks.
        self._width = self.size + ALIGNMENT // self._item
        self._entries = ir.allocate("mask", (rows * self._width,), mask.element.storage, "shared")
        self._starts = registers("mask_start", "int64", own.count)
        with unrolled(own.count) as r:
            start = mask.tensor.offset(own.rows.pairs.batch, own.head[r], own.query[r])
            assign(self._starts[r], start)
        self._asked = ir.variable("asked")
        assign(self._asked, -1)

    def at(self, origin: Expr) -> StagedMask:
        return StagedMask(self.states.is_altered(origin), partial(self._reading, origin))

    @contextmanager
    def _reading(self, origin: Expr) -> Iterator[ir.Entry]:
        """Gives the entry for each (r, c) of a fragment. One past the last key is undefined."""
        own = self.own
        with either(self._asked.equal(origin)) as (is_on_its_way, is_not):
            with is_on_its_way:
                ptx("cp.async.wait_group", self._later_groups)
            with is_not:
                self._fetch(origin)
                ptx("cp.async.wait_group", 0)
        synchronize(WARP)
        first = registers("first_entry", "int32", own.count)
        with unrolled(own.count) as r:
            skew = tirx.Select(self._has_runs, self._skew(r), 0)
            assign(first[r], own.row(r) * self._width + skew + column_of(LANE, 0))
        yield lambda r, c: self._entries[first[r] + column_of(0, c)]
        synchronize(WARP)
        following = let("following", origin + self.size)
        with ir.when(following < own.rows.keys[1]), ir.when(self.states.is_mixed(following)):
            assign(self._asked, following)
            self._fetch(following)

    def _skew(self, r: Expr) -> Expr:
        """Returns a row's skew in entries. It is the same in every tile."""
        return let("skew", tirx.truncdiv(skew_of(self.mask, self._starts[r]), self._item))

    def _fetch(self, origin: Expr) -> None:
        own = self.own
        tensor = self.mask.tensor
        count = tirx.min(own.rows.keys[1] - origin, ir.index(self.size))
        count = let("count", count.astype("int32"))
        per_chunk = ALIGNMENT // self._item
        with either(self._has_runs) as (in_chunks, one_by_one):
            with in_chunks, unrolled(own.count) as r:
                column = let("column", (LANE & 3) * per_chunk)
                target = shared_address(self._entries[own.row(r) * self._width + column])
                column = let("column", column - self._skew(r))
                source = let("source", self._starts[r] + origin + wide(column))
                left = let("left", count - column)
                with unrolled(-(-self._width // (QUAD * per_chunk))) as n:
                    later = n * (QUAD * per_chunk)
                    with ir.when(later < left):
                        address = target + u32(later * self._item)
                        tiles.copy(address, tensor.data[source + wide(later)], _EXISTS)
            with one_by_one, pipelined(ir.index(self.size // QUAD), 2) as n:
                column = let("column", n.astype("int32") * QUAD + (LANE & 3))
                key = origin + wide(tirx.min(column, count - 1))
                with unrolled(own.count) as r:
                    entry = tensor.data[self._starts[r] + key * tensor.strides[3]]
                    assign(self._entries[own.row(r) * self._width + column], entry)
        ptx("cp.async.commit_group")
