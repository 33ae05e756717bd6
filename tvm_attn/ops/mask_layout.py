"""Fits a block mask, ours or PyTorch's, to the sizes of a call."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm_attn.ops import checks
from tvm_attn.ops.block_mask import BlockMask, blocks_shape
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.memory import require_device
from tvm_attn.parameters import HIDES, MOST_POSITIONS, SHOWS
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import Ints, View, describe
from tvm_attn.tracing.trace import Mod, ModFunction


class SortedMod:
    """Marks the mod of a PyTorch mask that was sorted here, and so may be sorted again.

    The mark is on the mod, since PyTorch passes that on when it copies a mask.
    """

    def __init__(self, mask_mod: ModFunction) -> None:
        self.mask_mod = mask_mod

    def __call__(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return self.mask_mod(b, h, q_idx, kv_idx)


class MaskLayout(NamedTuple):
    """All of a block mask but its mod."""

    shape: Ints
    block_size: Ints
    # PyTorch's counts and indices of the partial blocks, and then any of the full ones.
    lists: Sequence[Tensor]
    # The blocks follow from the mod alone, which need not hold for lists that PyTorch has made.
    is_sorted_here: bool


def layout_of(mask: Any) -> MaskLayout:
    if isinstance(mask, BlockMask):
        return MaskLayout(mask.shape, mask.block_size, [], True)
    if not all(hasattr(mask, name) for name in ("kv_indices", "BLOCK_SIZE", "seq_lengths")):
        expected = "a BlockMask, from create_block_mask here or in PyTorch"
        raise TypeError(f"block_mask: got {type(mask).__name__}, expected {expected}")
    if mask.mask_mod is None:
        raise TypeError("block_mask: got one whose mask_mod is None, expected a function")
    lists = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_indices is not None:
        lists += [mask.full_kv_num_blocks, mask.full_kv_indices]
    shape = (1, 1, *mask.shape)[-max(len(mask.shape), 4) :]
    return MaskLayout(shape, tuple(mask.BLOCK_SIZE), lists, isinstance(mask.mask_mod, SortedMod))


def fit(
    mod: Mod,
    layout: MaskLayout,
    scores: Ints,
    real: str,
    device: Device | None,
    mask: object = None,
) -> tuple[Mod, View]:
    """Returns the mod and the blocks' states for a call. A `mask` of ours remembers its states.

    Neighbouring sequences, or heads, share an entry of a mask that has fewer. The mod of PyTorch's
    mask still gets the query's b and h, as it does in PyTorch.
    """
    shape = _checked_shape(layout, scores)
    for name, view in mod.inputs().items():
        if view.device:
            require_device(name, view, "q", device)
    is_listed = bool(layout.lists)
    for index, own, size in zip("bh", shape, scores, strict=False):
        if layout.is_sorted_here and own != size and mod.uses(index):
            if own == 1 or layout.lists:  # The mod tells apart those that were to share the mask.
                is_listed = False
            else:
                mod = mod.reindexed(index, "floordiv", size // own)
    if is_listed:
        states = _from_lists(layout.lists, blocks_shape(shape, layout.block_size), scores)
        require_device("block_mask", states, "q", device)
        return mod, states
    if not isinstance(mask, BlockMask):
        mask = BlockMask(None, shape, layout.block_size)
    return mod, mask.states_for(mod, real, scores, device)


def _checked_shape(layout: MaskLayout, scores: Ints) -> Ints:
    shape = tuple(layout.shape)
    if layout.lists and tuple(layout.block_size) == (MOST_POSITIONS,) * 2:
        shape = (*shape[:-2], *scores[2:])  # PyTorch's mask of one huge block suits any lengths.
    divides = (
        own in (1, size) or (0 < own < size and size % own == 0)
        for own, size in zip(shape[:2], scores, strict=False)
    )
    if shape[2:] != scores[2:] or not all(divides):
        expected = f"[B, H, L, S] = {scores}, or divisors of B and H"
        raise ValueError(f"block_mask: got one built for {shape}, expected {expected}")
    return shape


def _from_lists(lists: Sequence[Tensor], shape: Ints, scores: Ints) -> View:
    """Turns PyTorch's lists of each row's partial and full blocks into states.

    The unused entries of those lists are scattered to a spare last column.
    """
    torch: Any = sys.modules["torch"]
    states = lists[0].new_full((*shape[:3], shape[3] + 1), HIDES, dtype=torch.uint8)
    for counts, indices, state in zip(
        lists[::2], lists[1::2], (SHOWS | HIDES, SHOWS), strict=False
    ):
        if not counts.numel() == math.prod(indices.shape[:-1]) == math.prod(shape[:3]):
            raise ValueError(
                f"block_mask: got counts of shape {tuple(counts.shape)} and indices of shape "
                f"{tuple(indices.shape)}, expected a row for each of {shape[:3]} query blocks"
            )
        can_read = checks.can_read(describe("block_mask", indices))
        if can_read and counts.numel():  # A sparse mask uses only its first columns.
            indices = indices[..., : max(int(counts.max()), 0)]
        indices = indices.reshape(*shape[:3], indices.shape[-1])
        columns = torch.arange(indices.shape[-1], device=indices.device)
        is_listed = columns < counts.reshape(*shape[:3], 1)
        is_inside = (indices >= 0) & (indices < shape[3])
        if can_read and len(outside := indices[is_listed & ~is_inside]):
            raise ValueError(
                f"block_mask: got key block {int(outside[0])}, expected 0 to {shape[3] - 1}"
            )
        states.scatter_(3, torch.where(is_listed & is_inside, indices, shape[3]).long(), state)
    for axis in (0, 1):
        if 1 < shape[axis] < scores[axis]:
            states = states.repeat_interleave(scores[axis] // shape[axis], axis)
    return describe("block_mask", states)
