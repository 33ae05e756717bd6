"""A call of the kernel that attends to a cache, which all the decoding functions share."""

from __future__ import annotations

from typing import Any, NamedTuple

from tvm_attn.ops import checks, refusals, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.kv_cache import KVCache
from tvm_attn.ops.lookup import find_kernel, target_of, workers
from tvm_attn.ops.memory import dense_rows, device_of
from tvm_attn.ops.mods import Mods
from tvm_attn.parameters import FAULTED, SERIAL_WORK
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.spec import real_of

_FEWEST_ROWS = 4  # Fewer query rows take as long, because reading K and V dominates.


class Partial(NamedTuple):
    """A result over some of the keys, unrounded. With `row_max`, the lse leaves that out."""

    out: View
    lse: View
    row_max: View | None = None


class Decoding:
    """`rows` is (B, H, L), or (B, H, T) for packed queries, and `dtype` is the one whose accuracy
    the call has. `options` gathers the kernel's arguments that do not depend on q or the results.
    """

    def __init__(
        self,
        cache: KVCache,
        rows: Ints,
        dtype: str,
        *,
        op: str = "decode",
        mask: Any = None,
        tree: View | None = None,
        causal: Any = True,
        window: Any = None,
        scale: Any = None,
        softcap: Any = None,
        sinks: Any = None,
        partition_size: Any = None,
        score_mod: Any = None,
        mask_mod: Any = None,
    ) -> None:
        self.cache, self.rows, self.real = cache, rows, real_of(cache.dtype)
        self.scale, self.softcap = scalars.scale_and_softcap(
            scale, softcap, cache.dims[0], self.real
        )
        self.options: Arguments = {
            "heads": rows[1],
            "queries": rows[2],
            "partition_size": scalars.partition_size(partition_size),
            "scale": self.scale,
            "softcap": self.softcap,
            "out_scale": 1.0,
        }
        if window is not None or causal is not True:
            cache.left, self.options["right"], _ = scalars.band(causal, window, None, None)
        mask_dtype = None
        if mask is not None:
            mask_dtype = self._set_mask(mask)
        if tree:
            mask_dtype = tree.dtype
            self.options["mask"] = operand(tree, 4, (0, 0, *tree.strides))
            self.options["tree_width"] = tree.shape[1]
        if sinks is not None:
            cache.inputs["sinks"], self._sinks = checks.sinks(sinks, rows[1])
            self.options["sinks"] = operand(self._sinks, 0)
        self.mods = None
        fields: dict[str, Any] = {}
        if score_mod is not None or mask_mod is not None:
            self.mods = Mods(cache.inputs, self.real, (*rows, cache.capacity), score_mod, mask_mod)
            fields |= self.mods.programs()
        if dtype != cache.dtype and cache.dtype in ("bfloat16", "float16"):
            fields["mixed"] = True
        # The kernel is found now, so that a step that cannot compile has not yet written.
        self.device = device_of(cache.inputs)
        is_capped, target = self.softcap > 0, target_of(self.device)
        self.kernel = find_kernel(
            op, cache.dtype, cache.dims, mask_dtype, is_capped, target, **fields
        )

    def take_in(self, earlier: Partial) -> None:
        """Merge this result over other keys into the call's own."""
        self._earlier = earlier  # which has to outlive the launch
        self.options["earlier"] = operand(earlier.out, 3)
        self.options["earlier_lse"] = operand(earlier.lse, 3)
        if earlier.row_max:
            self.options["earlier_peak"] = earlier.row_max.pointer

    def run(self, query: View, out: View, lse: View | None, row_max: View | None = None) -> None:
        """The tensors are indexed by sequence, head and query."""
        cache, (batch, heads, queries) = self.cache, self.rows
        if 0 in self.rows:
            return
        query = dense_rows(query)
        arguments = cache.arguments() | self.options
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
        rows = batch * max(heads * queries, cache.kv_heads * _FEWEST_ROWS)
        is_large = rows * cache.capacity * sum(cache.dims) > SERIAL_WORK
        status = self.kernel(workers(self.device, is_large), arguments)
        if status == FAULTED and self.mods:
            raise self.mods.fault()
        if status:
            refusals.explain_read(cache, self.options)

    def _set_mask(self, mask: Any) -> str:
        view, strides = checks.mask(mask, self.rows, None)
        self.cache.inputs["mask"] = view
        self.options["mask"] = operand(view, 4, strides)
        if view.shape[-1:] not in ((), (1,)):
            self.cache.limit(view.shape[-1], "the keys that mask covers")
        return view.dtype
