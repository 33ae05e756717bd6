"""`create_block_mask` and its result."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from tvm_attn.ops import scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.dispatch import uncompiled
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import clear, copy_into, placed, require_device
from tvm_attn.ops.mods import Captures
from tvm_attn.parameters import HIDES, MOST_POSITIONS, SERIAL_WORK, SHOWS
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import Ints, NumpyView, View
from tvm_attn.spec import NO_DIMS, Program
from tvm_attn.tracing.trace import Mod, ModFunction, fault, trace
from tvm_attn.tracing.values import is_compiled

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

    def __init__(self, mask_mod: ModFunction | None, shape: Ints, block_size: Ints) -> None:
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

        Sequences and heads share them unless the mod tells them apart. They are sorted again if
        the mod or anything that it captures has changed.
        """
        shape = (*(rows[n] if mod.uses("bh"[n]) else 1 for n in (0, 1)), *self.shape[2:])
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

    def own_states(self, mod: Mod) -> View:
        """Returns the states for the mask's own shape, on the device of the mod's tensors."""
        return self.states_for(mod, "float32", self.shape, _home_of(mod))

    @uncompiled
    def _sort_now(self) -> View:
        return self.own_states(trace("mask_mod", self.mask_mod, "float32", "torch" in sys.modules))

    def _states(self) -> np.ndarray:
        return np.broadcast_to(self._sort_now().numpy(), blocks_shape(self.shape, self.block_size))

    def _sort(self, mod: Mod, real: str, shape: Ints, device: Device | None) -> View:
        size = blocks_shape(shape, self.block_size)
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


def blocks_shape(shape: Ints, block_size: Ints) -> Ints:
    return (
        *shape[:2],
        *((n + size - 1) // size for n, size in zip(shape[2:], block_size, strict=True)),
    )


def _is_same(old: Any, new: object) -> bool:
    return bool(np.array_equal(old, new) if isinstance(new, np.ndarray) else old == new)


def create_block_mask(
    mask_mod: ModFunction,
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
    mask = BlockMask(mask_mod, *checked_sizes({"B": B, "H": H, "L": L, "S": S}, block_size))
    if not is_compiled():  # In a graph, `flex_attention` sorts the blocks.
        mask._sort_now()
    return mask


def checked_sizes(
    sizes: dict[str, int | None], block_size: object, block_name: str = "block_size"
) -> tuple[Ints, Ints]:
    """Returns a mask's shape, from its four sizes by name, and the two sides of its blocks."""
    shape = tuple(
        1 if size is None and n < 2 else scalars.integer(name, size, 0, MOST_POSITIONS)
        for n, (name, size) in enumerate(sizes.items())
    )
    is_pair = isinstance(block_size, tuple | list) and len(block_size) == 2
    sides: Any = block_size if is_pair else (block_size,) * 2
    return shape, tuple(scalars.integer(block_name, side, 1, MOST_POSITIONS) for side in sides)
