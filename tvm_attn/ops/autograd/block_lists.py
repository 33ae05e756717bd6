"""Sorts a mask's blocks into the lists that PyTorch's `BlockMask` holds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvm_attn.ops.autograd import common, flex
from tvm_attn.ops.block_mask import BlockMask, blocks_shape
from tvm_attn.parameters import HIDES, SHOWS
from tvm_attn.runtime.tensors import Ints
from tvm_attn.tracing.trace import Mod


class Settings(NamedTuple):
    shape: Ints
    block_size: Ints
    separates_full: bool  # Without this, the full blocks are listed among the partial ones.
    device: torch.device


def block_lists(mod: Mod, settings: Settings) -> list[Tensor]:
    """Returns counts and indices: by query block and by key block, partial and then full."""
    shape, block_size, separates_full, device = settings
    sorted_here = BlockMask(None, shape, block_size).own_states(mod)
    states = common.as_tensor("block_mask", sorted_here.tensor).to(device)
    is_full = states == SHOWS
    # PyTorch's kernels read a full block to its end, so one that a length cuts off is partial.
    is_full[:, :, shape[2] // block_size[0] :] = False
    is_full[:, :, :, shape[3] // block_size[1] :] = False
    is_shown = states != HIDES
    kinds = (is_shown ^ is_full, is_full) if separates_full else (is_shown,)
    lists = [x for kind in kinds for rows in (kind, kind.mT) for x in _listed(rows.contiguous())]
    return [x.expand(*shape[:2], *x.shape[2:]).contiguous() for x in lists]


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's count of chosen columns, and all its columns with the chosen first."""
    if not chosen.is_cpu:
        return chosen.sum(-1).int(), (~chosen).byte().argsort(dim=-1, stable=True).int()
    # NumPy sorts booleans in linear time.
    rows = chosen.numpy()
    lists = np.count_nonzero(rows, -1), np.argsort(~rows, -1, kind="stable")
    counts, indices = (torch.from_numpy(x.astype(np.int32)) for x in lists)
    return counts, indices


@torch.library.custom_op("tvm_attn::block_lists", mutates_args=())
def recorded(
    tables: list[Tensor],
    mods: str,
    shape: list[int],
    block_size: list[int],
    separates_full: bool,
    device: torch.device,
) -> list[Tensor]:
    (mod,) = flex.unpacked(tables, mods)
    return block_lists(mod, Settings(tuple(shape), tuple(block_size), separates_full, device))


@recorded.register_fake
def _(
    tables: list[Tensor],
    mods: str,
    shape: list[int],
    block_size: list[int],
    separates_full: bool,
    device: torch.device,
) -> list[Tensor]:
    batch, heads, down, across = blocks_shape(tuple(shape), tuple(block_size))
    sizes = [(down,), (down, across), (across,), (across, down)] * (2 if separates_full else 1)
    return [torch.empty(batch, heads, *x, dtype=torch.int32, device=device) for x in sizes]
