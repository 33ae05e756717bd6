"""Visibility by position: a sequence's length, `causal` and a window are all one band of keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import tirx

from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.ir import Expr


@dataclass(frozen=True)
class Band:
    """Query i sees the keys from `start(i)` up to `stop(i)`. Neither end falls as i grows."""

    lowest: Expr  # No query sees a key before this one.
    keys: Expr  # No query sees this key, or any after it.
    before: Expr  # This is `start(0)` before it is clamped.
    after: Expr  # This is `stop(0)` before it is clamped.

    @classmethod
    def around(cls, first_position: Expr, left: Expr, right: Expr, keys: Expr) -> Band:
        """A query at position p sees the keys from `p - left` to `p + right`."""
        before = ir.let("before", first_position - left)
        after = ir.let("after", first_position + right + 1)
        return cls(ir.index(0), keys, before, after)

    def up_to(self, stop: Expr) -> Band:
        return replace(self, keys=ir.let("keys", tirx.min(self.keys, stop)))

    def start(self, i: Expr) -> Expr:
        return tirx.max(i + self.before, self.lowest)

    def stop(self, i: Expr) -> Expr:
        return ir.clamp(i + self.after, 0, self.keys)

    def sees(self, i: Expr, j: Expr) -> Expr:
        """The key j has to lie between `lowest` and `keys`."""
        return tirx.all(i > j - self.after, i <= j - self.before)
