"""What every search space has.

No space imports TVM, because the decisions are part of a cached kernel's key. Removing a decision
or one of its values would orphan stored records.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from tvm_attn.spec import KernelSpec

Candidates = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Decisions:
    """One point of a family's search space."""

    @staticmethod
    def candidates(tier: str) -> Candidates:
        raise NotImplementedError

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        raise NotImplementedError

    def for_intel(self, spec: KernelSpec) -> Self:
        """Returns what takes the place of these default decisions on Intel's CPUs."""
        return self

    def is_valid(self, tier: str) -> bool:
        chosen = vars(self)
        pairs = ((chosen[name], values) for name, values in self.candidates(tier).items())
        return all(type(value) is int and value in values for value, values in pairs)

    def fits(self, spec: KernelSpec) -> bool:
        """Whether this kernel can be built so."""
        return self.is_valid(spec.target)
