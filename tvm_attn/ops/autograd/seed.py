"""Draws the seed of dropout so that a compiled backward pass finds the same one.

To save memory, `torch.compile` may run any operator again in the backward pass. It restores the
generator's state first only for a random operator that is marked for recomputation, as those in a
checkpoint are. `torch.randint` does not serve even then: Inductor replaces it and drops the mark.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy


def draw_seed(place: torch.device | str = "cpu") -> Tensor:
    if not torch.compiler.is_compiling():
        return _random_seed(place)
    # Under `vmap` a random token is batched, or refused, as its `randomness` says.
    new = torch.rand if torch._C._are_functorch_transforms_active() else torch.empty
    return torch.ops.tvm_attn.seed(new((), device=place))


def _random_seed(place: torch.device | str) -> Tensor:
    return torch.randint(2**62, (), device=place)


@torch.library.custom_op(
    "tvm_attn::draw", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _draw(token: Tensor) -> Tensor:
    """The compiler merges calls that have the same arguments, so each gets a token of its own."""
    return _random_seed(token.device)


_draw.register_fake(lambda token: token.new_empty((), dtype=torch.int64))


def _seed(token: Tensor) -> Tensor:
    seed = _draw(token)
    if mode := get_proxy_mode():
        _mark_for_recomputation(mode.tracer.graph)
    return seed


def _mark_for_recomputation(graph: torch.fx.Graph) -> None:
    """The compiler refuses the mark in a graph with no backward pass, which takes no tangents."""
    if any("tangents" in str(node.target) for node in graph.find_nodes(op="placeholder")):
        for node in graph.find_nodes(op="call_function", target=torch.ops.tvm_attn.draw.default):
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


# It is a composite, which an exported program keeps whole and the compiler expands.
torch.library.define(
    "tvm_attn::seed", "(Tensor token) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,)
)
torch.library.impl("tvm_attn::seed", "CompositeImplicitAutograd", _seed)
