"""The attention function, which computes what a model's own `eager` function would."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops import decode, forward
from tvm_attn.ops.probabilities import attention_probabilities
from tvm_attn.torch import autocast
from tvm_attn.transformers import block_sparse, keywords
from tvm_attn.transformers.formats import NarrowStates
from tvm_attn.transformers.lazy import unwritten, written
from tvm_attn.transformers.lazy_mask import LazyMask, MaskContents
from tvm_attn.transformers.mixed_batch import MixedBatch
from tvm_attn.transformers.visibility import Visibility

# With more queries, widening a 16-bit cache once costs little beside the attention itself.
_MOST_DECODED_QUERIES = 64


def attention_forward(
    quantize: str | None,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    block_indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B,H,L,D]` and returns `[B,L,H,Dv]`, and the probabilities if they are wanted."""
    keywords.refuse_unknown(module, options, has_mask=attention_mask is not None)
    if query.shape[0] == 1:  # learned queries are shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    query, key, value = autocast(query, key, value)
    head_sinks, row_sinks = _split_sinks(s_aux, sinks, query)
    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "sinks": head_sinks}
    dropout = dropout if getattr(module, "training", True) else 0.0
    wants_weights = options.get("output_attentions") or _is_collecting_attentions()
    # The kernels that read a cache in place take none of these.
    is_plain = not (quantize or dropout or wants_weights) and row_sinks is None

    batch = unwritten(attention_mask)
    has_extras = position_bias is not None or block_indices is not None
    if isinstance(batch, MixedBatch) and is_plain and not has_extras:
        return batch.attend(query, key, value, **scores), None

    given: Tensor | MaskContents | None = attention_mask
    if block_indices is not None:
        given = block_sparse.mask(module, query, key, attention_mask, block_indices, options)
    elif attention_mask is None:
        given = keywords.declared_mask(module, query, key, is_causal)
    seen, empty_rows, bias = _read_mask(given, query, key)
    bias = _join(bias, position_bias)
    if head_sinks is not None or row_sinks is not None:
        empty_rows = None  # a sink takes all the weight of such a row
    if seen.offsets is not None and (bias is not None or quantize or row_sinks is not None):
        seen = seen.as_pairs()  # `varlen_attention` takes none of these

    narrow = [x for x in map(unwritten, (key, value)) if isinstance(x, NarrowStates)]
    has_scales = any(x.scales is not None for x in narrow)
    if (
        narrow
        and (has_scales or seen.queries <= _MOST_DECODED_QUERIES)
        and is_plain
        and empty_rows is None
        and _suits_decode(query, seen, key, value, bias, head_sinks)
    ):
        return _decode(query, key, value, seen, bias, **scores), None

    # As [B,L,H,D] views, the result comes out in the layout that the model wants next.
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if seen.offsets is None:
        out, share = _attend(
            q, k, v, seen, bias, row_sinks, **scores, dropout_p=dropout, quantize=quantize
        )
    else:
        out, share = _attend_packed(q, k, v, seen, **scores, dropout_p=dropout), None
    if share is not None:
        out = (out * share.transpose(1, 2)).to(out.dtype)
    if empty_rows is not None:
        # `eager` hides keys by a finite number, so a row with none to see weighs them all alike.
        mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
        out = torch.where(empty_rows.transpose(1, 2), mean.to(out.dtype), out)
    if not wants_weights:
        return out, None

    mask = _join(seen.as_pairs().shown, bias)
    weights = attention_probabilities(q, k, mask=mask, **scores, layout="blhd")
    if share is not None:
        weights = (weights * share).to(weights.dtype)
    if empty_rows is not None:
        weights = weights.masked_fill(empty_rows, 1 / max(seen.keys, 1))
    return out, weights


def _read_mask(
    mask: Tensor | MaskContents | None, query: Tensor, key: Tensor
) -> tuple[Visibility, Tensor | None, Tensor | None]:
    """The visibility, its rows that see no key, and what the mask says beyond that."""
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if isinstance(mask, LazyMask):
        mask = mask.contents
    if isinstance(mask, MaskContents):
        seen = mask.visibility
        if not mask.is_written and (seen.batch, seen.queries, seen.keys) == (batch, queries, keys):
            return seen, mask.empty_rows, None
        mask = mask.write()
    if mask is not None:
        mask = written(mask)[..., :keys]
        if mask.dtype != torch.bool and not mask.is_floating_point():
            mask = mask.to(query.dtype)
    return Visibility(batch, queries, keys, query.device), None, mask


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    bias: Tensor | None,
    row_sinks: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output without `row_sinks`, and the share of each row that they leave, as `[B,H,L,1]`."""
    mask = _join(seen.shown, bias)
    end = seen.shift + seen.queries
    if seen.right == 0 and end < seen.keys:  # a static cache has slots that are not filled yet
        k, v = k[:, :end], v[:, :end]
        mask = None if mask is None else mask[..., :end]
    align = "top_left" if seen.shift == 0 else "bottom_right"
    options |= {"mask": mask, "align": align, "layout": "blhd", **_band(seen)}
    if row_sinks is None:
        return forward.attention(q, k, v, **options), None
    out, lse = forward.attention(q, k, v, **options, return_lse=True)
    return out, torch.sigmoid(lse[..., None] - row_sinks)


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, seen: Visibility, **options: Any) -> Tensor:
    batch_and_length, offsets = q.shape[:2], seen.offsets
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out: Tensor = forward.varlen_attention(q, k, v, offsets, offsets, **_band(seen), **options)
    return out.unflatten(0, batch_and_length)


def _suits_decode(query: Tensor, seen: Visibility, *others: Tensor | None) -> bool:
    """`decode` has no gradient, and takes the queries for the last tokens."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, *others)):
        return False
    is_last = not seen.has_band or seen.shift + seen.queries == seen.keys
    return is_last and seen.offsets is None


def _decode(
    query: Tensor, key: Tensor, value: Tensor, seen: Visibility, bias: Tensor | None, **options: Any
) -> Tensor:
    """`decode` widens each key as it reads it, so a narrow cache is never copied."""
    lengths = torch.full((seen.batch,), seen.keys, device=query.device)
    options |= {"mask": _join(seen.shown, bias), **_band(seen)}
    (key, k_scale), (value, v_scale) = _as_stored(key), _as_stored(value)
    out: Tensor = decode.decode(
        query, key, value, lengths, k_scale=k_scale, v_scale=v_scale, **options
    )
    return out.transpose(1, 2).contiguous()


def _as_stored(states: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns keys or values as a cache, and its scales."""
    contents = unwritten(states)
    if isinstance(contents, NarrowStates):
        return contents.stored, contents.scales
    return written(states), None


def _band(seen: Visibility) -> dict[str, Any]:
    causal = seen.right == 0
    right = None if causal else seen.right
    has_window = seen.left is not None or right is not None
    return {"causal": causal, "window": (seen.left, right) if has_window else None}


def _join(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """Returns one mask that does the work of both. Beside a mask, `bias` has to hold floats."""
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias


def _split_sinks(
    s_aux: Tensor | None, sinks: Tensor | None, query: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Sinks as `[H]`, which the kernels take, or else as logits that broadcast to `[B,H,L,1]`."""
    if s_aux is not None and sinks is not None:
        raise ValueError("sinks: got both `sinks` and `s_aux`, expected one of them")
    logits = s_aux if sinks is None else sinks
    if logits is None:
        return None, None
    if logits.ndim == 4 and (sinks is not None or logits.shape != (1, query.shape[1], 1, 1)):
        return None, logits.logsumexp(-1, keepdim=True)
    if logits.numel() != query.shape[1]:
        raise ValueError(f"sinks: got shape {tuple(logits.shape)}, expected [H] or [B,H,L,1]")
    return logits.reshape(-1), None


def _is_collecting_attentions() -> bool:
    """Some models, such as GPT-2, do not pass `output_attentions` on."""
    collector = getattr(
        sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None
    )
    if collector is None or torch.compiler.is_compiling():
        return False
    return any("attentions" in name for name in collector.get() or ())
