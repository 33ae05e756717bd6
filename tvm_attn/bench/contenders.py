"""Who runs a case, and in which forms. Each library is imported only in its own process."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import tvm_attn
from tvm_attn.bench.cases import INT8_SCALE, Attention, Forms

OURS = "tvm-attn"


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    needs: tuple[str, ...]  # modules; the first one's version is reported
    forms: Callable[[Any, int], Forms]  # of a case and a thread count

    @property
    def is_peer(self) -> bool:
        """Ours may run in further forms, to show what an option costs."""
        return self.needs[0] != "tvm_attn"

    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.needs))


def _ours(case: Attention, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    data = case.operands()
    options: dict[str, Any] = {"mask": data.mask, "causal": case.causal, "align": "bottom_right"}
    return {"attention": lambda: tvm_attn.attention(data.q, data.k, data.v, **options)}


def _pytorch(case: Attention, threads: int) -> Forms:
    import torch

    torch.set_num_threads(threads)
    is_decode = case.group == "decode"
    data, dtype = case.folded() if is_decode else case.operands(), getattr(torch, case.dtype)
    shape = (*case.shape[:2], case.shape[3], case.shape[5])
    q, k, v = (torch.from_numpy(x.astype(np.float32)).to(dtype) for x in (data.q, data.k, data.v))
    mask = None if data.mask is None else torch.from_numpy(data.mask)
    appends = [(x[:, :, -1], x[:, :, -1].clone()) for x in (k, v) if case.step]

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        for slot, token in appends:
            slot.copy_(token)
        return torch.nn.functional.scaled_dot_product_attention(
            q,
            k,
            v,
            mask,
            is_causal=case.causal and not is_decode,
            enable_gqa=q.shape[1] != k.shape[1],
        ).reshape(shape)

    forms = {"sdpa": lambda: run(q, k, v)}
    if dtype != torch.float32:
        forms["sdpa, widened"] = lambda: run(q.float(), k.float(), v.float()).to(dtype)
    return forms


def _our_decode(case: Attention, threads: int) -> Forms:
    tvm_attn.set_num_threads(threads)
    data, lengths = case.operands(), case.lengths()
    caches, options = [data.k, data.v], dict[str, Any]()
    if case.quantized:
        caches = [(x.astype(np.float32) / INT8_SCALE).astype(np.int8) for x in caches]
    if case.page_size:  # in no order, as in a pool that has been in use
        batch, _, kv_heads, _, keys, width = case.shape
        table = np.random.default_rng(0).permutation(batch * keys // case.page_size)
        options["page_table"] = table.reshape(batch, -1).astype(np.int32)
        pages = (
            x.reshape(batch, kv_heads, -1, case.page_size, width).swapaxes(1, 2) for x in caches
        )
        caches = [x.reshape(-1, *x.shape[2:]).take(table.argsort(), 0) for x in pages]
    if case.quantized:
        options |= {f"{x}_scale": np.full(caches[0].shape[:3], INT8_SCALE, "float32") for x in "kv"}
    q, k, v = data.q, *caches
    if case.step:
        qkv = np.concatenate([x[:, :, -1] for x in (q, data.k, data.v)], 1)
        before = lengths - 1
        return {"step": lambda: tvm_attn.decode_step(qkv, k, v, before, **options)}
    return {"decode": lambda: tvm_attn.decode(q, k, v, lengths, **options)}


def _unpaged(case: Attention, threads: int) -> Forms:
    return _our_decode(dataclasses.replace(case, page_size=0), threads) if case.page_size else {}


def _onnxruntime(case: Attention, threads: int) -> Forms:
    from tvm_attn.bench import peer_onnxruntime

    return peer_onnxruntime.forms(case, threads)


def _openvino(case: Attention, threads: int) -> Forms:
    from tvm_attn.bench import peer_openvino

    return peer_openvino.forms(case, threads)


def _openvino_paged(case: Any, threads: int) -> Forms:
    from tvm_attn.bench import peer_openvino_paged

    return peer_openvino_paged.forms(case.batch(), case.stored, threads)


def _vllm(case: Any, threads: int) -> Forms:
    from tvm_attn.bench import peer_vllm

    return peer_vllm.forms(case.batch(), threads)


PAGED_PEERS = (
    Contender("OpenVINO", ("openvino",), _openvino_paged),
    Contender("vLLM", ("vllm", "torch"), _vllm),
)
PYTORCH = Contender("PyTorch", ("torch",), _pytorch)
ONNX_RUNTIME = Contender("ONNX Runtime", ("onnxruntime", "onnx"), _onnxruntime)
OPENVINO = Contender("OpenVINO", ("openvino",), _openvino)
OPERATORS = (Contender(OURS, ("tvm_attn",), _ours), PYTORCH, ONNX_RUNTIME, OPENVINO)
DECODERS = (
    Contender(OURS, ("tvm_attn",), _our_decode),
    Contender("unpaged", ("tvm_attn",), _unpaged),
    PYTORCH,
    ONNX_RUNTIME,
    *PAGED_PEERS,
)
