"""The attention of a decoder on TVM's paged cache, and TVM's functions that steer that cache."""

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import kv_cache

from tests.support import D

H, KV, LAYERS = 4, 2, 2
TARGET = tvm.target.Target("llvm")


class Attention(nn.Module):
    def __init__(self, kind, settings):
        self.kind, self.settings = kind, settings

    def create(self, sizes: nn.Tensor):
        batch, capacity, chunk, page, slides = sizes.shape
        return self.kind(
            max_batch_size=batch,
            max_total_seq_len=capacity,
            prefill_chunk_size=chunk,
            page_size=page,
            support_sliding_window=slides,
            **self.settings,
        )

    def attend(self, qkv: nn.Tensor, cache: kv_cache.PagedKVCache):
        heads, width = self.settings["num_attention_heads"], self.settings["qk_head_dim"]
        layers = range(self.settings["num_hidden_layers"])
        return [cache.attention_with_fused_qkv(n, qkv, heads, width**-0.5) for n in layers]


def module_for(kind, **changes):
    settings = {
        "attn_kind": "mha",
        "layer_partition": relax.ShapeExpr([0, LAYERS]),
        "num_hidden_layers": LAYERS,
        "num_attention_heads": H,
        "num_key_value_heads": KV,
        "qk_head_dim": D,
        "v_head_dim": D,
        "mla_original_qk_head_dim": 0,
        "mla_original_v_head_dim": 0,
        "rope_mode": kv_cache.RopeMode.NORMAL,
        "rope_scale": 1,
        "rope_theta": 10000,
        "rope_scaling": {},
        "rope_ext_factors": relax.prim_value(0),
        "rotary_dim": D,
        "enable_disaggregation": False,
        "dtype": "float32",
        "target": TARGET,
    } | changes
    heads = settings["num_attention_heads"] + 2 * settings["num_key_value_heads"]
    plain = {"$": {"param_mode": "none", "effect_mode": "none"}}
    sizes = nn.spec.Tensor(["batch", "capacity", "chunk", "page", "slides"], "bool")
    qkv = nn.spec.Tensor([1, "tokens", heads, settings["qk_head_dim"]], settings["dtype"])
    cache = nn.spec.Object(object_type=kv_cache.PagedKVCache)
    spec = {"create": {"sizes": sizes, **plain}, "attend": {"qkv": qkv, "cache": cache, **plain}}
    return Attention(kind, settings).export_tvm(spec)[0]


class Decoder:
    def __init__(self, executable, slides=False, capacity=512, chunk=128):
        self.machine = relax.VirtualMachine(executable, tvm.cpu())
        sizes = tvm.runtime.empty((8, capacity, chunk, 16, int(slides)), "bool")
        self.cache = self.machine["create"](sizes)

    def call(self, name, *args):
        args = [tvm_ffi.Shape(x) if isinstance(x, list) else x for x in args]
        return tvm.get_global_func(f"vm.builtin.{name}")(self.cache, *args)

    def step(self, counts, qkv, *parents):
        """`counts` has each sequence's new tokens. Gives `[layer, token, head, column]`."""
        self.call("kv_state_begin_forward", [*counts], [*counts.values()], *parents)
        results = self.machine["attend"](tvm.runtime.tensor(qkv[None]), self.cache)
        self.call("kv_state_end_forward")
        return np.concatenate([x.numpy() for x in results])
