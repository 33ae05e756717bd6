"""The Relax operators that are written as simpler ones, which then fuse with their neighbours."""

# Each adds its operators to `EXPANSIONS`.
from tvm_attn.relax.backend.expansions import (  # noqa: F401
    elementwise,
    movement,
    normalization,
    ordering,
    resize,
    scatters,
    windows,
)
from tvm_attn.relax.backend.expansions.table import EXPANSIONS

__all__ = ["EXPANSIONS"]
