"""Finds attention in a graph, as one operator or as two products around a softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from tvm_attn.parameters import UNBOUNDED
from tvm_attn.relax import scores, site, sizes, views
from tvm_attn.relax.graph import Graph, Unfusable, Value, dtype_of, reshape, shape_of
from tvm_attn.relax.site import Options
from tvm_attn.relax.sizes import Size
from tvm_attn.relax.views import Quant, View
from tvm_attn.spec import FLOAT_DTYPES

_OPERATORS = ("nn.attention", "nn.attention_bias", "nn.attention_var_len")
_LONGEST_CHAIN = 10


@dataclass
class Attention:
    """One attention, with the earlier forms of each operand and the later ones of its result."""

    operands: list[list[View]]
    results: list[View]
    options: Options
    extras: dict[str, Value] = field(default_factory=dict)
    gain: float = 1.0  # multiplies the result
    p_quant: Quant | None = None  # as for uint8


def is_anchor(graph: Graph, value: Value) -> bool:
    """Whether this is an attention operator, or a softmax that weighs something."""
    name, call = graph.producer(value)
    if name == "call_pure_packed":
        return getattr(call.args[0], "global_symbol", "") == site.PLACEHOLDER
    return name in _OPERATORS or (name == "nn.softmax" and _reaches_matmul(graph, value))


def recognise(graph: Graph, anchor: Value) -> Attention:
    name, call = graph.producer(anchor)
    if name == "nn.softmax":
        return _pattern(graph, anchor)
    roles = "bthd" if name in _OPERATORS else "bhtd"
    if name in _OPERATORS:
        operands, options, extras = _operator(name, call.args, call.attrs)
    else:
        operands, options, extras = site.read_placeholder(call.args)
    if "mask" in extras:
        extras["mask"] = graph.original(extras["mask"], "broadcast_to")
    forms = [
        views.sources(graph, View.plain(x, roles), n) for x, n in zip(operands, "qkv", strict=True)
    ]
    return Attention(
        forms, [*views.destinations(graph, View.plain(anchor, roles))], options, extras
    )


def _operator(
    name: str, args: list[Value], attrs: Value
) -> tuple[list[Value], Options, dict[str, Value]]:
    is_packed = name.endswith("var_len")
    causal = attrs.causal_mask
    alignments = {None: "top_left", "TopLeft": "top_left"}
    alignments["BottomRight"] = "bottom_right" if is_packed else "distance"
    if causal not in alignments:
        raise Unfusable(f"causal_mask is {causal!r}")
    window = None if attrs.window_size is None else int(attrs.window_size)
    if window is not None and (not causal or window < 1):
        raise Unfusable("Relax defines only a positive window_size, beside a causal_mask")
    width = shape_of(args[0])[-1]
    default = width**-0.5 if isinstance(width, int) and width else 1.0
    scale = default if attrs.scale is None else float(attrs.scale.value)
    left = window - 1 if window else UNBOUNDED
    right = 0 if causal else UNBOUNDED
    names = ("q_offsets", "k_offsets") if is_packed else ("mask",)
    options = Options(scale, 0.0, left, right, alignments[causal])
    return args[:3], options, dict(zip(names, args[3:], strict=False))


def _reaches_matmul(graph: Graph, value: Value, depth: int = _LONGEST_CHAIN) -> bool:
    return depth > 0 and any(
        graph.producer(user)[0] == "matmul" or _reaches_matmul(graph, user, depth - 1)
        for user in graph.users[value]
    )


def _pattern(graph: Graph, softmax: Value) -> Attention:
    _, ((logits,), attrs) = graph.producer(softmax)
    shape = shape_of(softmax)
    if int(attrs.axis) % len(shape) != len(shape) - 1:
        raise Unfusable("the softmax is not over the last axis")
    first, changes = scores.trace(graph, logits)
    path = next(_paths(graph, [softmax], logits), None)
    if path is None:
        raise Unfusable("the probabilities change before they meet the values")
    q, k = graph.producer(first)[1].args
    _, v = graph.producer(path[-1])[1].args
    second = path[-1]
    if not graph.only_leads_to(first, second):
        raise Unfusable("the scores or the probabilities are also used elsewhere")
    batch, heads = _batch_and_heads(graph, q, [first, *(x.result for x in changes), *path[:-1]])
    # Reshapes keep the elements' order, so the shape matters only where an axis has a meaning.
    matrix = shape_of(first)[-2:]
    for value in (first, *(x.result for x in changes if x.tensor is not None), path[-2]):
        is_matrix = sizes.same_shape(shape_of(value)[-2:], matrix) and sizes.same(
            shape[-1], matrix[-1]
        )
        if not is_matrix or views.leading_roles(shape_of(value), batch, heads) is None:
            raise Unfusable("the scores are not [batch, heads, queries, keys] throughout")
    for value in (*(x.result for x in changes), *path[:-1]):
        if dtype_of(value) not in FLOAT_DTYPES and graph.producer(value)[0] != "quantize":
            raise Unfusable(f"the scores are {dtype_of(value)} in one place")

    def view(value: Value, matrix: str, may_broadcast: bool = False) -> View:
        dims = shape_of(value)
        roles = views.leading_roles(dims, batch, heads)
        extents = {"b": batch, "h": heads}
        if roles is None and may_broadcast and len(dims) <= len(shape_of(first)):
            lead = ((1, 1) + dims[:-2])[-2:]  # noqa: RUF005
            if len(shape_of(first)) == len(shape_of(second)) == 4 or sizes.same_shape(lead, (1, 1)):
                roles = ["b", "h"][4 - len(dims) :]
                extents = dict(zip("bh", lead, strict=True))
        if roles is None or len(dims) < 2:
            raise Unfusable("q, k and v do not share their sequences and heads")
        return View.of(
            value, [*roles, *matrix], extents | dict(zip(matrix, dims[-2:], strict=True))
        )

    def as_mask(change: scores.Change) -> Value:
        mask = graph.original(change.tensor, "broadcast_to")
        rank = len(shape_of(change.result))
        dims = shape_of(mask)
        if rank == len(dims) == 3 and not sizes.equals(dims[0], 1) and not sizes.equals(batch, 1):
            return reshape(change.tensor, (batch, heads, *shape_of(change.tensor)[1:]))
        return mask

    forms = [view(q, "td"), view(k, "dt", True), view(v, "td", True)]
    scale, cap, mask = scores.combine(changes, 1.0, dtype_of(q), as_mask)
    return Attention(
        [views.sources(graph, x, name) for x, name in zip(forms, "qkv", strict=True)],
        [*views.destinations(graph, view(second, "td"))],
        Options(scale, cap),
        {} if mask is None else {"mask": mask},
        math.prod(found[1] for x in path if (found := graph.factor(x))),
        _probability_quant(graph, path),
    )


def _batch_and_heads(graph: Graph, q: Value, chain: list[Value]) -> tuple[Size, Size]:
    """Finds the batch size and the head count, which exporters often merge for the products."""
    shapes = [shape_of(x) for x in chain]
    if not 2 <= len(shapes[0]) <= 4:
        raise Unfusable(f"the scores have {len(shapes[0])} axes, not 2 to 4")
    unmerged = shape_of(graph.original(q, "reshape"))
    if sizes.same_shape(unmerged[-2:], shape_of(q)[-2:]):
        shapes.append(unmerged)
    lead = next((x[:2] for x in shapes if len(x) == 4), (1, 1, *shapes[0][:-2]))
    return lead[-2], lead[-1]


def _paths(graph: Graph, path: list[Value], logits: Value) -> Iterator[list[Value]]:
    """Gives each path from the softmax to a product that has the probabilities on its left."""
    value = path[-1]
    for user in graph.users[value] if len(path) < _LONGEST_CHAIN else ():
        name, (args, _) = graph.producer(user)
        if name == "matmul" and args[0].same_as(value):
            yield [*path, user]
        elif name == "nn.dropout":
            for item in graph.users[user]:
                if graph.producer(item)[0] == "copy":
                    yield from _paths(graph, [*path, item], logits)
        elif (
            (
                name in ("copy", "reshape", "astype", "quantize", "dequantize")
                and args[0].same_as(value)
            )
            or graph.factor(user)
            or (name == "where" and _zeroes_empty_rows(graph, args, value, logits))
        ):
            yield from _paths(graph, [*path, user], logits)


def _zeroes_empty_rows(graph: Graph, args: list[Value], weights: Value, logits: Value) -> bool:
    """Whether this `where` only zeroes rows that see no key, as the kernels do anyway.

    ONNX exports find those rows by NaN, and PyTorch by logits that are all -inf.
    """
    if graph.number(args[1]) != 0 or not args[2].same_as(weights):
        return False
    name, call = graph.producer(args[0])
    if name == "isnan":
        return bool(call.args[0].same_as(weights))
    value = args[0]
    for expected in ("logical_not", "max", "logical_not", "equal"):
        name, call = graph.producer(graph.original(value, "astype"))
        if name != expected:
            return False
        if name == "max":
            rank = len(shape_of(logits))
            axes = call.attrs.axis or ()
            if [int(x) % rank for x in axes] != [rank - 1] or not call.attrs.keepdims:
                return False
        value = call.args[0]
    return bool(value.same_as(logits)) and graph.number(call.args[1]) == -math.inf


def _probability_quant(graph: Graph, path: list[Value]) -> Quant | None:
    producers = [(x, *graph.producer(x)) for x in path]
    rounding = [(x, call) for x, name, call in producers if name in ("quantize", "dequantize")]
    if not rounding:
        return None
    order = [name for _, name, _ in producers if name in ("quantize", "dequantize")]
    if order != ["quantize", "dequantize"] * (len(order) // 2) or any(map(graph.factor, path)):
        raise Unfusable("the probabilities change while they are quantized")
    pairs = {views.quant_of(graph, call.args) for _, call in rounding}
    dtypes = {dtype_of(x) for x, _ in rounding} - set(FLOAT_DTYPES)
    if len(pairs) > 1 or (pair := pairs.pop()) is None or dtypes not in ({"uint8"}, {"int8"}):
        raise Unfusable("the probabilities have no single, constant 8-bit quantization")
    return views.as_unsigned(pair, dtypes.pop())
