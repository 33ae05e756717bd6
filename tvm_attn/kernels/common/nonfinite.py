"""Keeps a NaN or infinite value away from the rows that it is hidden from.

p.v multiplies a hidden value by a weight of 0, and that gives NaN if the value is not finite. So a
step that hides pairs looks at its values first. Such elements are replaced by 0 in the product, and
added afterwards to the rows that see them. All other rows get the bits that finite values give.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Entry, Expr, assign, let, like


def is_hidden(logit: Expr) -> Expr:
    return logit.equal(like(logit, -math.inf))


class NonFiniteValues:
    """`value(key, column)` reads one of the `count` values of a tile, which are `width` wide."""

    def __init__(self, value: Entry, count: Expr, width: int, key_tile: int) -> None:
        self.value = value
        self.count = count
        self.width = width
        self._is_affected = ir.allocate("affected", (key_tile,), "int32")
        self._found = ir.variable("found", "int32")
        assign(self._found, 0)

    @property
    def are_present(self) -> Expr:
        return self._found != 0

    def search(self, may_be_hidden: Callable[[Expr], Expr] = lambda key: True) -> None:
        found = ir.allocate("in_column", (self.width,), "int32")
        with ir.row(self.width) as d:
            assign(found[d], 0)
        with ir.loop("key", self.count) as j, ir.when(may_be_hidden(j)), ir.row(self.width) as d:
            assign(found[d], found[d] | ir.is_nonfinite(self.value(j, d)).astype("int32"))
        with ir.loop("column", self.width) as d:
            assign(self._found, self._found | found[d])

    @contextmanager
    def setting_aside(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields the key and column of each such element, for the body to replace it by 0."""
        with ir.when(self.are_present), ir.each("key", self.count) as j:
            assign(self._is_affected[j], 0)
            with ir.loop("column", self.width) as d, ir.when(ir.is_nonfinite(self.value(j, d))):
                assign(self._is_affected[j], 1)
                yield j, d

    @contextmanager
    def adding_back(
        self, rows: Expr, first: Expr, count: Expr, logit: Entry
    ) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yields the row, key, column and value of each element that was set aside though its pair
        is visible. Keys count from the tile's key `first`, as they do for `logit(row, key)`."""
        with ir.when(self.are_present), ir.loop("key", count) as j:
            with ir.when(self._is_affected[first + j] != 0), ir.each("row", rows) as i:
                with ir.when(tirx.Not(is_hidden(logit(i, j)))), ir.loop("column", self.width) as d:
                    value = let("value", self.value(first + j, d))
                    with ir.when(ir.is_nonfinite(value)):
                        yield i, j, d, value
