"""Which attention of a model runs on these kernels, and why the rest does not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Finding(NamedTuple):
    name: str  # of the softmax or the attention operator
    detail: str  # what was fused, or why not


@dataclass
class Report:
    fused: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: Mapping[str, Sequence[Sequence[str]]]) -> Report:
        """Reads what `dataclasses.asdict` gave."""
        return cls([Finding(*x) for x in stored["fused"]], [Finding(*x) for x in stored["left"]])

    def __str__(self) -> str:
        lines = [f"{len(self.fused)} fused, {len(self.left)} left"]
        for outcome, findings in (("fused", self.fused), ("left", self.left)):
            lines += [f"{outcome} {name}: {detail}" for name, detail in findings]
        return "\n".join(lines)
