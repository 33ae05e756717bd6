"""Decoding over a cache whose sequences are sharded across `torch.distributed` ranks."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.checks import Window
from tvm_attn.ops.decode import open_cache
from tvm_attn.ops.decoding import Decoding
from tvm_attn.ops.merge import merge_states
from tvm_attn.ops.results import hand_over
from tvm_attn.runtime.device import synchronize
from tvm_attn.runtime.tensors import describe
from tvm_attn.spec import INDICES

__all__ = ["decode"]
_FAILED = -1  # A rank sends this in place of its sizes if it has refused its shard.
_SIZES = 5  # B, H, L, Dv and the bytes of a sum


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    later_keys: Tensor | None = None,
    page_table: Tensor | None = None,
    mask: Tensor | None = None,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    partition_size: int | None = None,
    return_lse: bool = False,
) -> Any:
    """`tvm_attn.decode` over all ranks' keys. Each rank passes the same q and gets the same result.

    The caches, `lengths`, tables, scales and mask describe this rank's shard, which may be empty.

    Args:
        group: the process group; by default all ranks.
        later_keys: `[B]` keys that come after this shard in each sequence. Needed for a window, or
            for more than one query. Otherwise the keys may be dealt out in any order.
    """
    place = q.device if isinstance(q, Tensor) else "cpu"
    try:
        if not isinstance(q, Tensor):
            raise TypeError(f"q: got {type(q).__name__}, expected a torch tensor")
        query, cache = open_cache(q, k_cache, v_cache, lengths, page_table, k_scale, v_scale)
        rows = query.shape[:3]
        width = cache.dims[1]
        if later_keys is not None:
            checks.counts("later_keys", cache.add("later_keys", later_keys, INDICES))
        elif rows[2] > 1 or window is not None:
            raise ValueError("later_keys: got None, expected counts for a window or more queries")
        call = Decoding(
            cache,
            rows,
            query.dtype,
            mask=mask,
            window=window,
            scale=scale,
            softcap=softcap,
            partition_size=partition_size,
        )
        if sinks is not None:
            cache.inputs["sinks"], sink_logits = checks.sinks(sinks, rows[1])
        scalars.flag("return_lse", return_lse)
        # One message holds the unrounded outputs, each row's log of its sum and its maximum, and
        # how many queries have a key here.
        sizes = [math.prod(rows) * width, math.prod(rows), math.prod(rows), rows[0]]
        message = torch.zeros(sum(sizes), dtype=getattr(torch, call.real), device=place)
        out, log_sum, row_max, held = message.split(sizes)
        parts = [out.view(*rows, width), log_sum.view(rows)]
        if call.kernel.takes("peak"):
            parts.append(row_max.view(rows))
        call.run(query, *(describe("result", part) for part in parts))
        held[...] = torch.from_numpy(cache.inputs["lengths"].numpy().clip(max=rows[2]))
        if query.device:  # so that a refusal reaches the other ranks
            synchronize()
    except Exception:  # The other ranks are waiting, and have to hear of it.
        _gather(torch.tensor([_FAILED] * _SIZES, device=place), group)
        raise
    _require_agreement([*rows, width, message.element_size()], place, group)

    outs, log_sums, maxima, held = _gather(message, group).split(sizes, 1)
    outs = outs.unflatten(1, (*rows, width))
    log_sums, maxima = log_sums.unflatten(1, rows), maxima.unflatten(1, rows)
    if sinks is not None:  # A sink is one more part, with no value. Idle rows go without.
        is_idle = held.sum(0)[:, None, None] + torch.arange(-rows[2], 0, device=place) < 0
        logits = torch.tensor(sink_logits.numpy()).to(maxima)[:, None].expand(rows)
        is_absent = is_idle | (logits == -math.inf)
        outs = torch.cat([outs, torch.zeros_like(outs[:1])])
        log_sums = torch.cat([log_sums, torch.where(is_absent, -math.inf, 0).to(log_sums)[None]])
        maxima = torch.cat([maxima, logits[None]])
    # Each lse is taken relative to the largest maximum, beside which it would lose its sum.
    maxima = maxima.masked_fill(log_sums == -math.inf, torch.finfo(maxima.dtype).min)
    largest = maxima.amax(0)
    merged, merged_lse = merge_states(outs, log_sums + (maxima - largest))
    merged_lse += largest
    results = [describe("result", x) for x in (merged.to(q.dtype), merged_lse)]
    output, lse = (hand_over(x, query, cache.inputs) for x in results)
    return (output, lse) if return_lse else output


def _gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    everyone = own.new_empty(dist.get_world_size(group), len(own))
    dist.all_gather(list(everyone), own, group)
    return everyone


def _require_agreement(
    own: list[int], place: torch.device | str, group: dist.ProcessGroup | None
) -> None:
    """Raises unless all ranks have the same sizes, since the exchange would hang or abort."""
    for rank, other in enumerate(_gather(torch.tensor(own, device=place), group).tolist()):
        if other[0] == _FAILED:
            raise ValueError(f"rank {rank} refused its shard; its error says why")
        if other != own:
            raise ValueError(
                f"q, v_cache: got B, H, L, Dv and bytes of a sum {other} on rank {rank}, "
                f"expected this rank's {own}"
            )
