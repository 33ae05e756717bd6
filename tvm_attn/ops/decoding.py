"""A call of the kernel that attends to a cache, which all the decoding functions share."""

from __future__ import annotations

from typing import Any, NamedTuple

from tvm_attn.ops import checks, refusals, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.kv_cache import KVCache
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import dense_rows, device_of
from tvm_attn.ops.mods import Mods
from tvm_attn.parameters import FAULTED, FEWEST_DECODE_ROWS, SERIAL_WORK
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import real_of
from tvm_attn.tracing.trace import ModFunction


class Partial(NamedTuple):
    """An unrounded result over some of the keys.

    If there is a `row_max`, `lse` holds only the log of each row's sum.
    """

    out: View
    lse: View
    row_max: View | None = None


class Decoding:
    """One call of attention to a KV cache, with its options checked.

    `rows` is (B, H, L), or (B, H, T) for packed queries. The call has the accuracy of `dtype`.
    `arguments` gathers those arguments of the kernel that do not depend on q or the results.
    """

    def __init__(
        self,
        cache: KVCache,
        rows: Ints,
        dtype: str,
        *,
        op: str = "decode",
        mask: Tensor | None = None,
        tree: View | None = None,
        causal: bool = True,
        window: Window | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        partition_size: int | None = None,
        score_mod: ModFunction | None = None,
        mask_mod: ModFunction | None = None,
    ) -> None:
        self.cache = cache
        self.rows = rows
        self.real = real_of(cache.dtype)
        _, heads, queries = rows
        self.scale, self.softcap = scalars.scale_and_softcap(
            scale, softcap, cache.dims[0], self.real
        )
        self.arguments: Arguments = {
            "heads": heads,
            "queries": queries,
            "partition_size": scalars.partition_size(partition_size),
            "scale": self.scale,
            "softcap": self.softcap,
            "out_scale": 1.0,
        }
        if window is not None or causal is not True:
            cache.left, self.arguments["right"], _ = scalars.band(causal, window, None, None)
        mask_dtype = None
        if mask is not None:
            mask_dtype = self._set_mask(mask)
        if tree:
            mask_dtype = tree.dtype
            self.arguments["mask"] = operand(tree, 4, (0, 0, *tree.strides))
            self.arguments["tree_width"] = tree.shape[1]
        if sinks is not None:
            cache.inputs["sinks"], self._sinks = checks.sinks(sinks, heads)
            self.arguments["sinks"] = operand(self._sinks, 0)
        self.mods = None
        fields: dict[str, Any] = {}
        if score_mod is not None or mask_mod is not None:
            self.mods = Mods(cache.inputs, self.real, (*rows, cache.capacity), score_mod, mask_mod)
            fields |= self.mods.programs()
        if cache.v_dtype != cache.dtype:
            fields["value_dtype"] = cache.v_dtype
        elif dtype != cache.dtype and cache.dtype in ("bfloat16", "float16"):
            fields["mixed"] = True
        # The kernel is found now, so a decoding step that cannot compile it writes nothing.
        self.device = device_of(cache.inputs)
        target = target_of(self.device)
        self.kernel = find_kernel(
            op, cache.dtype, cache.dims, mask_dtype, self.softcap > 0, target, **fields
        )

    def take_in(self, earlier: Partial) -> None:
        """Makes the kernel merge this result over other keys into its own."""
        self._earlier = earlier  # It has to outlive the launch.
        self.arguments["earlier"] = operand(earlier.out, 3)
        self.arguments["earlier_lse"] = operand(earlier.lse, 3)
        if earlier.row_max:
            self.arguments["earlier_peak"] = earlier.row_max.pointer

    def run(self, query: View, out: View, lse: View | None, row_max: View | None = None) -> None:
        """Runs the kernel on tensors that are indexed by sequence, head and query."""
        cache = self.cache
        batch, heads, queries = self.rows
        if 0 in self.rows:
            return
        query = dense_rows(query)
        arguments = cache.arguments() | self.arguments
        arguments["q"] = operand(query, 3)
        arguments["out"] = operand(out, 3)
        if lse:
            arguments["lse"] = operand(lse, 2)
        if row_max:
            arguments["peak"] = row_max.pointer
        if later := cache.inputs.get("later_keys"):
            arguments["later"] = operand(later, 1)
        if self.mods:
            arguments |= self.mods.arguments()
        rows = batch * max(heads * queries, cache.kv_heads * FEWEST_DECODE_ROWS)
        is_large = rows * cache.capacity * sum(cache.dims) > SERIAL_WORK
        status = self.kernel(workers(self.device, is_large), arguments)
        if status == FAULTED and self.mods:
            raise self.mods.fault()
        if status:
            refusals.explain_read(cache, self.arguments)

    def _set_mask(self, mask: Tensor) -> str:
        view, strides = checks.mask(mask, self.rows, None)
        self.cache.inputs["mask"] = view
        self.arguments["mask"] = operand(view, 4, strides)
        if view.shape[-1:] not in ((), (1,)):
            self.cache.limit(view.shape[-1], "the keys that mask covers")
        return view.dtype
