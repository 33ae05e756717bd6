"""A whole attention layer: projections of the tokens, attention, and a projection of the result."""

from __future__ import annotations

from typing import Any, NamedTuple

from tvm_attn.ops import checks, linear, scalars
from tvm_attn.ops.backward import attention_backward
from tvm_attn.ops.checks import Tensor
from tvm_attn.ops.dispatch import autograd_for, uncompiled
from tvm_attn.ops.forward import attention
from tvm_attn.ops.memory import clear, device_of, require_device
from tvm_attn.ops.results import hand_over
from tvm_attn.runtime.tensors import View, describe
from tvm_attn.spec import FLOAT_DTYPES, real_of


class Projections(NamedTuple):
    """A layer's weights, each `[outputs, inputs]`, and its biases, or the gradients of those."""

    wq: Tensor
    wk: Tensor
    wv: Tensor
    wo: Tensor
    bq: Tensor | None = None
    bk: Tensor | None = None
    bv: Tensor | None = None
    bo: Tensor | None = None


@uncompiled
def multi_head_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Any:
    """`attention` on `[L, H*D]` or `[B, L, H*D]` tensors, which it does not copy.

    k and v may have fewer heads. The options are those of `attention`, less `layout` and `out`.
    """
    result = attention(*_in_heads(q, k, v, heads), layout="blhd", out=None, **options)
    out, lse = result if isinstance(result, tuple) else (result, None)
    out = out.reshape((*q.shape[:-1], out.shape[2] * out.shape[3]))
    if lse is None:
        return out
    return out, (lse if len(q.shape) == 3 else lse[0])


def multi_head_attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    dlse: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)` of `multi_head_attention`, in the shapes of q, k and v.

    Unless it gets both that call's `out` and its `lse`, it computes them again. Which keys are
    valid is a bool `mask`: a mask of 1.0 and 0.0 would be added to the scores.
    """
    operands = _in_heads(q, k, v, heads)
    batch, tokens = operands[0].shape[:2]
    width = operands[2].shape[3]
    dtype = describe("q", q).dtype

    def in_heads(name: str, x: Tensor) -> Tensor:
        checks.tensor(name, x, (dtype,), "the output's", *q.shape[:-1], heads * width)
        return x.reshape((batch, tokens, heads, width))

    def with_batch(name: str, x: Tensor) -> Tensor:
        checks.tensor(name, x, (real_of(dtype),), "the lse's", *q.shape[:-2], heads, tokens)
        return x.reshape((batch, heads, tokens))

    dout = in_heads("dout", dout)
    dlse = None if dlse is None else with_batch("dlse", dlse)
    if out is None or lse is None:
        out, lse = attention(*operands, layout="blhd", return_lse=True, **options)
    else:
        out, lse = in_heads("out", out), with_batch("lse", lse)
    tensors = dout, *operands, out, lse
    dq, dk, dv = attention_backward(*tensors, layout="blhd", dlse=dlse, **options)
    return dq.reshape(tuple(q.shape)), dk.reshape(tuple(k.shape)), dv.reshape(tuple(v.shape))


@uncompiled
def project_kv(context: Tensor, weights: Projections) -> tuple[Tensor, Tensor]:
    """Return K and V, so that `projected_attention` can attend to them many times."""
    return _project(context, weights, "k"), _project(context, weights, "v")


@uncompiled
def projected_attention(
    x: Tensor,
    weights: Projections,
    heads: int,
    *,
    context: Tensor | None = None,
    kv: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """An attention layer on `[L, E]` or `[B, L, E]`.

    Keys and values come from `x` itself, from a `context`, or ready made as `project_kv`'s `kv`.
    The options are those of `multi_head_attention`, less `return_lse`.
    """
    if kv is None:
        kv = project_kv(x if context is None else context, weights)
    elif context is not None or not isinstance(kv, tuple | list) or len(kv) != 2:
        raise ValueError("kv: expected a pair (k, v), and no context beside it")
    out = multi_head_attention(_project(x, weights, "q"), *kv, heads, return_lse=False, **options)
    return _project(out, weights, "o")


def projected_attention_backward(
    dout: Tensor,
    x: Tensor,
    weights: Projections,
    heads: int,
    *,
    context: Tensor | None = None,
    gradients: Projections | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None, Projections]:
    """`(dx, dcontext, gradients)` of `projected_attention`, which it computes again.

    The weights' gradients are added to `gradients`, less any that are None, or else to new zeros.
    """
    if "kv" in options:
        raise TypeError(
            "kv: got keys that are ready made, expected the context that they came from"
        )
    given = {"x": x, "context": context, "dout": dout} | _checked(weights)._asdict()
    inputs = {name: describe(name, one) for name, one in given.items() if one is not None}
    tokens = inputs["x"]
    source = inputs.get("context", tokens)
    sources = {"q": tokens, "k": source, "v": source}
    device_of(inputs)
    plain = Projections(*(one and _untracked(one) for one in map(inputs.get, Projections._fields)))
    flat = [_project(_untracked(one), plain, name) for name, one in sources.items()]
    q, k, v = _in_heads(flat[0], flat[1], flat[2], heads)
    if options.get("dropout_p") and options.get("seed") is None:
        raise ValueError("seed: got None with dropout, expected the seed of the forward call")
    out, lse = attention(q, k, v, layout="blhd", return_lse=True, **options)
    mixed = describe("out", out.reshape((*tokens.shape[:-1], heads * v.shape[3])))
    width = _layer(mixed, plain, "o")[0].shape[0]
    dy = checks.tensor("dout", dout, (tokens.dtype,), "the output's", *tokens.shape[:-1], width)
    sums = _gradient_buffers(gradients, inputs)

    dmixed = mixed.empty(mixed.shape, mixed.dtype)
    linear.add_input_gradient(dy, inputs["wo"], dmixed, accumulates=False)
    dmixed_heads = dmixed.reshape(tuple(out.shape))
    found = attention_backward(dmixed_heads, q, k, v, out, lse, layout="blhd", **options)
    linear.add_weight_gradients(dy, mixed, sums.get("wo"), sums.get("bo"))
    dx = dsource = tokens.empty(tokens.shape, tokens.dtype)
    if context is not None:
        dsource = tokens.empty(source.shape, tokens.dtype)
    for name, gradient, like in zip("qkv", found, flat, strict=True):
        dy = describe("dy", gradient.reshape(like.shape))
        target = dx if name == "q" else dsource
        is_first = name == "q" or (name == "k" and dsource is not dx)
        linear.add_input_gradient(dy, inputs[f"w{name}"], target, accumulates=not is_first)
        linear.add_weight_gradients(dy, sources[name], sums.get(f"w{name}"), sums.get(f"b{name}"))
    for view in sums.values():
        view.mark_written()
    if gradients is None:
        views = map(sums.get, Projections._fields)
        gradients = Projections(*(one and hand_over(one, tokens, {}) for one in views))
    dcontext = None if context is None else hand_over(dsource, tokens, {})
    return hand_over(dx, tokens, {}), dcontext, gradients


def _untracked(view: View) -> View:
    return view.part(view.shape, view.strides)


def _gradient_buffers(gradients: Projections | None, inputs: dict[str, View]) -> dict[str, View]:
    """Returns the tensors that the weights' gradients are added to.

    Those of 16-bit weights may be float32.
    """
    tokens = inputs["x"]
    buffers: dict[str, View] = {}
    for name in Projections._fields:
        if gradients is None and name in inputs:
            buffers[name] = tokens.empty(inputs[name].shape, _gradient_dtype(inputs[name], tokens))
            clear(buffers[name])
        elif gradients is not None and (given := getattr(_checked(gradients), name)) is not None:
            label = f"gradients.{name}"
            dtypes = list(dict.fromkeys((tokens.dtype, real_of(tokens.dtype))))
            shape = inputs[f"w{name[1]}"].shape[: 2 if name[0] == "w" else 1]
            view = checks.tensor(label, given, dtypes, f"{name}'s", *shape)
            require_device(label, view, "x", tokens.device)
            checks.writable(label, view, inputs | buffers)
            buffers[name] = view
    return buffers


def _gradient_dtype(weight: View, tokens: View) -> str:
    return weight.dtype if weight.dtype == real_of(tokens.dtype) else tokens.dtype


def _checked(weights: object) -> Projections:
    if not isinstance(weights, Projections):
        raise TypeError(f"weights, gradients: got {type(weights).__name__}, expected Projections")
    return weights


def _layer(x: View, weights: Projections, name: str) -> tuple[View, View | None]:
    """Returns the checked weight and bias of the projection `name`, which is q, k, v or o."""
    w, bias = (getattr(_checked(weights), kind + name) for kind in "wb")
    w = checks.tensor(f"w{name}", w, (x.dtype,), "[outputs, inputs]", None, x.shape[-1])
    if bias is not None:
        bias = checks.tensor(f"b{name}", bias, FLOAT_DTYPES, "[outputs]", w.shape[0])
    return w, bias


def _project(x: Tensor, weights: Projections, name: str) -> Tensor:
    if autograd := autograd_for(x):
        x, cast = autograd.in_one_dtype(x, getattr(_checked(weights), f"w{name}"))
        weights = weights._replace(**{f"w{name}": cast})
    source = _tokens("x" if name == "q" else "x or context", x)
    w, bias = _layer(source, weights, name)
    tensors = x, w.tensor, bias and bias.tensor
    if autograd := autograd_for(*tensors):
        return autograd.linear(*tensors)
    inputs = {"w": w, "bias": bias or w}
    return hand_over(linear.project(source, w, bias, source), source, inputs)


def _tokens(name: str, tensor: Tensor) -> View:
    view = checks.tensor(name, tensor, FLOAT_DTYPES)
    if len(view.shape) not in (2, 3):
        raise ValueError(f"{name}: got shape {view.shape}, expected [L, width] or [B, L, width]")
    return view


def _in_heads(q: Tensor, k: Tensor, v: Tensor, heads: int) -> list[Tensor]:
    """Returns q, k and v as `[B,L,H,D]`. Dividing the last axis never needs a copy."""
    shapes = [_tokens(name, x).shape for name, x in zip("qkv", (q, k, v), strict=True)]

    def divided(name: str, width: int, divisor: int, what: str) -> int:
        if not width or width % divisor:
            raise ValueError(
                f"{name}: got a width of {width}, expected a multiple of {divisor} {what}"
            )
        return width // divisor

    size = divided("q", shapes[0][-1], scalars.integer("heads", heads, 1), "heads")
    kv_heads = divided("k", shapes[1][-1], size, "columns a head")
    parts = (
        (heads, size),
        (kv_heads, size),
        (kv_heads, divided("v", shapes[2][-1], kv_heads, "heads")),
    )
    return [
        x.reshape((1, *shape[:-1], *part)[-4:])
        for x, shape, part in zip((q, k, v), shapes, parts, strict=True)
    ]
