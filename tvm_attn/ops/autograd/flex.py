"""`flex_attention` as the operators `tvm_attn::flex` and `::flex_backward`.

The dispatcher takes no functions. So the traced mods travel as JSON, and their tables as a list.
"""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops.autograd import common
from tvm_attn.ops.autograd.common import Context, Results
from tvm_attn.ops.backward import Backward
from tvm_attn.ops.call import Call, strided_call
from tvm_attn.ops.memory import copy_into
from tvm_attn.ops.mods import Mods
from tvm_attn.ops.options import Options
from tvm_attn.runtime.tensors import View, describe
from tvm_attn.spec import program_from_json
from tvm_attn.tracing.trace import Mod


def flex_attention(
    call: Call, partition_size: int, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    common.refuse_other_derivatives()
    assert call.mods
    mods = [mod for mod in (call.mods.score, call.mods.mask) if mod]
    tables = [common.as_tensor(mod.name, x.tensor) for mod in mods for x in mod.tables]
    described = [
        (mod.name, mod.program, [None if isinstance(x, View) else x for x in mod.captures])
        for mod in mods
    ]
    blocks = call.mods.blocks and _own_copy(call.mods.blocks, call.query)
    q, k, v = (common.as_tensor(name, call.inputs[name].tensor) for name in "qkv")
    text = json.dumps([described, call.mods.block_size, partition_size])
    return common.joined(_flex(q, k, v, tables, blocks, text, call.scale), return_lse)


def _own_copy(states: View, query: View) -> Tensor:
    """Copies a block mask's states, which may be another library's or from inference mode."""
    copy = query.empty(states.shape, states.dtype)
    copy_into(copy, states)
    return common.as_tensor("block_mask", copy.tensor)


def _open(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],
    blocks: Tensor | None,
    text: str,
    scale: float,
) -> tuple[Call, int]:
    """Rebuilds the call from the operator's inputs, and returns it with its partition size."""
    common.refuse_forward_mode()
    call = strided_call(q, k, v, Options(scale=scale))
    call.mods = mods = Mods(call.inputs, call.real, call.sizes, None)
    described, block_size, partition_size = json.loads(text)
    views = (describe("a captured tensor", table) for table in tables)
    for name, instructions, captures in described:
        mod = Mod(
            name,
            program_from_json(instructions),
            [next(views) if x is None else x for x in captures],
        )
        if name == "score_mod":
            mods.set_score(mod)
        else:
            mods.set_mask(mod, describe("block_mask", blocks), tuple(block_size))
    return call, partition_size


@torch.library.custom_op("tvm_attn::flex", mutates_args=())
def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],
    blocks: Tensor | None,
    mods: str,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    call, partition_size = _open(q, k, v, tables, blocks, mods, scale)
    out, log_sum, row_max = call.run_in_parts("flex_attention", {"partition_size": partition_size})
    return out.tensor, log_sum.tensor, row_max.tensor


@_flex.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Results:
    return common.empty_results(q, v, q.shape[:-1])


@torch.library.custom_op("tvm_attn::flex_backward", mutates_args=())
def _flex_backward(
    results: list[Tensor],
    wanted: list[int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],
    blocks: Tensor | None,
    mods: str,
    scale: float,
) -> list[Tensor]:
    """Returns dq, dk, dv and the gradients of the `wanted` tables.

    `results` holds dout, the forward operator's three results, and dlse.
    """
    call, _ = _open(q, k, v, tables, blocks, mods, scale)
    backward = Backward(call, *results)
    found = backward.ask_for_tables(wanted) if wanted else {}
    backward.run()
    gradients = [x.tensor for x in backward.gradients]
    return gradients + [found[n].tensor.to(tables[n]) for n in wanted]


@_flex_backward.register_fake
def _(
    results: list[Tensor],
    wanted: list[int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],
    *rest: object,
) -> list[Tensor]:
    return common.empty_gradients(q, k, v, *(tables[n] for n in wanted))


def _save(ctx: Context, inputs: tuple[Any, ...], output: Results) -> None:
    q, k, v, tables, blocks, ctx.mods, ctx.scale = inputs
    *_, row_max = output
    ctx.mark_non_differentiable(row_max)
    ctx.save_for_backward(*output, q, k, v, blocks, *tables)
    # A mask is piecewise constant, so its tables, which come last, get no gradient.
    mods, *_ = json.loads(ctx.mods)
    of_score = sum(captures.count(None) for name, _, captures in mods if name == "score_mod")
    ctx.wanted = [n for n in range(of_score) if tables[n].requires_grad]


def _differentiate(ctx: Context, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[object, ...]:
    out, log_sum, row_max, q, k, v, blocks, *tables = ctx.saved_tensors
    results = [dout, out, log_sum, row_max, dlse]
    dq, dk, dv, *found = _flex_backward(
        results, ctx.wanted, q, k, v, tables, blocks, ctx.mods, ctx.scale
    )
    of_table = dict(zip(ctx.wanted, found, strict=True))
    dtables = [of_table.get(n) for n in range(len(tables))]
    return dq, dk, dv, dtables, None, None, None


_flex.register_autograd(_differentiate, setup_context=_save)
_flex_backward.register_autograd(common.refuse_second_derivative)
