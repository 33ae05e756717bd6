"""`write_cache`, and the write that `decode_step` shares with it."""

from __future__ import annotations

from tvm_attn.ops import checks, refusals, scalars
from tvm_attn.ops.arguments import Tokens, operand, run_rows
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.dispatch import recorded
from tvm_attn.ops.kv_cache import KVCache, has_slot_scales
from tvm_attn.ops.memory import dense_rows, device_of
from tvm_attn.ops.replay import replayed
from tvm_attn.ops.results import write_back
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.device import Device
from tvm_attn.runtime.tensors import View
from tvm_attn.spec import FLOAT8, FLOAT_DTYPES, INDICES, INT4, real_of

# The values of these inputs end up in the cache, through which no gradient passes.
REACH_THE_CACHE = (
    *("k", "v", "qkv", "qkv_bias", "qkv_scale", "cos", "sin"),
    *("k_cache", "v_cache", "k_scale", "v_scale"),
)


@replayed
@recorded
def write_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    *,
    starts: Tensor | None = None,
    counts: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    layout: str = "bhld",
    slots: Tensor | None = None,
    window: Window | None = None,
) -> None:
    """Write new keys and values into a cache.

    Args:
        k, v: `[B,Hkv,L,D]`, or `[T,Hkv,D]` with `cu_seqlens` or `slots`. Where V is a slice of K's
            cache, `v` and `v_cache` are None.
        starts: `[B]` keys that each sequence already holds; by default 0.
        counts: `[B]`; only so many of each sequence's first tokens are written.
        k_scale, v_scale: of a quantized cache. With an entry for each slot, they are computed.
        slots: `[T]`; each token's `page * page_size + offset`, or -1 to leave it out.
        window: the one that the sequences attend with. Other sequences may write over the tokens
            behind it.
    """
    keys = checks.tensor("k", k, FLOAT_DTYPES)
    scalars.choice("layout", layout, scalars.LAYOUTS)
    inputs = {"k": keys}
    values = None
    if v is not None or v_cache is not None:
        values = checks.tensor(
            "v", v, (keys.dtype,), "k's but for the last", *keys.shape[:-1], None
        )
        inputs["v"] = values
    if slots is not None:
        _refuse_beside_slots(
            starts=starts,
            counts=counts,
            cu_seqlens=cu_seqlens,
            page_table=page_table,
            window=window,
        )
        layout = "lhd"
    tokens = Tokens("k", keys, layout, cu_seqlens)
    if tokens.offsets:
        inputs["cu_seqlens"] = tokens.offsets
    if slots is not None:
        inputs["slots"] = checks.tensor("slots", slots, INDICES, "[T]", tokens.count)
    cache = KVCache(
        inputs, tokens.batch, k_cache, v_cache, page_table, k_scale, v_scale, bool(values)
    )
    cache.require("k", keys.dtype, (tokens.width, values.shape[-1] if values else 0))
    if cache.kv_heads != tokens.heads:
        raise ValueError(f"k_cache: got {cache.kv_heads} heads, expected k's {tokens.heads}")
    for name, tensor in (("starts", starts), ("counts", counts)):
        if tensor is not None:
            cache.add(name, tensor, INDICES)
    cache.left = 0  # No earlier key is read.
    in_use, _, _ = scalars.band(True, window, None, None)
    device = device_of(inputs)
    Append(cache, tokens, keys, values, in_use).run(device)


class Append:
    """A checked write of new tokens to a cache, with the `arguments` of its kernel.

    Each sequence's last `in_use` tokens are still needed, and a write over them is refused.
    """

    def __init__(
        self, cache: KVCache, tokens: Tokens, k: View, v: View | None, in_use: int
    ) -> None:
        inputs = cache.inputs
        for name in REACH_THE_CACHE:
            if name in inputs:
                checks.no_gradient(name, inputs[name])
        scales = (name for name in ("k_scale", "v_scale") if name in inputs)
        computed: list[str] = [
            name for name in scales if has_slot_scales(inputs[name], cache.slots)
        ]
        written = {name: cache.dense_scales[name] for name in computed} | {"k_cache": cache.k}
        if cache.v:
            written["v_cache"] = cache.v
        for name in written:
            checks.writable(name, inputs[name], inputs, is_scale=name in computed)
        k, v = dense_rows(k), v and dense_rows(v)
        arguments = {
            **cache.arguments(),
            **tokens.arguments,
            "new_k": tokens.operand(k),
            "counts": operand(inputs.get("counts"), 1),
            "slots": operand(inputs.get("slots"), 1),
            "k_width": cache.dims[0],
            "v_width": cache.dims[1],
            "in_use": in_use,
            "attends": "lengths" in inputs,
            "has_new_format": cache.dtype in (FLOAT8, INT4) or cache.v_dtype != cache.dtype,
        }
        if v:
            arguments["new_v"] = tokens.operand(v)
        else:
            arguments["keys_only"] = True
        for name in computed:
            *_, by_head, _ = arguments[name]
            arguments[f"computes_{name}"] = True
            arguments[f"shares_{name}"] = cache.kv_heads > 1 and not by_head
        self.arguments: Arguments = arguments
        self._cache = cache
        self._tokens = tokens
        self._computed = computed
        self._written = written
        self._new = {"k": k, "v": v} if v else {"k": k}

    def run(self, device: Device | None) -> None:
        cache, tokens = self._cache, self._tokens
        elements = tokens.count * cache.kv_heads * sum(cache.dims)
        real = real_of(self._new["k"].dtype)
        if not run_rows("write_cache", real, device, elements, self.arguments):
            in_use = self.arguments["in_use"]
            refusals.explain_append(cache, tokens, self._new, self._computed, in_use)
        self.write_back()

    def write_back(self) -> None:
        """Brings what a kernel has written into the caller's tensors."""
        for name, view in self._written.items():
            write_back(self._cache.inputs[name], view)


def _refuse_beside_slots(**others: object) -> None:
    for name, value in others.items():
        if value is not None:
            raise ValueError(
                f"{name}: got a value beside slots, expected None, as those say it all"
            )
