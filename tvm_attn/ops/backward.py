"""`attention_backward` and `varlen_attention_backward`."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tvm_attn.ops import checks, scalars
from tvm_attn.ops.arguments import operand
from tvm_attn.ops.call import Call, packed_call, strided_call
from tvm_attn.ops.checks import Tensor, Window
from tvm_attn.ops.memory import clear, dense, placed
from tvm_attn.ops.options import Options
from tvm_attn.ops.results import hand_over
from tvm_attn.parameters import TAKES_TURNS
from tvm_attn.runtime.calling import Arguments
from tvm_attn.runtime.tensors import View

LARGEST_EXACT_LSE = 64  # Rounding one this large moves a probability by 4e-6.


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
    _require_seed(dropout_p, seed)
    options = Options(causal, window, align, scale, softcap, dropout_p, seed, layout)
    return _for_caller(strided_call(q, k, v, options, mask, sinks), dout, out, lse, dlse)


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
    _require_seed(dropout_p, seed)
    options = Options(causal, window, align, scale, softcap, dropout_p, seed)
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, options, sinks)
    return _for_caller(call, dout, out, lse, dlse)


def _require_seed(dropout_p: float, seed: int | None) -> None:
    if scalars.dropout(dropout_p, seed) and seed is None:
        raise ValueError("seed: got None with dropout, expected the seed of the forward call")


def _for_caller(
    call: Call, dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    backward = Backward(call, dout, out, lse, None, dlse)
    backward.recover_sums()
    backward.run()
    dq, dk, dv = (hand_over(x, call.query, call.inputs) for x in backward.gradients)
    return dq, dk, dv


class Backward:
    """One backward pass. `run` fills `gradients` with dq, dk and dv.

    It also fills whatever the `ask_for_*` methods have returned before.
    """

    delta: View | None = None
    mask_gradient: View | None = None

    def __init__(
        self,
        call: Call,
        dout: Tensor,
        out: Tensor,
        lse: Tensor,
        row_max: Tensor | None,
        dlse: Tensor | None,
    ) -> None:
        self.call = call
        dtype = call.query.dtype
        self.dout, self.out = (
            call.readable(self._input(name, x, dtype, "the output's", call.out_shape))
            for name, x in (("dout", dout), ("out", out))
        )
        self.lse = self._per_row("lse", lse)
        self.row_max = None if row_max is None else self._per_row("row_max", row_max)
        self.dlse = None if dlse is None else self._per_row("dlse", dlse)
        self.gradients = [call.query.empty(call.inputs[x].shape, dtype) for x in "qkv"]
        self.table_gradients: dict[int, View] = {}
        self._mask_strides: tuple[int, ...] | None = None
        self._shares_batch = any(x.shape[0] != call.sizes.batch for x in self.gradients)
        self._shares_heads = False
        self._wait_point = TAKES_TURNS["sums"]

    def recover_sums(self) -> None:
        """Runs the forward kernel again for rows whose lse is too large to hold their sum.

        A call on a GPU cannot look at the lse without waiting, and so always does that.
        """
        call = self.call
        if 0 in call.out_shape:
            return
        if call.query.device:
            _, self.lse, self.row_max = call.run_in_parts(call.forward_op())
            return
        lse = self.lse.numpy()
        # The usual case needs no temporary array. That matters, since this part is serial.
        if lse.min() >= -LARGEST_EXACT_LSE and lse.max() <= LARGEST_EXACT_LSE:
            return
        has_lost_sum = np.isfinite(lse) & (np.abs(lse) > LARGEST_EXACT_LSE)
        if has_lost_sum.any():
            _, self.lse, self.row_max = call.run_in_parts(call.forward_op())
            # The other rows keep their lse, so that their bits do not depend on the batch.
            np.copyto(self.lse.numpy(), lse, where=~has_lost_sum)
            np.copyto(self.row_max.numpy(), 0, where=~has_lost_sum)

    def ask_for_delta(self) -> View:
        """Returns the tensor that will hold each row's `dout . out - dlse`."""
        self.delta = self._zeros(self.call.lse_shape)
        return self.delta

    def ask_for_mask(self) -> View:
        """Returns the tensor that will hold the mask's gradient."""
        batch, heads, _, queries, keys = self.call.sizes
        self.mask_gradient = view = self._zeros(self.call.inputs["mask"].shape)
        _, self._mask_strides = checks.mask(view.tensor, (batch, heads, queries), keys)
        by_sequence, by_head, _, by_key = self._mask_strides
        self._share(not by_sequence, not by_head, "tile" if by_key else "task")
        return view

    def ask_for_tables(self, numbers: Collection[int]) -> dict[int, View]:
        """Returns the tensors that will hold the gradients of these tables of the score mod."""
        assert self.call.mods and self.call.mods.score
        mod = self.call.mods.score
        loads = [x for x in mod.program if x.op == "load"]
        for n in numbers:
            self.table_gradients[n] = self._zeros(mod.tables[n].shape)
            # Only an index that is b, h or j itself is sure to keep sequences, heads or keys apart.
            indices = {mod.program[m].op for m in loads[n].operands}
            self._share(
                "b" not in indices, "h" not in indices, "tile" if "j" in indices else "task"
            )
        return self.table_gradients

    def run(self) -> None:
        call = self.call
        mods = call.mods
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
            "takes_turns": self._wait_point,
        }
        for name, view in zip(
            ("dout", "dq", "dk", "dv"), (self.dout, *self.gradients), strict=True
        ):
            more[name] = operand(view, 3, call.strides(view))
        optional = {"dlse": self.dlse, "delta": self.delta, "table_gradients": listed}
        more |= {name: view.pointer for name, view in optional.items() if view}
        op = "varlen_attention_backward" if call.is_packed else "attention_backward"
        if not call.run(op, self.out, self.lse, self.row_max, more):
            call.check_offsets()

    def _input(
        self, name: str, tensor: Tensor, dtype: str, what: str, shape: tuple[int, ...]
    ) -> View:
        self.call.inputs[name] = view = checks.tensor(name, tensor, (dtype,), what, *shape)
        return view

    def _per_row(self, name: str, tensor: Tensor) -> View:
        view = self._input(name, tensor, self.call.real, "the lse's", self.call.lse_shape)
        return dense(view)

    def _zeros(self, shape: tuple[int, ...]) -> View:
        return clear(self.call.query.empty(shape, self.call.real))

    def _share(self, batch: bool, heads: bool, wait_point: str) -> None:
        """Says which tasks may add to the same elements. On a GPU they add atomically."""
        if self.call.query.device:
            return
        self._shares_batch |= batch
        self._shares_heads |= heads
        self._wait_point = max(self._wait_point, TAKES_TURNS[wait_point])
