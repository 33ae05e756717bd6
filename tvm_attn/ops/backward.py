"""`attention_backward` and `varlen_attention_backward`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.call import Call, packed_call, strided_call
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.memory import clear, dense, dense_rows, placed
from tvm_attn.ops.results import hand_over
from tvm_attn.parameters import TAKES_TURNS
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import View

_LARGEST_EXACT_LSE = 64  # Rounding one this large moves a probability by 4e-6.


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    layout: str = "bhld",
    dlse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)`, from the gradient of `attention`'s output and, as `dlse`, of its lse.

    `out` and `lse` are that call's results. Its other arguments come again, the seed included.
    """
    call = strided_call(q, k, v, mask, causal, window, align, layout)
    call.set_scores(scale, softcap, sinks)
    return _for_caller(call, dout, out, lse, dlse, dropout_p, seed)


def varlen_attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    align: str | None = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    dlse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`attention_backward` for `varlen_attention`."""
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window, align)
    call.set_scores(scale, softcap, sinks)
    return _for_caller(call, dout, out, lse, dlse, dropout_p, seed)


def _for_caller(call: Call, dout: Any, out: Any, lse: Any, dlse: Any, p: Any, seed: Any) -> Any:
    if scalars.dropout(p, seed) and seed is None:
        raise ValueError("seed: got None with dropout, expected the seed of the forward call")
    call.set_dropout(p, seed)
    backward = Backward(call, dout, out, lse, None, dlse)
    backward.recover_sums()
    backward.run()
    return tuple(hand_over(x, call.query, call.inputs) for x in backward.gradients)


class Backward:
    """After `run`, `gradients` has dq, dk and dv. Those asked for before are filled in too."""

    delta: View | None = None
    mask_gradient: View | None = None

    def __init__(self, call: Call, dout: Any, out: Any, lse: Any, peak: Any, dlse: Any) -> None:
        self.call, dtype = call, call.query.dtype
        self.dout, self.out = (
            dense_rows(self._input(name, x, dtype, "the output's", call.out_shape))
            for name, x in (("dout", dout), ("out", out))
        )
        self.lse = self._per_row("lse", lse)
        self.peak = None if peak is None else self._per_row("peak", peak)
        self.dlse = None if dlse is None else self._per_row("dlse", dlse)
        self.gradients = [call.query.empty(call.inputs[x].shape, dtype) for x in "qkv"]
        self.table_gradients: dict[int, View] = {}
        self._mask_strides: tuple[int, ...] | None = None
        batch = call.sizes[0]
        self._shares_batch = any(x.shape[0] != batch for x in self.gradients)
        self._shares_heads, self._turns = False, TAKES_TURNS["sums"]

    def recover_sums(self) -> None:
        """Where an lse is too large to hold its row's sum, get both parts from the forward kernel.

        A call on a GPU cannot look at the lse without waiting, and so always does.
        """
        call = self.call
        if 0 in call.out_shape:
            return
        if call.query.device:
            _, self.lse, self.peak = call.run_in_parts(call.forward_op(None))
            return
        lse = self.lse.numpy()
        has_lost_sum = np.isfinite(lse) & (np.abs(lse) > _LARGEST_EXACT_LSE)
        if has_lost_sum.any():
            _, self.lse, self.peak = call.run_in_parts(call.forward_op(None))
            # The other rows keep their lse, so that their bits do not depend on the batch.
            np.copyto(self.lse.numpy(), lse, where=~has_lost_sum)
            np.copyto(self.peak.numpy(), 0, where=~has_lost_sum)

    def ask_for_delta(self) -> View:
        """Each row's dout.out, less its dlse."""
        self.delta = self._zeros(self.call.lse_shape)
        return self.delta

    def ask_for_mask(self) -> View:
        batch, heads, _, queries, keys = self.call.sizes
        self.mask_gradient = view = self._zeros(self.call.inputs["mask"].shape)
        self._mask_strides = steps = checks.mask(view.tensor, (batch, heads, queries), keys)[1]
        self._share(not steps[0], not steps[1], "tile" if steps[3] else "task")
        return view

    def ask_for_tables(self, numbers: Collection[int]) -> dict[int, View]:
        """For these of the score mod's tables."""
        assert self.call.mods and self.call.mods.score
        mod = self.call.mods.score
        loads = [x for x in mod.program if x.op == "load"]
        for n in numbers:
            self.table_gradients[n] = self._zeros(mod.tables[n].shape)
            # Only a table indexed by b or h itself is sure to keep sequences or heads apart.
            indices = {mod.program[m].op for m in loads[n].operands}
            self._share("b" not in indices, "h" not in indices, "task")
        return self.table_gradients

    def run(self) -> None:
        call, mods = self.call, self.call.mods
        if 0 in call.out_shape:
            call.check_offsets()
            for gradient in self.gradients:
                clear(gradient)
            return
        addresses = np.zeros(len(mods.score.tables) + 1 if mods and mods.score else 1, np.int64)
        for n, view in self.table_gradients.items():
            addresses[n] = view.pointer if 0 not in view.shape else 0
        listed = placed(addresses, call.query.device) if mods and mods.score else None
        more: Arguments = {
            "dmask": operand(self.mask_gradient, 4, self._mask_strides),
            "shares_batch": self._shares_batch and not call.is_packed,
            "shares_heads": self._shares_heads,
            "takes_turns": self._turns,
        }
        for name, view in zip(
            ("dout", "dq", "dk", "dv"), (self.dout, *self.gradients), strict=True
        ):
            more[name] = operand(view, 3, call.strides(view))
        optional = {"dlse": self.dlse, "delta": self.delta, "table_gradients": listed}
        more |= {name: view.pointer for name, view in optional.items() if view}
        op = "varlen_attention_backward" if call.is_packed else "attention_backward"
        if not call.run(op, self.out, self.lse, self.peak, more):
            call.check_offsets()

    def _input(self, name: str, tensor: Any, dtype: str, what: str, shape: tuple[int, ...]) -> View:
        self.call.inputs[name] = view = checks.tensor(name, tensor, (dtype,), what, *shape)
        return view

    def _per_row(self, name: str, tensor: Any) -> View:
        view = self._input(name, tensor, self.call.real, "the lse's", self.call.lse_shape)
        return dense(view)

    def _zeros(self, shape: tuple[int, ...]) -> View:
        return clear(self.call.query.empty(shape, self.call.real))

    def _share(self, batch: bool, heads: bool, turns: str) -> None:
        """Tasks that add to the same elements have to take turns. On a GPU they add atomically."""
        if self.call.query.device:
            return
        self._shares_batch |= batch
        self._shares_heads |= heads
        self._turns = max(self._turns, TAKES_TURNS[turns])
