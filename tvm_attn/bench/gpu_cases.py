"""The benchmark's cases on a GPU, how each contender runs one, and its float64 result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tvm_attn
from tvm_attn.bench.cases import INT8_SCALE, Attention

GROUPS = ("prefill", "decode", "backward")
CHECKED_ROWS = 64
_TOKENS = 16384
_HIDDEN = 2048
_PAGE = 16
Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Case(Attention):
    masked: bool = False  # A bool mask of [L,S] hides random pairs.
    packed: bool = False  # We run it by `paged_attention`.
    eager: bool = False  # It is timed with its Python, although its group is timed as graphs.

    @property
    def name(self) -> str:
        words = [x for x in ("masked", "packed", "eager") if getattr(self, x)]
        return " ".join([super().name, *words])


def cases(group: str, dtype: str) -> list[Case]:
    if group == "decode":
        long = Case(group, dtype, (1, 32, 8, 1, 32768, 128))
        batch = Case(group, dtype, (32, 32, 8, 1, 2048, 128))
        large = Case(group, dtype, (32, 32, 8, 1, 16384, 128))
        short = Case(group, dtype, (1, 32, 8, 1, 1024, 128))
        return [
            long,
            batch,
            large,
            Case(group, dtype, (8, 8, 1, 1, 16384, 256)),
            short,
            replace(short, eager=True),
            replace(long, page_size=_PAGE),
            replace(batch, page_size=_PAGE),
            replace(large, quantized=True),
            replace(batch, step=True),
            replace(batch, page_size=_PAGE, packed=True),
            Case(group, dtype, (4, 32, 8, 512, 4096, 128), page_size=_PAGE, packed=True),
        ]
    sizes = [(4096, 128), (4096, 64), (4096, 256)]
    if group == "prefill":
        sizes += [(1024, 128), (8192, 128), (16384, 128)]
    plain = [
        Case(group, dtype, (_TOKENS // L, _HIDDEN // D, _HIDDEN // D, L, L, D), causal)
        for L, D in sizes
        for causal in (False, True)
    ]
    if group == "backward":
        return plain
    few_queries = Case(group, dtype, (1, 32, 8, 5, 32768, 128))
    return [*plain, replace(plain[0], padded=True), replace(plain[0], masked=True), few_queries]


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    mask: Tensor | None

    @classmethod
    def of(cls, case: Case, place: str) -> Operands:
        batch, heads, kv_heads, queries, keys, width = case.shape
        torch.manual_seed(0)
        draw = partial(torch.randn, dtype=getattr(torch, case.dtype), device=place)
        q, dout = (draw(batch, heads, queries, width) for _ in range(2))
        k, v = (draw(batch, kv_heads, keys, width) for _ in range(2))
        if case.quantized:  # These are whole levels, which the peers' dtype holds exactly.
            k, v = (x.div_(INT8_SCALE).round_().clamp_(-127, 127).mul_(INT8_SCALE) for x in (k, v))
        mask = None
        if case.padded:
            lengths = torch.from_numpy(case.lengths()).to(place)
            mask = torch.arange(keys, device=place) < lengths[:, None, None, None]
        if case.masked:
            mask = torch.rand(1, 1, queries, keys, device=place) < 0.9
        return cls(q, k, v, dout, mask)


def ours(case: Case, data: Operands) -> Call:
    if case.group != "decode":
        attend = partial(tvm_attn.attention, causal=case.causal, mask=data.mask)
        return _forward_or_backward(case, attend, data)
    q, k, v, *_ = data
    batch, _, _, queries, keys, _ = case.shape
    lengths = torch.full((batch,), keys, device=q.device)
    if case.step:
        qkv = torch.cat([q[:, :, 0], k[:, :, -1], v[:, :, -1]], 1)
        step = partial(tvm_attn.decode_step, qkv, k, v, lengths - 1)
        return lambda: step()[:, :, None]
    if case.quantized:
        scales = torch.full(k.shape[:3], INT8_SCALE, device=q.device)
        k, v = ((x / INT8_SCALE).to(torch.int8) for x in (k, v))
        return partial(tvm_attn.decode, q, k, v, lengths, k_scale=scales, v_scale=scales)
    table = None
    if case.page_size:
        k, v = (x.unflatten(2, (-1, case.page_size)).transpose(1, 2).flatten(0, 1) for x in (k, v))
        order = torch.randperm(len(k), device=q.device)
        k, v, table = k[order], v[order], order.argsort().view(batch, -1)
    if not case.packed:
        return partial(tvm_attn.decode, q, k, v, lengths, page_table=table)
    tokens = q.transpose(1, 2).flatten(0, 1)
    offsets = torch.arange(batch + 1, device=q.device) * queries
    run = partial(tvm_attn.paged_attention, tokens, k, v, offsets, lengths, table, causal=False)
    return lambda: run().unflatten(0, (batch, queries)).transpose(1, 2)


def peer(backend: SDPBackend, case: Case, data: Operands) -> Call:
    """A peer has a dense cache of floats, whatever ours is."""
    new = [x[:, :, -1].clone() for x in (data.k, data.v)]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if case.step:
            k[:, :, -1], v[:, :, -1] = new
        # A group of heads is fastest when it is folded into query rows.
        rows = q.view(*k.shape[:2], -1, q.shape[3])
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(rows, k, v, data.mask, is_causal=case.causal)
        return out.reshape(q.shape)

    return _forward_or_backward(case, attend, data)


def _forward_or_backward(case: Case, attend: Callable[..., Tensor], data: Operands) -> Call:
    operands = data.q, data.k, data.v
    if case.group != "backward":
        return partial(attend, *operands)
    leaves = [x.detach().requires_grad_() for x in operands]
    out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, data.dout, retain_graph=True)[0]


def definition(case: Case, data: Operands) -> Tensor:
    """Returns the output or dq of the last head's last rows, in float64."""
    q, dout = (x[-1, -1, -CHECKED_ROWS:].double() for x in (data.q, data.dout))
    k, v = (x[-1, -1].double() for x in (data.k, data.v))
    scale = q.shape[1] ** -0.5
    seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
    if case.causal:
        seen = seen.tril(len(k) - len(q))
    if data.mask is not None:
        seen &= data.mask[-1, -1, -CHECKED_ROWS:]
    p = (q @ k.T * scale).masked_fill(~seen, -math.inf).softmax(1)
    if case.group != "backward":
        return p @ v
    return p * (dout @ v.T - (dout * (p @ v)).sum(1, keepdim=True)) @ k * scale
