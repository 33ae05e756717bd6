"""The search space of each family on each target."""

from __future__ import annotations

from tvm_attn.schedules.cuda import space as cuda
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.x86 import space as x86
from tvm_attn.spec import CUDA_TARGETS

FAMILIES = tuple(x86.SPACES)


def space_of(family: str, target: str) -> type[Decisions]:
    return (cuda if target in CUDA_TARGETS else x86).SPACES[family]
