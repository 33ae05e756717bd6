"""The options of an attention call that are no tensors."""

from __future__ import annotations

from dataclasses import dataclass

from tvm_attn.ops.checks import Window


@dataclass(slots=True)
class Options:
    """The options as the caller gave them. `Call` checks them, and `attention` describes them."""

    causal: bool = False
    window: Window | None = None
    align: str | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    seed: int | None = None
    layout: str = "bhld"
    quantize: str | None = None
    drawn_seed: object = None  # a tensor on the GPU, which autograd keeps for the backward pass
