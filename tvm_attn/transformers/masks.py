"""The mask function, which finds the band and the packing in what transformers asks for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import masking_utils

from tvm_attn.transformers.lazy_mask import MaskContents, lazy_mask
from tvm_attn.transformers.visibility import Visibility

MaskFunction = Callable[..., Tensor]
# This model's layers read any mask as bools, and so give NaN under `eager` itself.
_READS_BOOLS = getattr(transformers, "NemotronAsrStreamingEncoderConfig", ())


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """The mask that `eager` gets. As there, None shows every key, and so never means causal."""
    request = dict(options, batch_size=batch_size, q_length=q_length, kv_length=kv_length)
    request["device"] = device
    if isinstance(request.get("config"), _READS_BOOLS):
        return masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False})
    if _needs_plain_tensor(request):
        return masking_utils.eager_mask(**request, dtype=dtype)
    everything = Visibility(batch_size, q_length, kv_length, device)
    visibility = _from_mask_function(everything, request) or _from_sdpa_mask(everything, request)
    is_plain = not visibility.has_band and visibility.shown is None and visibility.offsets is None
    if is_plain and request.get("allow_is_bidirectional_skip"):
        return None
    return lazy_mask(MaskContents(visibility, dtype))


def _needs_plain_tensor(request: dict[str, Any]) -> bool:
    """Of the tracers, only `torch.compile` follows a `LazyMask`."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    probe = torch.empty(0, device=request["device"])
    return probe.is_meta or masking_utils.is_tracing(probe)


def _from_sdpa_mask(everything: Visibility, request: dict[str, Any]) -> Visibility:
    shown = masking_utils.sdpa_mask(**request)
    if shown is not None:
        return replace(everything, shown=shown.bool())
    # `sdpa` gets no mask where a single query sees every key, or the mask is top-left causal.
    if request.get("allow_is_bidirectional_skip") or everything.queries == 1:
        return everything
    return replace(everything, right=0)


def _from_mask_function(everything: Visibility, request: dict[str, Any]) -> Visibility | None:
    """The visibility without any L by S tensor, or None if the mask function is not understood."""
    if everything.queries == 1:
        # One row is a key mask already, and offsets that grow would recompile a compiled step.
        return None
    q_offset, kv_offset = request.get("q_offset", 0), request.get("kv_offset", 0)
    if isinstance(q_offset, Tensor):  # a static cache counts its tokens in one
        if torch.compiler.is_compiling():
            return None
        q_offset = int(q_offset)
    function = request.get("mask_function", masking_utils.causal_mask_function)
    visibility = _narrow(replace(everything, shift=q_offset - kv_offset), function)
    if visibility is None or (visibility.offsets is not None and (q_offset or kv_offset)):
        return None
    padding = masking_utils.prepare_padding_mask(
        request.get("attention_mask"), everything.keys, kv_offset
    )
    if padding is None:
        return visibility
    if padding.ndim != 2 or padding.shape[0] != everything.batch or visibility.offsets is not None:
        return None
    shown = padding[:, None, None, kv_offset : kv_offset + everything.keys].bool()
    if not torch.compiler.is_compiling() and shown.all():
        return visibility
    return replace(visibility, shown=shown.clone())  # the caller may reuse its padding mask


def _narrow(seen: Visibility, function: MaskFunction) -> Visibility | None:
    """What `function` leaves of `seen`. transformers builds it from a few kinds of closure."""
    if function is masking_utils.bidirectional_mask_function:
        return seen
    if function is masking_utils.causal_mask_function:
        return _within(seen, right=0)
    if torch.compiler.is_compiling():
        return None  # it cannot look into closures
    if cells := _cells(function, "sliding_window_overlay"):
        return _within(seen, left=cells["sliding_window"] - 1)
    if cells := _cells(function, "sliding_window_bidirectional_overlay"):
        return _within(seen, left=cells["sliding_window"], right=cells["sliding_window"])
    if cells := _cells(function, "and_masks"):
        return _narrow_by_all(seen, cells["mask_functions"])
    return None


def _narrow_by_all(seen: Visibility, functions: tuple[MaskFunction, ...]) -> Visibility | None:
    if len(functions) == 2 and (cells := _cells(functions[1], "packed_sequence_mask_function")):
        return _pack(seen, functions[0], cells["packed_sequence_mask"])
    for function in functions:
        narrowed = _narrow(seen, function)
        if narrowed is None:
            return None
        seen = narrowed
    return seen


def _pack(seen: Visibility, function: MaskFunction, sequences: Tensor) -> Visibility | None:
    """`function` within each of the sequences, which `sequences` numbers as `[B,L]`."""
    if seen.offsets is not None or seen.queries != seen.keys:
        return None
    if sequences.shape != (seen.batch, seen.queries) or (sequences.diff() < 0).any():
        return None
    continues = sequences.diff() == 0
    if cells := _cells(function, "remap_positions_for_packed_sequence"):
        # A band over positions is one over indices where the positions count up by one.
        if (continues & (cells["position_ids"].diff() != 1)).any():
            return None
        function = cells["mask_function"]
    is_start = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    offsets = torch.nn.functional.pad(is_start, (0, 1), value=True).nonzero()[:, 0]
    return _narrow(replace(seen, offsets=offsets), function)


def _within(
    seen: Visibility, left: int | None = None, right: int | None = None
) -> Visibility | None:
    if not all(side is None or (isinstance(side, int) and side >= 0) for side in (left, right)):
        return None
    return replace(seen, left=_nearer(seen.left, left), right=_nearer(seen.right, right))


def _nearer(one: int | None, other: int | None) -> int | None:
    if one is None or other is None:
        return other if one is None else one
    return min(one, other)


def _cells(function: Any, factory: str) -> dict[str, Any]:
    """What a closure holds, by name, if this factory of `masking_utils` made it."""
    code = getattr(function, "__code__", None)
    if code is None or function.__globals__ is not vars(masking_utils):
        return {}
    if not code.co_qualname.startswith(f"{factory}.<locals>."):
        return {}
    values = (cell.cell_contents for cell in function.__closure__)
    return dict(zip(code.co_freevars, values, strict=True))
