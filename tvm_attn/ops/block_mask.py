"""`create_block_mask` and its result."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.dispatch import uncompiled
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import clear, copy_into, placed, require_device
from tvm_attn.ops.mods import Captures
from tvm_attn.parameters import HIDES, MOST_POSITIONS, SERIAL_WORK, SHOWS
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import Ints, NumpyView, View, describe
from tvm_attn.spec import NO_DIMS, Program
from tvm_attn.tracing.trace import Mod, fault, trace

_PICTURE = {SHOWS: "██", SHOWS | HIDES: "░░", HIDES: "  "}
_MOST_PICTURE_CELLS = 32  # along each side
_MOST_PICTURES = 4


class _Sorted(NamedTuple):
    """The states of a mask's blocks on each device, and all that they were computed from."""

    key: tuple[Program, str, Ints]  # the mod's program, the dtype of its floats, and the shape
    values: list[object]  # These are the values that the mod had captured.
    mod: Mod  # This keeps its tensors alive, so that no others can take their addresses.
    states: dict[Device | None, View]


class BlockMask:
    """A mask mod, with each block of pairs sorted into empty, full or partial.

    `shape` is (B, H, L, S), with 1 for a batch or heads that share the mask.
    """

    def __init__(self, mask_mod: Callable[..., Any], shape: Ints, block_size: Ints) -> None:
        self.mask_mod = mask_mod
        self.shape = shape
        self.block_size = block_size
        self._sorted: _Sorted | None = None

    def sparsity(self) -> float:
        """Return the percentage of blocks that are empty."""
        states = self._states()
        return 100 * float((states == HIDES).mean()) if states.size else 0.0

    def to_dense(self) -> np.ndarray:
        """Return which blocks are not empty, as `[B, H, query blocks, key blocks]`."""
        shown: np.ndarray = self._states() != HIDES
        return shown

    def to_string(self) -> str:
        """Draw the first heads, with full blocks dark and partial ones light."""
        states = self._states()
        if not states.size:
            return ""
        lines = []
        cell_blocks = -(-max(states.shape[2:]) // _MOST_PICTURE_CELLS)
        for b, h in list(np.ndindex(states.shape[:2]))[:_MOST_PICTURES]:
            cells = states[b, h]
            for axis in (0, 1):
                starts = range(0, cells.shape[axis], cell_blocks)
                cells = np.bitwise_or.reduceat(cells, starts, axis)
            lines += [f"({b}, {h})", *("".join(map(_PICTURE.__getitem__, row)) for row in cells)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.2f}%)"

    def __str__(self) -> str:
        return f"{self!r}\n{self.to_string()}"

    def states_for(self, mod: Mod, real: str, rows: Ints, device: Device | None) -> View:
        """Returns the blocks' states for a call whose `rows` start with B and H.

        They are sorted again if the mod or anything that it captures has changed, or if the mod
        tells apart the sequences or heads that were to share the mask.
        """
        used = {x.op for x in mod.program}
        shape = (*(rows[n] if "bh"[n] in used else self.shape[n] for n in (0, 1)), *self.shape[2:])
        if not any(x.kind == "float" for x in mod.program):
            real = "float32"
        key = mod.program, real, shape
        values = [_snapshot(x) if isinstance(x, View) else x for x in mod.captures]
        # A graph has to make its own states, each time that it is replayed.
        is_capturing = bool(device and device.is_capturing)
        known = self._sorted
        home = _home_of(mod)
        if (
            (is_capturing and home)
            or not known
            or known.key != key
            or not all(map(_is_same, known.values, values))
        ):
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in values]
            known = _Sorted(key, copies, mod, {home: self._sort(mod, real, shape, home)})
            if not (is_capturing and home):
                self._sorted = known
        states = known.states.get(device)
        if home and not states:  # They were sorted on another stream.
            states = self._sort(mod, real, shape, device)
        elif device and not home and (is_capturing or not states):
            states = device.empty(known.states[None].shape, "uint8")
            copy_into(states, placed(known.states[None].numpy(), device))
        assert states
        return states if is_capturing else known.states.setdefault(device, states)

    def _sort_now(self) -> View:
        mod = trace("mask_mod", self.mask_mod, "float32", "torch" in sys.modules)
        return self.states_for(mod, "float32", self.shape, _home_of(mod))

    def _states(self) -> np.ndarray:
        return self._sort_now().numpy()

    def _sort(self, mod: Mod, real: str, shape: Ints, device: Device | None) -> View:
        size = _blocks_shape(shape, self.block_size)
        states = clear(
            device.empty(size, "uint8") if device else NumpyView(np.empty(size, np.uint8))
        )
        if 0 not in size:
            kernel = find_kernel(
                "sort_blocks",
                real,
                NO_DIMS,
                mask=None,
                softcap=False,
                target=target_of(device),
                mask_mod=mod.program,
            )
            captures = Captures(mod, device)
            arguments: Arguments = {
                **dict(zip(("batch", "heads", "queries", "keys"), shape, strict=True)),
                "mask_captures": captures.words.pointer,
                "blocks": operand(states, 3),
                "query_block": self.block_size[0],
                "key_block": self.block_size[1],
            }
            if kernel(workers(device, math.prod(shape) > SERIAL_WORK), arguments):
                raise fault(mod)
        return states


def _home_of(mod: Mod) -> Device | None:
    """Returns the device of the mod's tensors, which is where its blocks are sorted."""
    on_gpus = {name: view for name, view in mod.inputs().items() if view.device}
    for name, view in on_gpus.items():
        require_device(name, view, *next((x, one.device) for x, one in on_gpus.items()))
    return next((view.device for view in on_gpus.values()), None)


def _snapshot(table: View) -> object:
    """Returns a table's bits, or on a GPU its version, since reading it there would wait."""
    return (table.version() or object()) if table.device else table.distinct_bits()


def _blocks_shape(shape: Ints, block_size: Ints) -> Ints:
    return (*shape[:2], *(-(-n // size) for n, size in zip(shape[2:], block_size, strict=True)))


def _is_same(old: Any, new: object) -> bool:
    return bool(np.array_equal(old, new) if isinstance(new, np.ndarray) else old == new)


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
    shape = tuple(scalars.integer(x, size, 0, MOST_POSITIONS) for x, size in sizes.items())
    is_pair = isinstance(block_size, tuple | list) and len(block_size) == 2
    sides: Any = block_size if is_pair else (block_size,) * 2
    sides = tuple(scalars.integer("block_size", side, 1, MOST_POSITIONS) for side in sides)
    mask = BlockMask(mask_mod, shape, sides)
    mask._sort_now()
    return mask


def open_block_mask(
    mask: Any, scores: Ints, real: str, is_torch: bool, device: Device | None
) -> tuple[Mod, View, Ints]:
    """Returns the traced mod, the blocks' states and their size, for our mask or PyTorch's."""
    if isinstance(mask, BlockMask):
        shape = mask.shape
        size = mask.block_size
    elif all(hasattr(mask, name) for name in ("kv_indices", "BLOCK_SIZE", "seq_lengths")):
        shape = (1, 1, *mask.shape)[-max(len(mask.shape), 4) :]
        size = tuple(mask.BLOCK_SIZE)
    else:
        expected = "a BlockMask, from create_block_mask here or in PyTorch"
        raise TypeError(f"block_mask: got {type(mask).__name__}, expected {expected}")
    if shape[2:] != scores[2:] or any(shape[n] not in (1, scores[n]) for n in (0, 1)):
        expected = f"[B or 1, H or 1, L, S] = {scores}"
        raise ValueError(f"block_mask: got one built for {shape}, expected {expected}")
    mod = trace("mask_mod", mask.mask_mod, real, is_torch)
    for name, view in mod.inputs().items():
        if view.device:
            require_device(name, view, "q", device)
    if isinstance(mask, BlockMask):
        return mod, mask.states_for(mod, real, scores, device), size
    states = _from_torch(mask, _blocks_shape(shape, size))
    require_device("block_mask", states, "q", device)
    return mod, states, size


def _from_torch(mask: Any, shape: Ints) -> View:
    """Turns PyTorch's lists of each row's partial and full blocks into states.

    The unused entries of those lists are scattered to a spare last column.
    """
    torch: Any = sys.modules["torch"]
    states = mask.kv_indices.new_full((*shape[:3], shape[3] + 1), HIDES, dtype=torch.uint8)
    for prefix, state in (("", SHOWS | HIDES), ("full_", SHOWS)):
        counts, indices = (getattr(mask, f"{prefix}kv_{x}") for x in ("num_blocks", "indices"))
        if indices is None:
            continue
        if math.prod(indices.shape[:-1]) != math.prod(shape[:3]):
            expected = f"a row for each of {shape[:3]} query blocks"
            raise ValueError(
                f"block_mask: got indices of shape {tuple(indices.shape)}, expected {expected}"
            )
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        is_inside = (indices >= 0) & (indices < shape[3])
        if checks.can_read(describe("block_mask", indices)):
            outside = indices[is_listed & ~is_inside]
            if len(outside):
                raise ValueError(
                    f"block_mask: got key block {int(outside[0])}, expected 0 to {shape[3] - 1}"
                )
        blocks = torch.where(is_listed & is_inside, indices, shape[3]).long()
        states.scatter_(3, blocks.reshape(*shape[:3], indices.shape[-1]), state)
    return describe("block_mask", states)
