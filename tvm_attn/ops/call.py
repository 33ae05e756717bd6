"""The checked arguments that all forms of attention share, and their values for a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import copied, dense_rows, device_of
from tvm_attn.ops.mods import Mods
from tvm_attn.parameters import FAULTED, FEWEST_ROWS, SERIAL_WORK
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import FLOAT_DTYPES, real_of

_MOST_FLOAT_ROWS = 16  # for a KV head. So few are done before K and V would be quantized


class Sizes(NamedTuple):
    """In a packed call, `queries` and `keys` count the tokens of all sequences."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int


class Call:
    """`axes` are those of heads and tokens. `options` gathers the kernel's arguments that do not
    depend on where the operands lie."""

    sinks: View | None = None
    mods: Mods | None = None
    has_dropout = False

    def __init__(
        self, inputs: dict[str, View], axes: tuple[int, int], sizes: Sizes, band: Ints
    ) -> None:
        self.inputs, self.axes, self.sizes = inputs, axes, sizes
        left, right, bottom_right = band
        self.options: Arguments = {"left": left, "right": right, "bottom_right": bottom_right}
        self.query = query = inputs["q"]
        self.is_packed, self.real = "cu_seqlens_q" in inputs, real_of(query.dtype)
        self.dims = (query.shape[-1], inputs["v"].shape[-1])
        self.out_shape = query.shape[:-1] + self.dims[1:]

    @property
    def lse_shape(self) -> Ints:
        batch, heads, _, queries, _ = self.sizes
        return (heads, queries) if self.is_packed else (batch, heads, queries)

    def set_scores(self, scale: Any, softcap: Any = None, sinks: Any = None) -> None:
        self.scale, self.softcap = scalars.scale_and_softcap(
            scale, softcap, self.dims[0], self.real
        )
        if sinks is not None:
            self.inputs["sinks"], self.sinks = checks.sinks(sinks, self.sizes[1])

    def set_dropout(self, probability: Any, seed: Any) -> None:
        if p := scalars.dropout(probability, seed):
            if seed is None and self.query.device and self.query.device.is_capturing:
                raise ValueError(scalars.SEED_IN_GRAPH)
            self.has_dropout = True
            self.options |= {
                "seed": self.query.draw_seed() if seed is None else scalars.seed(seed),
                "drop_threshold": min(round(p * 2**32), 2**32 - 1) - 2**31,
                "keep_gain": 1 / (1 - p) if p < 1 else 0,
            }

    def forward_op(self, quantize: Any) -> str:
        if quantize is None:
            return "varlen_attention" if self.is_packed else "attention"
        scalars.choice("quantize", quantize, ("int8",))
        if self.real == "float64":
            raise TypeError(f"quantize: got {quantize!r}, expected None with float64")
        _, heads, kv_heads, queries, _ = self.sizes
        return "dynamic_attention" if queries * heads > _MOST_FLOAT_ROWS * kv_heads else "attention"

    def strides(self, view: View) -> tuple[int, int, int]:
        """By sequence, head and token."""
        steps, (h, t) = view.strides, self.axes
        return 0 if self.is_packed or view.shape[0] == 1 else steps[0], steps[h], steps[t]

    def run(
        self,
        op: str,
        out: View,
        lse: View | None = None,
        peak: View | None = None,
        more: Arguments | None = None,
    ) -> bool:
        """Whether the kernel accepted the call. `more` has the arguments that only `op` takes."""
        inputs, dims, strides = self.inputs, self.dims, self.strides
        device = device_of(inputs)
        batch, heads, kv_heads, queries, keys = self.sizes
        q, k, v = dense_rows(self.query), dense_rows(inputs["k"]), dense_rows(inputs["v"])
        if device:  # the copy engine cannot repeat one key
            k, v = (x if x.strides[self.axes[1]] or keys < 2 else copied(x) for x in (k, v))
        arguments = {
            "q": q.pointer,
            "k": k.pointer,
            "v": v.pointer,
            "out": out.pointer,
            "batch": batch,
            "heads": heads,
            "kv_heads": kv_heads,
            "queries": queries,
            "keys": keys,
            "q_strides": strides(q),
            "k_strides": strides(k),
            "v_strides": strides(v),
            "out_strides": strides(out),
            "scale": self.scale,
            "softcap": self.softcap,
            **self.options,
        }
        if lse:
            arguments["lse"] = lse.pointer
            arguments["lse_strides"] = (0 if self.is_packed else heads * queries, queries)
        if peak:
            arguments["peak"] = peak.pointer
        if mask := inputs.get("mask"):
            arguments["mask"] = mask.pointer
        if self.sinks:
            arguments["sinks"] = self.sinks.pointer
        if self.is_packed:
            arguments["q_offsets"] = operand(inputs["cu_seqlens_q"], 1)
            arguments["k_offsets"] = operand(inputs["cu_seqlens_k"], 1)
        if more:
            arguments |= more
        fields: dict[str, Any] = {"dropout": True} if self.has_dropout else {}
        if self.mods:
            arguments |= self.mods.arguments()
            fields |= self.mods.programs()
        mask_dtype, is_capped = mask and mask.dtype, self.softcap > 0
        kernel = find_kernel(op, q.dtype, dims, mask_dtype, is_capped, target_of(device), **fields)
        work = batch * max(heads * queries, kv_heads * FEWEST_ROWS) * keys * (dims[0] + dims[1])
        status = kernel(workers(device, work > SERIAL_WORK), arguments)
        if status == FAULTED and self.mods:
            raise self.mods.fault()
        return not status

    def run_in_parts(self, op: str, more: Arguments | None = None) -> tuple[View, View, View]:
        """The output, and the two parts of the lse: a row's log of its sum, and its maximum."""
        out = self.query.empty(self.out_shape, self.query.dtype)
        log_sums, peaks = (self.query.empty(self.lse_shape, self.real) for _ in range(2))
        if 0 in self.out_shape or not self.run(op, out, log_sums, peaks, more):
            self.check_offsets()
        return out, log_sums, peaks

    def check_offsets(self) -> None:
        """Say why a kernel refused them, or check them where no kernel ran."""
        if self.is_packed and checks.can_read(self.query):
            for name, tokens in zip(("cu_seqlens_q", "cu_seqlens_k"), self.sizes[3:], strict=True):
                checks.offset_values(name, self.inputs[name], tokens)


def strided_call(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: Any = False,
    window: Any = None,
    align: Any = None,
    layout: Any = "bhld",
    dtypes: Sequence[str] = FLOAT_DTYPES,
) -> Call:
    scalars.choice("layout", layout, scalars.LAYOUTS)
    h, t = (1, 2) if layout == "bhld" else (2, 1)
    query, key, value = checks.operands(q, k, v, layout, dtypes)
    batch, heads, queries, keys = query.shape[0], query.shape[h], query.shape[t], key.shape[t]
    checks.head_groups(heads, key.shape[h], value.shape[h], keys, value.shape[t])
    checks.batch("k", key, batch)
    checks.batch("v", value, batch)
    lengths = None if queries == keys else f"there are {queries} queries and {keys} keys"
    band = scalars.band(causal, window, align, lengths)
    inputs = {"q": query, "k": key, "v": value}
    call = Call(inputs, (h, t), Sizes(batch, heads, key.shape[h], queries, keys), band)
    if mask is not None:
        inputs["mask"], strides = checks.mask(mask, (batch, heads, queries), keys)
        call.options["mask_strides"] = strides
    return call


def packed_call(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    causal: Any,
    window: Any,
    align: Any,
) -> Call:
    query, key, value = checks.operands(q, k, v, "thd", FLOAT_DTYPES)
    (queries, heads, _), (keys, kv_heads, _) = query.shape, key.shape
    checks.head_groups(heads, kv_heads, value.shape[1], keys, value.shape[0])
    q_offsets = checks.offsets("cu_seqlens_q", cu_seqlens_q)
    k_offsets = checks.offsets("cu_seqlens_k", cu_seqlens_k)
    count = q_offsets.shape[0]
    if k_offsets.shape[0] != count:
        raise ValueError(
            f"cu_seqlens_k: got {k_offsets.shape[0]} offsets, expected {count}, as for q"
        )
    same = align is not None or cu_seqlens_q is cu_seqlens_k
    if not same and checks.can_read(q_offsets):
        same = (q_offsets.numpy() == k_offsets.numpy()).all()
    differ = "differ" if checks.can_read(q_offsets) else "may differ"
    band = scalars.band(causal, window, align, None if same else f"the two offset arrays {differ}")
    inputs = {"q": query, "k": key, "v": value}
    inputs |= {"cu_seqlens_q": q_offsets, "cu_seqlens_k": k_offsets}
    return Call(inputs, (1, 0), Sizes(count - 1, heads, kv_heads, queries, keys), band)
