"""The sizes of a GPU's memories and instructions, which bound every space."""

from __future__ import annotations

from tvm_attn.spec import KernelSpec

# The shared memory of a block. Every GPU from sm80 on has the first amount.
SHARED_BYTES = {"cuda-sm80": 99 * 1024, "cuda-sm90": 227 * 1024}
TILE_ALIGNMENT = 1024  # a swizzle's period
PANEL = 64  # the columns of one swizzled row
MMA_ROWS = 16
BYTE_TERMS = 32  # One instruction sums so many products of bytes.
# Sums may take so many of a thread's 255 registers. Addresses and operands take the rest.
MOST_SUMS = 160
MOST_TENSOR_COLUMNS = 256  # A wider head's sums do not fit one warp's registers.


def alters_scores(spec: KernelSpec) -> bool:
    """Whether a kernel does more to a score than scale it, which takes registers."""
    return bool(spec.mask or spec.softcap or spec.score_mod or spec.mask_mod)
