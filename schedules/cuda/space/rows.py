"""The decisions of the row kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from tvm_attn.schedules.decisions import Candidates, Decisions
from tvm_attn.spec import KernelSpec


@dataclass(frozen=True)
class RowDecisions(Decisions):
    task_elements: int
    warps: int

    @staticmethod
    def candidates(tier: str) -> Candidates:
        return {"task_elements": (64, 256, 1024, 4096), "warps": (1, 2, 4, 8)}

    @classmethod
    def default(cls, spec: KernelSpec) -> Self:
        return cls(task_elements=64, warps=4)
