"""The functions on a KV cache as operators of the same names, which declare what they write.

An operator has its function's parameters, less `out`. The mods come last, packed as for
`tvm_attn::flex`. It returns the output and, if that is wanted, the lse.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tvm_attn.ops import scalars
from tvm_attn.ops.append import REACH_THE_CACHE, write_cache
from tvm_attn.ops.autograd import common, flex, inductor
from tvm_attn.ops.autograd.common import Context
from tvm_attn.ops.checks import NEEDS_GRADIENT
from tvm_attn.ops.copy_slots import copy_slots
from tvm_attn.ops.decode import decode
from tvm_attn.ops.kv_cache import columns_of
from tvm_attn.ops.paged import paged_attention
from tvm_attn.ops.replay import replayed
from tvm_attn.ops.step import decode_step, step_dtype
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.runtime.tensors import dtype_name
from tvm_attn.runtime.torch_tensors import NO_GRADIENT

Given = dict[str, Any]  # A call's arguments by name.
# It returns an empty output for these arguments, and the shape of the lse.
Fake = Callable[[Given], tuple[Tensor, tuple[int, ...]]]

# All other parameters are tensors.
_OPTIONS = {
    "causal": "bool",
    "layout": "str",
    "out_scale": "float?",
    "partition_size": "SymInt?",
    "return_lse": "bool",
    "rope": "str",
    "scale": "float?",
    "softcap": "float?",
    "window": "SymInt[]?",
}
_MODS = "score_mod", "mask_mod"
_SCALES = "k_scale", "v_scale"
_CACHE = "k_cache", "v_cache", *_SCALES


class Operator:
    """The operator for one function. With no `fake` it has no result."""

    def __init__(self, public: Callable[..., Any], fake: Fake | None, writes: bool) -> None:
        function = inspect.unwrap(public)
        self._signature = inspect.signature(function)
        self._names = tuple(x for x in self._signature.parameters if x not in ("out", *_MODS))
        self._function = replayed(function)
        self._fake = fake
        self._writes = writes
        name = f"tvm_attn::{function.__name__}"
        parameters = ", ".join(f"{self._type_of(x)} {x}" for x in self._names)
        parameters += ", Tensor[] tables, str mods" if fake else ""
        results = "(Tensor, Tensor)" if fake else "()"
        # `custom_op` would wrap each call in more Python than the function itself runs.
        torch.library.define(name, f"({parameters}) -> {results}", tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(name, "default", self._run)
        torch.library.register_fake(name, self._run_on_fakes)
        self._operator = getattr(torch.ops.tvm_attn, function.__name__).default

    def bind(self, arguments: tuple[object, ...], options: Given) -> Given:
        """Returns all of a call's arguments."""
        bound = self._signature.bind(*arguments, **options)
        bound.apply_defaults()
        return dict(bound.arguments)

    def record(self, given: Given, tables: Sequence[Tensor] = (), mods: str = "") -> Any:
        """Calls the operator, and returns what the function would."""
        common.refuse_forward_mode()
        device = common.as_tensor("k_cache", given["k_cache"]).device
        values = {name: _plain(name, given[name], device) for name in self._names}
        tracked = {name: x for name, x in values.items() if _needs_gradient(x)}
        for name, tensor in tracked.items():
            if self._writes and name in REACH_THE_CACHE:
                raise ValueError(f"{name}: {NEEDS_GRADIENT}")
            values[name] = tensor.detach()
        if self._writes:
            values |= {name: _writable(name, values[name]) for name in _SCALES}
        if not self._fake:
            return self._operator(*values.values())
        tracked |= {f"table {n}": x for n, x in enumerate(tables) if _needs_gradient(x)}
        out, lse = self._operator(*values.values(), [x.detach() for x in tables], mods)
        if given["out"] is not None:
            out = _write_out(given["out"], out, bool(tracked))
        if tracked:
            out, lse = (_NoGradient.apply(x, *tracked.values()) for x in (out, lse))
        return (out, lse) if values["return_lse"] else out

    def _type_of(self, name: str) -> str:
        if self._writes and name in _CACHE:
            return f"Tensor({'abcd'[_CACHE.index(name)]}!)?"
        return _OPTIONS.get(name, "Tensor?")

    def _run(self, *values: Any) -> tuple[Tensor, Tensor] | None:
        common.refuse_forward_mode()
        given = dict(zip(self._names, values, strict=False))
        if self._fake and values[-1]:
            given |= {mod.name: mod for mod in flex.unpacked(*values[-2:])}
        if window := given.get("window"):
            given["window"] = tuple(None if side == UNBOUNDED else side for side in window)
        result = self._function(**given)
        return (result, result.new_empty(0)) if isinstance(result, Tensor) else result

    def _run_on_fakes(self, *values: Any) -> tuple[Tensor, Tensor] | None:
        given = dict(zip(self._names, values, strict=False))
        if self._writes:
            inductor.keep_offsets(given[name] for name in _CACHE)
        if not self._fake:
            return None
        out, rows = self._fake(given)
        if not given["return_lse"]:
            return out, out.new_empty(0)
        return out, out.new_empty(rows, dtype=common.real_of(given["k_cache"].dtype))


def _plain(name: str, value: Any, device: torch.device) -> Any:
    """Returns an argument as the dispatcher takes it, which would refuse a bad one less clearly."""
    kind = _OPTIONS.get(name)
    if kind == "bool":
        return scalars.flag(name, value)
    if value is None or kind == "str":
        return value
    if name == "window":
        return list(scalars.band(False, value, "top_left", None)[:2])
    if name == "partition_size":
        return scalars.partition_size(value)
    if kind == "float?":
        return common.number(name, value)
    if name == "lengths" and type(value) in (int, torch.SymInt):
        return torch.scalar_tensor(value, dtype=torch.int64, device=device)
    if name in _SCALES and isinstance(value, int | float):
        return torch.scalar_tensor(value, dtype=torch.float32, device=device)
    return common.as_tensor(name, value)


def _writable(name: str, scales: Tensor | None) -> Tensor | None:
    """PyTorch lets no operator write an expanded tensor. One that is only read can be a copy."""
    if scales is None:
        return None
    is_expanded = [size > 1 and not scales.stride(n) for n, size in enumerate(scales.shape)]
    if not any(is_expanded):
        return scales
    if scales.dim() > 2 and not is_expanded[0] and not is_expanded[2]:
        raise ValueError(
            f"{name}: got scales that are expanded over the heads, which a graph cannot write; "
            "expected an axis of size 1 there"
        )
    return scales[tuple(slice(1 if x else None) for x in is_expanded)].clone()


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _write_out(out: Tensor, result: Tensor, is_tracked: bool) -> Tensor:
    if out.dtype != result.dtype:
        raise TypeError(f"out: got dtype {out.dtype}, expected {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out: got shape {tuple(out.shape)}, expected {tuple(result.shape)}")
    if is_tracked or _needs_gradient(out):
        raise ValueError("out: got a tensor beside one that requires grad, expected None then")
    return out.copy_(result)


class _NoGradient(torch.autograd.Function):
    """A compiler traces the backward pass at once, so only running that may raise."""

    @staticmethod
    def forward(ctx: Context, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.inputs = [(x.shape, x.dtype) for x in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse_gradient(gradient)
        return None, *(refusal.to(dtype).expand(shape) for shape, dtype in ctx.inputs)


@torch.library.custom_op("tvm_attn::no_gradient", mutates_args=(), schema="(Tensor of) -> Tensor")
def _refuse_gradient(of: Tensor) -> NoReturn:
    raise NotImplementedError(NO_GRADIENT)


_refuse_gradient.register_fake(lambda of: of.new_empty(()))


def _attended(given: Given) -> Tensor:
    """Returns the empty output for q, which has the head size of V's cache."""
    q = given["q"]
    cache = given["v_cache"]
    dtype = dtype_name(cache.dtype)
    return q.new_empty((*q.shape[:-1], *(columns_of(dtype, x) for x in cache.shape[-1:])))


def _decoded(given: Given) -> tuple[Tensor, tuple[int, ...]]:
    out = _attended(given)
    return out, out.shape[:-1]


def _paged(given: Given) -> tuple[Tensor, tuple[int, ...]]:
    out = _attended(given)
    return out, out.shape[:-1][::-1]


def _stepped(given: Given) -> tuple[Tensor, tuple[int, ...]]:
    qkv, cache = given["qkv"], given["k_cache"]
    if qkv.dim() != 3 or cache.dim() != 4:  # The function will say what is wrong.
        return torch.empty_like(qkv), qkv.shape[:-1]
    batch, all_heads, width = qkv.shape
    rows = batch, max(all_heads - 2 * cache.shape[1], 0)
    dtype = step_dtype(*(dtype_name(x.dtype) for x in (qkv, cache)))
    dtype = dtype if given["out_scale"] is None else "int8"
    return qkv.new_empty((*rows, width), dtype=getattr(torch, dtype)), rows


OPERATORS = {
    "decode": Operator(decode, _decoded, writes=False),
    "paged_attention": Operator(paged_attention, _paged, writes=False),
    "decode_step": Operator(decode_step, _stepped, writes=True),
    "write_cache": Operator(write_cache, None, writes=True),
    "copy_slots": Operator(copy_slots, None, writes=True),
}
