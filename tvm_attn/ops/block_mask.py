"""`create_block_mask` and its result."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_attn.ops import checks
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.call import SERIAL_WORK
from tvm_attn.ops.checks import Ints
from tvm_attn.ops.dispatch import uncompiled
from tvm_attn.ops.lookup import find_kernel
from tvm_attn.parameters import HIDES, MOST_POSITIONS, SHOWS
from tvm_attn.runtime.cpu import current_target
from tvm_attn.runtime.tensors import NumpyView, View
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.tracing.trace import Mod, fault, trace

_PICTURE = {SHOWS: "██", SHOWS | HIDES: "░░", HIDES: "  "}
_PICTURE_CELLS, _PICTURES = 32, 4  # the most along a side, and the most heads


class BlockMask:
    """A mask mod, with each block of pairs sorted into empty, full or partial.

    `shape` is (B, H, L, S), with 1 for a batch or heads that share the mask.
    """

    def __init__(self, mask_mod: Any, shape: Ints, block_size: Ints) -> None:
        self.mask_mod, self.shape, self.block_size = mask_mod, shape, block_size
        self._sorted: tuple[Any, list[Any], np.ndarray] | None = None

    def sparsity(self) -> float:
        """The percentage of blocks that are empty."""
        states = self._states()
        return 100 * float((states == HIDES).mean()) if states.size else 0.0

    def to_dense(self) -> np.ndarray:
        """Which blocks are not empty, as `[B, H, query blocks, key blocks]`."""
        shown: np.ndarray = self._states() != HIDES
        return shown

    def to_string(self) -> str:
        """A picture of the first heads: full blocks dark, partial ones light."""
        states, lines = self._states(), []
        step = max(-(-max(states.shape[2:]) // _PICTURE_CELLS), 1)
        for b, h in list(np.ndindex(states.shape[:2]))[: _PICTURES * bool(states.size)]:
            cells = states[b, h]
            for axis in (0, 1):
                cells = np.bitwise_or.reduceat(cells, range(0, cells.shape[axis], step), axis)
            lines += [f"({b}, {h})", *("".join(map(_PICTURE.__getitem__, row)) for row in cells)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.2f}%)"

    def __str__(self) -> str:
        return f"{self!r}\n{self.to_string()}"

    def states_for(self, mod: Mod, real: str, rows: Ints) -> np.ndarray:
        """For a call with this B and H. Sorted again if the mod, or anything that it captures, has
        changed, or if it tells apart the sequences or heads that were to share the mask."""
        used = {x.op for x in mod.program}
        shape = (*(rows[n] if "bh"[n] in used else self.shape[n] for n in (0, 1)), *self.shape[2:])
        uses_floats = any(x.kind == "float" for x in mod.program)
        code = mod.program, real if uses_floats else "float32", shape
        values = [x.distinct_bits() if isinstance(x, View) else x for x in mod.captures]
        known = self._sorted
        if not known or known[0] != code or not all(map(_is_same, known[1], values)):
            copies = [np.array(x) for x in values]
            self._sorted = known = code, copies, self._sort(mod, *code[1:])
        return known[2]

    def _states(self) -> np.ndarray:
        mod = trace("mask_mod", self.mask_mod, "float32", "torch" in sys.modules)
        return self.states_for(mod, "float32", self.shape)

    def _sort(self, mod: Mod, real: str, shape: Ints) -> np.ndarray:
        states = np.zeros(_blocks_shape(shape, self.block_size), np.uint8)
        if states.size:
            kernel = find_kernel(
                "sort_blocks", real, (0, 0), None, False, current_target(), mask_mod=mod.program
            )
            values = (*shape, 0, mod.words.pointer, *operand(NumpyView(states), 3))
            threads = get_num_threads() if np.prod(shape, dtype=float) > SERIAL_WORK else 1
            if kernel(threads, (*values, *self.block_size)):
                raise fault(mod)
        return states


def _blocks_shape(shape: Ints, block_size: Ints) -> Ints:
    return (*shape[:2], *(-(-n // size) for n, size in zip(shape[2:], block_size, strict=True)))


def _is_same(old: np.ndarray, new: Any) -> bool:
    return bool(np.array_equal(old, new) if isinstance(new, np.ndarray) else old.item() == new)


@uncompiled
def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    L: int,
    S: int,
    *,
    block_size: int | tuple[int, int] = 128,
) -> BlockMask:
    """Sort the blocks of `mask_mod(b, h, q_idx, kv_idx)`, which is True for a visible pair.

    A `B` or `H` of None shares one mask among all. `block_size` may be a pair (queries, keys).
    """
    sizes = {"B": 1 if B is None else B, "H": 1 if H is None else H, "L": L, "S": S}
    shape = tuple(checks.integer(x, size, 0, MOST_POSITIONS) for x, size in sizes.items())
    is_pair = isinstance(block_size, tuple | list) and len(block_size) == 2
    sides: Any = block_size if is_pair else (block_size,) * 2
    sides = tuple(checks.integer("block_size", side, 1, MOST_POSITIONS) for side in sides)
    mask = BlockMask(mask_mod, shape, sides)
    mask.to_dense()
    return mask


def open_block_mask(mask: Any, scores: Ints, real: str, is_torch: bool) -> tuple[Mod, View, Ints]:
    """The traced mod, the states broadcast to `scores`' B and H, and the size of a block."""
    if isinstance(mask, BlockMask):
        shape, size = mask.shape, mask.block_size
    elif all(hasattr(mask, name) for name in ("kv_indices", "BLOCK_SIZE", "seq_lengths")):
        shape, size = (1, 1, *mask.shape)[-max(len(mask.shape), 4) :], tuple(mask.BLOCK_SIZE)
    else:
        expected = "a BlockMask, from create_block_mask here or in PyTorch"
        raise TypeError(f"block_mask: got {type(mask).__name__}, expected {expected}")
    if shape[2:] != scores[2:] or any(shape[n] not in (1, scores[n]) for n in (0, 1)):
        expected = f"[B or 1, H or 1, L, S] = {scores}"
        raise ValueError(f"block_mask: got one built for {shape}, expected {expected}")
    mod = trace("mask_mod", mask.mask_mod, real, is_torch)
    is_ours = isinstance(mask, BlockMask)
    states = (
        mask.states_for(mod, real, scores)
        if is_ours
        else _from_torch(mask, _blocks_shape(shape, size))
    )
    return mod, NumpyView(np.broadcast_to(states, (*scores[:2], *states.shape[2:]))), size


def _from_torch(mask: Any, shape: Ints) -> np.ndarray:
    """PyTorch lists each row's partial blocks, and its full ones."""
    states = np.full(shape, HIDES, np.uint8)
    for prefix, state in (("", SHOWS | HIDES), ("full_", SHOWS)):
        counts, indices = (getattr(mask, f"{prefix}kv_{x}") for x in ("num_blocks", "indices"))
        if indices is None:
            continue
        counts, indices = (x.numpy(force=True) for x in (counts, indices))
        is_listed = np.arange(indices.shape[-1]) < counts[..., None]
        if is_listed.size != np.prod(shape[:3]) * indices.shape[-1]:
            expected = f"a row for each of {shape[:3]} query blocks"
            raise ValueError(
                f"block_mask: got indices of shape {indices.shape}, expected {expected}"
            )
        blocks = indices[is_listed]
        for bad in blocks[(blocks < 0) | (blocks >= shape[3])][:1]:
            raise ValueError(f"block_mask: got key block {bad}, expected 0 to {shape[3] - 1}")
        rows = np.nonzero(is_listed.reshape(*shape[:3], indices.shape[-1]))[:3]
        states[(*rows, blocks)] = state
    return states
