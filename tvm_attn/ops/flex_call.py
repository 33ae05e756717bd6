"""A checked call of flex attention, in which several sequences may share one of K and V."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, cast

from tvm_attn.ops.call import Call, strided_call
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.mask_layout import fit, layout_of
from tvm_attn.ops.mods import Mods, take
from tvm_attn.ops.options import Options
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import Ints, View
from tvm_attn.tracing.trace import ModFunction, trace


class FlexCall(Call):
    """The kernels know a KV batch of 1 or B. Another divisor of B is run in parts."""

    mods: Mods

    @staticmethod
    def check_batches(batch: int, key: View, value: View) -> None:
        kv_batch = key.shape[0]
        if kv_batch in (1, batch):
            Call.check_batches(batch, key, value)
        elif not 0 < kv_batch < batch or batch % kv_batch:
            raise ValueError(f"k: got a batch of {kv_batch}, expected a divisor of q's {batch}")
        elif value.shape[0] != kv_batch:
            raise ValueError(f"v: got a batch of {value.shape[0]}, expected k's {kv_batch}")

    @property
    def scores(self) -> Ints:
        batch, heads, _, queries, keys = self.sizes
        return batch, heads, queries, keys

    @property
    def has_parts(self) -> bool:
        return self.inputs["k"].shape[0] not in (1, self.sizes.batch)

    def parts(self) -> Iterator[tuple[FlexCall, range]]:
        """Yields a call for each sequence of K and V, with the sequences of q that share it."""
        kv_batch = self.inputs["k"].shape[0]
        group = self.sizes.batch // kv_batch
        for n in range(kv_batch):
            sequences = range(n * group, (n + 1) * group)
            part = copy.copy(self)
            part.query = take(self.query, sequences)
            part.inputs = self.inputs | {x: take(self.inputs[x], range(n, n + 1)) for x in "kv"}
            part.inputs["q"] = part.query
            part.sizes = self.sizes._replace(batch=group)
            part.out_shape = (group, *self.out_shape[1:])
            part.mods = self.mods.of_sequences(sequences)
            yield part, sequences

    def run(
        self,
        op: str,
        out: View,
        lse: View | None = None,
        row_max: View | None = None,
        more: Arguments | None = None,
    ) -> bool:
        if not self.has_parts:
            return super().run(op, out, lse, row_max, more)
        for part, sequences in self.parts():
            own_lse, own_max = (x and take(x, sequences) for x in (lse, row_max))
            if not part.run(op, take(out, sequences), own_lse, own_max, more):
                return False
        return True


def flex_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    score_mod: ModFunction | None = None,
    block_mask: Any = None,
) -> FlexCall:
    call = cast(FlexCall, strided_call(q, k, v, options, kind=FlexCall))
    call.mods = mods = Mods(call.inputs, call.real, call.scores, score_mod)
    if block_mask is not None:
        layout = layout_of(block_mask)
        mod = trace("mask_mod", block_mask.mask_mod, call.real, mods.is_torch)
        fitted = fit(mod, layout, call.scores, call.real, call.query.device, block_mask)
        mods.set_mask(*fitted, layout.block_size)
    return call
