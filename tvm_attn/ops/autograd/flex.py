"""`flex_attention` as the operators `tvm_attn::flex` and `::flex_backward`.

The dispatcher takes no functions. So the traced mods travel as JSON, and their tables as a list.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_attn.ops.autograd import common
from tvm_attn.ops.autograd.common import Context, Results
from tvm_attn.ops.backward import Backward
from tvm_attn.ops.flex_call import FlexCall, flex_call
from tvm_attn.ops.mask_layout import MaskLayout, fit
from tvm_attn.ops.memory import copy_into
from tvm_attn.ops.mods import take
from tvm_attn.ops.options import Options
from tvm_attn.runtime.tensors import View, describe
from tvm_attn.spec import program_from_json
from tvm_attn.tracing.trace import Mod


def flex_attention(call: FlexCall, partition_size: int) -> Results:
    common.refuse_other_derivatives()
    mods = call.mods
    tables, text = packed(mod for mod in (mods.score, mods.mask) if mod)
    states = [_own_copy(mods.blocks, call.query)] if mods.blocks else []
    q, k, v = (common.as_tensor(name, call.inputs[name].tensor) for name in "qkv")
    settings = text, call.scale, call.options.layout, partition_size
    results: Results = flex(q, k, v, tables, states, [], list(mods.block_size), False, *settings)
    return results


def packed(mods: Iterable[Mod]) -> tuple[list[Tensor], str]:
    """Returns the mods' tables, and all else of them as text."""
    tables, described = [], []
    for mod in mods:
        tables += [common.as_tensor(mod.name, x.tensor) for x in mod.tables]
        captures = [None if isinstance(x, View) else x for x in mod.captures]
        described.append((mod.name, mod.program, captures))
    return tables, json.dumps(described)


def unpacked(tables: Sequence[Tensor], text: str) -> list[Mod]:
    views = (describe("a captured tensor", table) for table in tables)
    return [
        Mod(name, program_from_json(program), [next(views) if x is None else x for x in captures])
        for name, program, captures in json.loads(text)
    ]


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
    blocks: list[Tensor],
    mask_shape: list[int],
    block_size: list[int],
    is_sorted_here: bool,
    mods: str,
    scale: float | None,
    layout: str,
) -> FlexCall:
    """Rebuilds the call from the operator's inputs."""
    common.refuse_forward_mode()
    call = flex_call(q, k, v, Options(scale=scale, layout=layout))
    sides = tuple(block_size)
    for mod in unpacked(tables, mods):
        if mod.name == "score_mod":
            call.mods.set_score(mod)
        elif mask_shape:
            mask = MaskLayout(tuple(mask_shape), sides, blocks, is_sorted_here)
            call.mods.set_mask(*fit(mod, mask, call.scores, call.real, call.query.device), sides)
        else:
            call.mods.set_mask(mod, describe("block_mask", blocks[0]), sides)
    return call


@torch.library.custom_op("tvm_attn::flex", mutates_args=())
def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],
    blocks: list[Tensor],
    mask_shape: list[int],
    block_size: list[int],
    is_sorted_here: bool,
    mods: str,
    scale: float | None,
    layout: str,
    partition_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """With a `mask_shape`, the mask's arguments are a `MaskLayout` whose lists are `blocks`.

    Without one, the mask has been fitted to the call, and `blocks` holds its states.
    """
    mask = blocks, mask_shape, block_size, is_sorted_here
    call = _open(q, k, v, tables, *mask, mods, scale, layout)
    out, log_sum, row_max = call.run_in_parts("flex_attention", {"partition_size": partition_size})
    return out.tensor, log_sum.tensor, row_max.tensor


@flex.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Results:
    *_, layout, _ = rest
    rows = q.shape[:-1] if layout == "bhld" else q.transpose(1, 2).shape[:-1]
    return common.empty_results(q, v, rows)


@torch.library.custom_op("tvm_attn::flex_backward", mutates_args=())
def _flex_backward(
    results: list[Tensor],
    wanted: list[int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],
    blocks: list[Tensor],
    mask_shape: list[int],
    block_size: list[int],
    is_sorted_here: bool,
    mods: str,
    scale: float | None,
    layout: str,
) -> list[Tensor]:
    """Returns dq, dk, dv and the gradients of the `wanted` tables.

    `results` holds dout, the forward operator's three results, and dlse.
    """
    mask = blocks, mask_shape, block_size, is_sorted_here
    call = _open(q, k, v, tables, *mask, mods, scale, layout)
    backward = Backward(call, *results)
    found = backward.ask_for_tables(wanted) if wanted else {}
    if call.has_parts:
        _run_parts(call, backward, results)
    else:
        backward.run()
    gradients = [x.tensor for x in backward.gradients]
    return gradients + [found[n].tensor.to(tables[n]) for n in wanted]


def _run_parts(call: FlexCall, whole: Backward, results: list[Tensor]) -> None:
    """Each part fills its own share of dq, dk and dv, and adds to the same gradients of tables."""
    dq, dk, dv = whole.gradients
    for n, (part, sequences) in enumerate(call.parts()):
        backward = Backward(part, *(x[sequences.start : sequences.stop] for x in results))
        backward.gradients = [take(dq, sequences), *(take(x, range(n, n + 1)) for x in (dk, dv))]
        if whole.table_gradients:
            backward.ask_for_tables(list(whole.table_gradients))
            backward.table_gradients = whole.table_gradients
        backward.run()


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
    q, k, v, tables, blocks, *ctx.settings, _ = inputs
    *_, row_max = output
    ctx.mark_non_differentiable(row_max)
    ctx.save_for_backward(*output, q, k, v, *tables, *blocks)
    ctx.tables = len(tables)
    # A mask is piecewise constant, so its tables, which come last, get no gradient.
    *_, text, _, _ = ctx.settings
    mods = json.loads(text)
    of_score = sum(captures.count(None) for name, _, captures in mods if name == "score_mod")
    ctx.wanted = [n for n in range(of_score) if tables[n].requires_grad]


def _differentiate(ctx: Context, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[object, ...]:
    out, log_sum, row_max, q, k, v, *others = ctx.saved_tensors
    tables, blocks = others[: ctx.tables], others[ctx.tables :]
    results = [dout, out, log_sum, row_max, dlse]
    dq, dk, dv, *found = _flex_backward(results, ctx.wanted, q, k, v, tables, blocks, *ctx.settings)
    of_table = dict(zip(ctx.wanted, found, strict=True))
    dtables = [of_table.get(n) for n in range(len(tables))]
    # PyTorch takes an empty list for one of tensors, and wants the same back.
    of_settings: list[object] = [[] if x == [] else None for x in ctx.settings]
    return dq, dk, dv, dtables, [None] * len(blocks), *of_settings, None


flex.register_autograd(_differentiate, setup_context=_save)
_flex_backward.register_autograd(common.refuse_second_derivative)
