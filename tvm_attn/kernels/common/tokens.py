"""Where a sequence's tokens lie along a tensor: in a row of their own, or packed among others.

Queries have one of these two layouts, and so do keys that are in no cache.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tvm_attn.kernels.common.band import Band
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr, let
from tvm_attn.kernels.tir.operands import Operand, Status


@dataclass(frozen=True)
class Sequence:
    """This is one sequence of the batch. Its queries and its keys are numbered from 0."""

    batch: Expr  # This is its number in the batch.
    queries: Expr
    keys: Expr
    rows: Expr  # Each KV head has so many rows: the queries times the heads of a group.
    first_query: Expr  # The sequence starts here on the token axis of q.
    first_key: Expr  # It starts here on the token axis of K and V.
    first_position: Expr  # Query 0 stands at the position of this key.
    band: Band


class Block(NamedTuple):
    """The rows of a sequence's KV head are cut into equal blocks, and this names one."""

    batch: Expr
    kv_head: Expr
    number: Expr


class DenseTokens:
    """Each of `batch` sequences has `count` tokens."""

    def __init__(self, batch: Expr, count: Expr) -> None:
        self.batch = batch
        self.count = count
        self.total = batch * count

    def check(self) -> None:
        pass

    def first(self, b: Expr) -> Expr:
        return ir.index(0)

    def length(self, b: Expr) -> Expr:
        return self.count

    def count_blocks(self, kv_heads: Expr, group: Expr, size: Expr) -> Expr:
        """A token has `group` rows for each KV head, and a block holds `size` rows."""
        return self.batch * kv_heads * ir.ceil_div(self.count * group, size)

    def locate_block(self, n: Expr, kv_heads: Expr, group: Expr, size: Expr) -> Block:
        head, number = ir.divide(n, let("blocks", ir.ceil_div(self.count * group, size)))
        return Block(*ir.divide(head, kv_heads), number)


class PackedTokens:
    """Sequences lie end to end, and have `count` tokens together.

    Sequence b owns the blocks from `first row // size + b` on. That is always enough for it, and
    lets a task find its sequence by bisection, with no table to build.
    """

    def __init__(self, batch: Expr, count: Expr, offsets: Operand, status: Status) -> None:
        self.batch = batch
        self.count = count
        self.offsets = offsets
        self.status = status
        self.total = count

    def check(self) -> None:
        check_offsets(self.offsets, self.batch, self.count, self.status)

    def first(self, b: Expr) -> Expr:
        return let("first_token", self.offsets.read(b))

    def length(self, b: Expr) -> Expr:
        return let("tokens", self.offsets.read(b + 1) - self.offsets.read(b))

    def count_blocks(self, kv_heads: Expr, group: Expr, size: Expr) -> Expr:
        """Some of these blocks are empty. After bad offsets there is none."""
        return self.status.if_clear(self._blocks_of_a_head(group, size) * kv_heads)

    def locate_block(self, n: Expr, kv_heads: Expr, group: Expr, size: Expr) -> Block:
        def first_block(b: Expr) -> Expr:
            return ir.quotient(self.offsets.read(b) * group, size) + b

        kv_head, block = ir.divide(n, let("blocks", self._blocks_of_a_head(group, size)))
        b = ir.last_reached(self.batch, lambda b: first_block(b) <= block)
        return Block(b, kv_head, let("block", block - first_block(b)))

    def _blocks_of_a_head(self, group: Expr, size: Expr) -> Expr:
        return ir.quotient(self.count * group, size) + self.batch


Tokens = DenseTokens | PackedTokens


def check_offsets(offsets: Operand, batch: Expr, tokens: Expr, status: Status) -> None:
    """Refuse the call unless the offsets, if there are any, rise from 0 to `tokens`."""
    with ir.when(offsets.given):
        status.refuse(tirx.any(offsets.read(0) != 0, offsets.read(batch) != tokens))
        with ir.each("checked", batch) as b:
            status.refuse(offsets.read(b + 1) < offsets.read(b))
