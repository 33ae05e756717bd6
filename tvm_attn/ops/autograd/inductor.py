"""Makes Inductor write a view of a cache at the view's own offset.

Inductor rebuilds a view that an operator writes, such as `caches[layer]`, from its base and
`aten.sym_storage_offset`. PyTorch 2.13 has no lowering for that, and its fallback always gives 0.
So with dynamic sizes, every layer would write into the first one's cache.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


def keep_offsets(written: Iterable[Tensor | None]) -> None:
    """Importing Inductor is slow, so that waits for a graph with a symbolic offset."""
    if any(x is not None and isinstance(x.storage_offset(), torch.SymInt) for x in written):
        _register_lowering()


@functools.cache
def _register_lowering() -> None:
    with _disable_current_modes():  # The modules must not make fake tensors as they load.
        from torch._inductor.lowering import register_lowering
        from torch._inductor.virtualized import V

    def traced_offset(view: object) -> object:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    register_lowering(torch.ops.aten.sym_storage_offset.default)(traced_offset)
