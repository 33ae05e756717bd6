"""Traces mods under `torch.compile`, where the tensors that they capture may not exist yet.

Dynamo records the mods as it does for PyTorch's own flex attention: each is a small graph, whose
inputs are all that it captures. PyTorch's operator never runs, though. It sits in a subgraph that
is interpreted here, where those graphs get traced values and so give programs as in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch._higher_order_ops.flex_attention import flex_attention as pytorchs_operator
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.nn.attention.flex_attention import BlockMask
from torch.utils import _pytree as pytree

from tvm_attn.runtime.tensors import View, dtype_name
from tvm_attn.tracing import values
from tvm_attn.tracing.trace import Mod, trace
from tvm_attn.tracing.values import Table, Traced

R = TypeVar("R")
Function = Callable[..., Any]
# This is a traced mod. While Dynamo records, a tensor that depends on it stands in.
Recorded = Mod | Tensor


def with_mods(
    score_mod: Function | None,
    mask_mod: Function | None,
    score: Tensor,
    use: Callable[[list[Recorded]], R],
    eagerly: Callable[[], R],
) -> R:
    """Returns `use(mods)`, or `eagerly()` between graphs if Dynamo cannot record a mod.

    `score` has four axes of size 1, and the dtype and the device of the scores.
    """

    def body(is_recorded: bool = True) -> R:
        if not is_recorded:
            return eagerly()
        mods = []
        if score_mod is not None:
            mods.append(_recorded("score_mod", score_mod, score))
        if mask_mod is not None:
            with torch.no_grad():
                mods.append(_recorded("mask_mod", lambda _, *place: mask_mod(*place), score))
        return use(mods)

    result: R = dynamo_bypassing_wrapper(_interpreted, body)
    return result


def _recorded(name: str, function: Function, score: Tensor) -> Recorded:
    """Either mod passes for a score mod, as PyTorch's masks may capture nothing with a gradient."""
    x = score.new_zeros((1, 1, 1, 1), dtype=torch.int32)  # It stands for each list of blocks.
    mask = BlockMask((1, 1), x, x, x, x, x, x, x, x).as_tuple()
    mod: Recorded = pytorchs_operator(score, score, score, function, mask, 1.0, {"name": name})[0]
    return mod


def _interpreted(body: Callable[..., R]) -> Callable[..., R]:
    if isinstance(body, fx.GraphModule):
        return _Body(body).run
    return lambda: body(is_recorded=False)


class _Body(fx.Interpreter):
    """In this subgraph, the first result of PyTorch's operator is the traced mod."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not pytorchs_operator:
            return target(*args, **kwargs)
        score, _, _, graph, _, _, options, captured, _ = args
        real = dtype_name(score.dtype)
        return _ModGraph(graph, real).trace(options["name"], captured), None, None


class _ModGraph(fx.Interpreter):
    """Runs a mod's graph. What does not depend on the mod's inputs runs on tensors as usual."""

    def __init__(self, graph: fx.GraphModule, real: str) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.real = real

    def trace(self, name: str, captured: Sequence[object]) -> Mod:
        def function(*inputs: Traced) -> object:
            no_score = [None] if name == "mask_mod" else []
            return self._value(self.run(*no_score, *inputs, *captured))

        return trace(name, function, self.real, True)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not _has_traced(args, kwargs):
            return target(*args, **kwargs)
        if target is operator.getitem:
            table, indices = args
            table = _table(table) if isinstance(table, Tensor) else table
            return table[pytree.tree_map(self._value, indices)]
        if type(target).__name__.startswith("numpy_"):  # Dynamo has wrapped a NumPy function.
            name = target.__name__.removeprefix("wrapped_").rstrip("_")
            args, kwargs = self._values(args, kwargs)
            return values.call(name, *args, **kwargs)
        if target is torch.as_tensor:
            return args[0]
        args, kwargs = self._values(args, kwargs)
        return target(*args, **kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not _has_traced(args, kwargs):
            return super().call_method(target, args, kwargs)
        if target in ("view_as", "cpu"):  # This is how Dynamo records `numpy()`.
            return args[0]
        args, kwargs = self._values(args, kwargs)
        return values.method(target, *args, **kwargs)

    def _values(self, args: Any, kwargs: Any) -> Any:
        return pytree.tree_map(self._value, (args, dict(kwargs)))

    def _value(self, x: Any) -> object:
        """A symbolic number becomes a tensor, so that the graph serves all of its values."""
        dtypes = {torch.SymBool: "bool", torch.SymInt: "int64", torch.SymFloat: self.real}
        if type(x) in dtypes:
            x = torch.scalar_tensor(x, dtype=getattr(torch, dtypes[type(x)]))
        if not isinstance(x, Tensor):
            return x
        return _table(x.reshape(()) if x.numel() == 1 else x)


def _has_traced(args: Any, kwargs: Any) -> bool:
    return any(isinstance(x, Traced) for x in pytree.tree_leaves((args, kwargs)))


def _table(tensor: Tensor) -> Table:
    """The view has no address, since the tensor may be fake. The operator gets the tensor."""
    dtype = dtype_name(tensor.dtype)
    return Table(View.of(tensor, 0, tuple(tensor.shape), tensor.stride(), dtype, None))
