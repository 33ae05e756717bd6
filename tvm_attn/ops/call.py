"""The checked arguments that all forms of attention share, and their values for a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import copied, counted_seed, dense_rows, device_of
from tvm_attn.ops.mods import Mods
from tvm_attn.ops.options import Options
from tvm_attn.parameters import FAULTED, FEWEST_ROWS, SERIAL_WORK
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.journal import note_other_work
from tvm_attn.runtime.tensors import Ints, View, describe
from tvm_attn.spec import FLOAT_DTYPES, real_of

# With so few rows for a KV head, float attention ends before K and V would have been quantized.
_MOST_FLOAT_ROWS = 16


class Sizes(NamedTuple):
    """In a packed call, `queries` and `keys` count the tokens of all sequences."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int


class Call:
    """One call of attention, with its tensors and options checked.

    `inputs` has the caller's tensors by name. `arguments` gathers those arguments of the kernel
    that do not depend on where q, k, v and the results lie.
    """

    sinks: View | None = None
    mods: Mods | None = None
    has_dropout = False

    def __init__(
        self,
        inputs: dict[str, View],
        head_axis: int,
        token_axis: int,
        sizes: Sizes,
        options: Options,
        unequal_lengths: str | None,
        mask: Tensor | None,
        sinks: Tensor | None,
    ) -> None:
        self.inputs = inputs
        self.head_axis = head_axis
        self.token_axis = token_axis
        self.sizes = sizes
        self.options = options
        self.query = query = inputs["q"]
        self.is_packed = "cu_seqlens_q" in inputs
        self.real = real_of(query.dtype)
        self.dims = head_dim, value_dim = query.shape[-1], inputs["v"].shape[-1]
        self.out_shape = (*query.shape[:-1], value_dim)
        left, right, bottom_right = scalars.band(
            options.causal, options.window, options.align, unequal_lengths
        )
        self.arguments: Arguments = {"left": left, "right": right, "bottom_right": bottom_right}
        if mask is not None:
            rows = sizes.batch, sizes.heads, sizes.queries
            inputs["mask"], self.arguments["mask_strides"] = checks.mask(mask, rows, sizes.keys)
        self.scale, self.softcap = scalars.scale_and_softcap(
            options.scale, options.softcap, head_dim, self.real
        )
        if sinks is not None:
            inputs["sinks"], self.sinks = checks.sinks(sinks, sizes.heads)
        if dropout_p := scalars.dropout(options.dropout_p, options.seed):
            self._set_dropout(dropout_p, options.seed)

    @staticmethod
    def check_batches(batch: int, key: View, value: View) -> None:
        checks.batch("k", key, batch)
        checks.batch("v", value, batch)

    @property
    def lse_shape(self) -> Ints:
        batch, heads, _, queries, _ = self.sizes
        return (heads, queries) if self.is_packed else (batch, heads, queries)

    def _set_dropout(self, p: float, seed: int | None) -> None:
        if seed is None:
            note_other_work()  # Each call draws a seed of its own.
            device = self.query.device
            if self.options.drawn_seed is not None:
                self.inputs["seed"] = describe("seed", self.options.drawn_seed)
            elif device and device.is_capturing:
                self.inputs["seed"] = self.query.draw_in_graph() or counted_seed(self.query)
        drawn = self.inputs.get("seed")
        self.has_dropout = True
        self.arguments |= {
            "seed": 0 if drawn else self.query.draw_seed() if seed is None else scalars.seed(seed),
            "drawn_seed": drawn.pointer if drawn else 0,
            "drop_threshold": min(round(p * 2**32), 2**32 - 1) - 2**31,
            "keep_gain": 1 / (1 - p) if p < 1 else 0,
        }

    def forward_op(self) -> str:
        """Names the kernel of the forward pass."""
        quantize = self.options.quantize
        if quantize is None:
            return "varlen_attention" if self.is_packed else "attention"
        scalars.choice("quantize", quantize, ("int8",))
        if self.real == "float64":
            raise TypeError(f"quantize: got {quantize!r}, expected None with float64")
        _, heads, kv_heads, queries, _ = self.sizes
        return "dynamic_attention" if queries * heads > _MOST_FLOAT_ROWS * kv_heads else "attention"

    def strides(self, view: View) -> tuple[int, int, int]:
        """Returns a tensor's strides by sequence, head and token."""
        strides = view.strides
        by_sequence = 0 if self.is_packed or view.shape[0] == 1 else strides[0]
        return by_sequence, strides[self.head_axis], strides[self.token_axis]

    def readable(self, view: View) -> View:
        """Returns an input, or a copy if need be. A GPU's copy engine cannot repeat one token."""
        axis = self.token_axis
        repeats = view.device and not view.strides[axis] and view.shape[axis] > 1
        return copied(view) if repeats else dense_rows(view)

    def run(
        self,
        op: str,
        out: View,
        lse: View | None = None,
        row_max: View | None = None,
        more: Arguments | None = None,
    ) -> bool:
        """Runs the kernel `op`, and returns whether it accepted the call.

        With `row_max`, `lse` holds only the log of each row's sum. `more` has the arguments that
        only this kernel takes.
        """
        inputs = self.inputs
        strides = self.strides
        device = device_of(inputs)
        batch, heads, kv_heads, queries, keys = self.sizes
        q, k, v = map(self.readable, (self.query, inputs["k"], inputs["v"]))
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
            **self.arguments,
        }
        if lse:
            arguments["lse"] = lse.pointer
            arguments["lse_strides"] = (0 if self.is_packed else heads * queries, queries)
        if row_max:
            arguments["peak"] = row_max.pointer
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
        mask_dtype = mask and mask.dtype
        kernel = find_kernel(
            op, q.dtype, self.dims, mask_dtype, self.softcap > 0, target_of(device), **fields
        )
        head_dim, value_dim = self.dims
        work = batch * max(heads * queries, kv_heads * FEWEST_ROWS) * keys * (head_dim + value_dim)
        status = kernel(workers(device, work > SERIAL_WORK), arguments)
        if status == FAULTED and self.mods:
            raise self.mods.fault()
        return not status

    def run_in_parts(self, op: str, more: Arguments | None = None) -> tuple[View, View, View]:
        """Returns the output, the log of each row's sum, and each row's maximum."""
        out = self.query.empty(self.out_shape, self.query.dtype)
        log_sum, row_max = (self.query.empty(self.lse_shape, self.real) for _ in range(2))
        if 0 in self.out_shape or not self.run(op, out, log_sum, row_max, more):
            self.check_offsets()
        return out, log_sum, row_max

    def check_offsets(self) -> None:
        """Raises if the offsets are wrong. This follows a refusal, or a call that ran no kernel."""
        if self.is_packed and checks.can_read(self.query):
            checks.offset_values("cu_seqlens_q", self.inputs["cu_seqlens_q"], self.sizes.queries)
            checks.offset_values("cu_seqlens_k", self.inputs["cu_seqlens_k"], self.sizes.keys)


def strided_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    dtypes: Sequence[str] = FLOAT_DTYPES,
    kind: type[Call] = Call,
) -> Call:
    """Checks a call whose tensors have a batch axis."""
    layout = options.layout
    scalars.choice("layout", layout, scalars.LAYOUTS)
    head_axis, token_axis = (1, 2) if layout == "bhld" else (2, 1)
    query, key, value = checks.operands(q, k, v, layout, dtypes)
    batch = query.shape[0]
    heads, kv_heads = query.shape[head_axis], key.shape[head_axis]
    queries, keys = query.shape[token_axis], key.shape[token_axis]
    checks.head_groups(heads, kv_heads, value.shape[head_axis], keys, value.shape[token_axis])
    kind.check_batches(batch, key, value)
    unequal = None if queries == keys else f"there are {queries} queries and {keys} keys"
    inputs = {"q": query, "k": key, "v": value}
    sizes = Sizes(batch, heads, kv_heads, queries, keys)
    return kind(inputs, head_axis, token_axis, sizes, options, unequal, mask, sinks)


def packed_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    options: Options,
    sinks: Tensor | None,
) -> Call:
    """Checks a call whose sequences lie end to end."""
    query, key, value = checks.operands(q, k, v, "thd", FLOAT_DTYPES)
    queries, heads, _ = query.shape
    keys, kv_heads, _ = key.shape
    checks.head_groups(heads, kv_heads, value.shape[1], keys, value.shape[0])
    q_offsets = checks.offsets("cu_seqlens_q", cu_seqlens_q)
    k_offsets = checks.offsets("cu_seqlens_k", cu_seqlens_k)
    count = q_offsets.shape[0]
    if k_offsets.shape[0] != count:
        raise ValueError(
            f"cu_seqlens_k: got {k_offsets.shape[0]} offsets, expected {count}, as for q"
        )
    unequal = None
    if options.align is None and cu_seqlens_q is not cu_seqlens_k:
        if not checks.can_read(q_offsets):
            unequal = "the two offset arrays may differ"
        elif (q_offsets.numpy() != k_offsets.numpy()).any():
            unequal = "the two offset arrays differ"
    inputs = {"q": query, "k": key, "v": value}
    inputs |= {"cu_seqlens_q": q_offsets, "cu_seqlens_k": k_offsets}
    sizes = Sizes(count - 1, heads, kv_heads, queries, keys)
    head_axis, token_axis = 1, 0
    return Call(inputs, head_axis, token_axis, sizes, options, unequal, None, sinks)
