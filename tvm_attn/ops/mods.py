"""The mods of one call."""

from __future__ import annotations

import copy

import numpy as np

from tvm_attn.ops.arguments import operand
from tvm_attn.ops.memory import placed
from tvm_attn.parameters import MOST_POSITIONS
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import Program
from tvm_attn.tracing.trace import Mod, ModFunction, ModIndexError, fault, trace


class Captures:
    """A mod's numbers and tables, on the device of its kernel. They have to outlive the launch."""

    def __init__(self, mod: Mod, device: Device | None) -> None:
        self._tables = [_beside(table, device) for table in mod.tables]
        self.words = placed(mod.words(self._tables), device)


def _beside(table: View, device: Device | None) -> View:
    if 0 in table.shape:  # A load reads the first element even when its index is refused.
        return placed(np.zeros(1), device)
    return table if table.device or not device else placed(table.numpy(), device)


def take(view: View, sequences: range) -> View:
    """Returns these entries of a tensor's first axis."""
    shape = len(sequences), *view.shape[1:]
    return view.part(shape, view.strides, sequences.start * view.strides[0])


class Mods:
    """A call's score mod and mask mod, whose tables are added to `inputs`.

    `extents` are the sizes that the mods' indices run over.
    """

    def __init__(
        self,
        inputs: dict[str, View],
        real: str,
        extents: Ints,
        score_mod: ModFunction | None,
        mask_mod: ModFunction | None = None,
    ) -> None:
        if max(extents) > MOST_POSITIONS:
            raise ValueError(f"q, k: got sizes {extents}, expected at most 2^30 each with a mod")
        self.inputs = inputs
        self.is_torch = type(next(iter(inputs.values()))).__name__ == "TorchView"
        self._captures: dict[str, Captures] = {}
        self.score: Mod | None = None
        self.mask: Mod | None = None
        self.blocks: View | None = None
        self.block_size: Ints = (0, 0)
        if score_mod is not None:
            self.set_score(self._traced("score_mod", score_mod, real))
        if mask_mod is not None:
            self.set_mask(self._traced("mask_mod", mask_mod, real))

    def _traced(self, name: str, mod: ModFunction | Mod, real: str) -> Mod:
        """A compiled graph has traced its mods already."""
        return mod if isinstance(mod, Mod) else trace(name, mod, real, self.is_torch)

    def set_score(self, mod: Mod) -> None:
        self.score = mod
        self.inputs.update(mod.inputs())

    def set_mask(self, mod: Mod, blocks: View | None = None, block_size: Ints = (0, 0)) -> None:
        self.mask = mod
        self.blocks = blocks
        self.block_size = block_size
        self.inputs.update(mod.inputs())

    def of_sequences(self, sequences: range) -> Mods:
        """Returns the mods for a call that has only these of the sequences."""
        part = copy.copy(self)
        part.score, part.mask = (
            mod and mod.reindexed("b", "add", sequences.start) for mod in (self.score, self.mask)
        )
        if self.blocks and self.blocks.shape[0] > 1:
            part.blocks = take(self.blocks, sequences)
        return part

    def programs(self) -> dict[str, Program]:
        """Returns the traced programs, as fields of a spec."""
        return {mod.name: mod.program for mod in (self.score, self.mask) if mod}

    def arguments(self) -> Arguments:
        device = next(iter(self.inputs.values())).device
        mods = {"score_captures": self.score, "mask_captures": self.mask}
        self._captures = {name: Captures(mod, device) for name, mod in mods.items() if mod}
        arguments: Arguments = {name: x.words.pointer for name, x in self._captures.items()}
        if blocks := self.blocks:
            axes = zip(blocks.shape, blocks.strides, strict=True)
            strides = tuple(stride if size > 1 else 0 for size, stride in axes)
            arguments["blocks"] = operand(blocks, 3, strides)
            arguments["query_block"], arguments["key_block"] = self.block_size
        return arguments

    def fault(self) -> ModIndexError:
        return fault(self.score, self.mask)
