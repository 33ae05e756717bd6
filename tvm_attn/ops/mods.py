"""The mods of one call."""

from __future__ import annotations

from typing import Any

from tvm_attn.ops.arguments import operand
from tvm_attn.ops.checks import Ints
from tvm_attn.parameters import MOST_POSITIONS
from tvm_attn.runtime.tensors import NumpyView, View
from tvm_attn.spec import Program
from tvm_attn.tracing.trace import Mod, ModIndexError, fault, trace


class Mods:
    """Their tables join `inputs`. `extents` are the counts of what their indices run over."""

    def __init__(
        self,
        inputs: dict[str, View],
        real: str,
        extents: Ints,
        score_mod: Any,
        mask_mod: Any = None,
    ) -> None:
        if max(extents) > MOST_POSITIONS:
            raise ValueError(f"q, k: got sizes {extents}, expected at most 2^30 each with a mod")
        self.inputs = inputs
        self.is_torch = not isinstance(next(iter(inputs.values())), NumpyView)
        self.score: Mod | None = None
        self.mask: Mod | None = None
        self.blocks: View | None = None
        self.block_size: Ints = (0, 0)
        if score_mod is not None:
            self.set_score(trace("score_mod", score_mod, real, self.is_torch))
        if mask_mod is not None:
            self.set_mask(trace("mask_mod", mask_mod, real, self.is_torch))

    def set_score(self, mod: Mod) -> None:
        self.score = mod
        self.inputs.update(mod.inputs())

    def set_mask(self, mod: Mod, blocks: View | None = None, block_size: Ints = (0, 0)) -> None:
        self.mask, self.blocks, self.block_size = mod, blocks, block_size
        self.inputs.update(mod.inputs())

    def programs(self) -> dict[str, Program]:
        """As fields of a spec."""
        return {mod.name: mod.program for mod in (self.score, self.mask) if mod}

    def values(self) -> Ints:
        pointers = (mod.words.pointer if mod else 0 for mod in (self.score, self.mask))
        return (*pointers, *operand(self.blocks, 3), *self.block_size)

    def fault(self) -> ModIndexError:
        return fault(self.score, self.mask)


NO_MODS = (0,) * 9
