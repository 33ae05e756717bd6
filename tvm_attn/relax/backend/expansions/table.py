"""The table of expansions."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tvm_attn.relax.builder import Builder
from tvm_attn.relax.graph import Value

Emit = Callable[[Builder, Value], Value]  # It takes the call, and returns its result.


class Expansion(NamedTuple):
    emit: Emit
    applies: Callable[[Value], bool]  # Any other call takes its lowering rule, or TVM's code.


EXPANSIONS: dict[str, Expansion] = {}


def expands(*names: str, when: Callable[[Value], bool] = lambda _: True) -> Callable[[Emit], Emit]:
    def register(emit: Emit) -> Emit:
        EXPANSIONS.update(dict.fromkeys(names, Expansion(emit, when)))
        return emit

    return register
