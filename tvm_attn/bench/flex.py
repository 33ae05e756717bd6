"""The flex group: the same mods here and in `torch.compile(flex_attention)`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

import tvm_attn
from tvm_attn.bench.cases import Attention, Forms
from tvm_attn.bench.contenders import OURS, Contender

_WINDOW, _CAP, _DOCUMENTS = 1024, 30.0, 8


@dataclass(frozen=True)
class Flex(Attention):
    mod: str = ""

    @property
    def name(self) -> str:
        return f"{super().name} {self.mod}"

    def mods(self, library: ModuleType = np, table: Any = np.asarray) -> dict[str, Any]:
        """Written once, for NumPy or torch. `table` makes an array fit to be indexed."""
        heads, tokens = self.shape[1], self.shape[3]
        starts = np.random.default_rng(0).integers(0, tokens, _DOCUMENTS - 1)
        ids = table(np.searchsorted(np.sort(starts), np.arange(tokens)))
        scores = {
            "ALiBi": lambda s, b, h, i, j: s + (j - i) * library.exp2((h + 1) * (-8 / heads)),
            "softcap": lambda s, b, h, i, j: _CAP * library.tanh(s / _CAP),
        }
        masks = {
            "causal": lambda b, h, i, j: j <= i,
            "ALiBi": lambda b, h, i, j: j <= i,
            "window": lambda b, h, i, j: (j <= i) & (i - j <= _WINDOW),
            "documents": lambda b, h, i, j: (j <= i) & (ids[i] == ids[j]),
        }
        return {"score_mod": scores.get(self.mod), "mask_mod": masks.get(self.mod)}

    def flops(self) -> int:
        mask_mod, (*_, queries, keys, _) = self.mods()["mask_mod"], self.shape
        share = mask_mod(0, 0, *np.ogrid[:queries, :keys]).mean() if mask_mod else 1
        return int(super().flops() * share)

    def sample_options(self) -> dict[str, Any]:
        def on_sample(mod: Any, *place: Any) -> Any:
            return mod(*place[:-2], self.sampled_rows()[place[-2]], place[-1])

        return {x: functools.partial(on_sample, mod) for x, mod in self.mods().items() if mod}


def cases(dtype: str) -> list[Attention]:
    return [
        Flex("flex", dtype, (1, 16, 16, 4096, 4096, 64), mod=mod)
        for mod in ("window", "ALiBi", "softcap", "documents", "causal")
        if dtype in ("float32", "bfloat16")
    ]


def _ours(case: Flex, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    data, options = case.operands(), case.mods(table=tvm_attn.capture)
    if mask_mod := options.pop("mask_mod"):
        options["block_mask"] = tvm_attn.create_block_mask(mask_mod, None, None, *case.shape[3:5])
    return {"flex": lambda: tvm_attn.flex_attention(data.q, data.k, data.v, **options)}


def _built_in(case: Flex, threads: int) -> Forms:
    """The options of `attention` that say the same."""
    tvm_attn.set_num_threads(threads)
    same: dict[str, Any] = {"causal": {"causal": True}, "window": {"window": (_WINDOW, 0)}}
    options, data = (same | {"softcap": {"softcap": _CAP}}).get(case.mod), case.operands()
    run = functools.partial(tvm_attn.attention, data.q, data.k, data.v, **options or {})
    return {"attention": run} if options else {}


def _pytorch(case: Flex, threads: int) -> Forms:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.set_num_threads(threads)
    torch.compiler.reset()  # or it stops compiling after a few mods
    data, dtype = case.operands(), getattr(torch, case.dtype)
    q, k, v = (torch.from_numpy(x.astype(np.float32)).to(dtype) for x in (data.q, data.k, data.v))
    options = case.mods(torch, torch.from_numpy)
    if mask_mod := options.pop("mask_mod"):
        options["block_mask"] = create_block_mask(mask_mod, None, None, *case.shape[3:5], "cpu")
    run: Any = functools.partial(torch.compile(flex_attention, dynamic=False), **options)
    forms = {"compiled": lambda: run(q, k, v)}
    if dtype != torch.float32:
        forms["compiled, widened"] = lambda: run(q.float(), k.float(), v.float()).to(dtype)
    return forms


CONTENDERS = (
    Contender(OURS, ("tvm_attn",), _ours),
    Contender("built in", ("tvm_attn",), _built_in),
    Contender("PyTorch", ("torch",), _pytorch),
)
