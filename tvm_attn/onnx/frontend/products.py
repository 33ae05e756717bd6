"""The operators that come down to a matrix product."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import Node, converts
from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Value, constant, dtype_of, shape_of


@converts("MatMul")
def _matmul(node: Node, b: Builder) -> Value:
    return b.matmul(*node.tensors())


@converts("Gemm")
def _gemm(node: Node, b: Builder) -> Value:
    def scaled(x: Value, name: str) -> Value:
        return x if (factor := node.attribute(name, 1.0)) == 1 else b.apply("multiply", x, factor)

    node.ignore("beta")
    left, right = (
        b.permute(node.tensor(n), 1, 0) if node.attribute(name, 0) else node.tensor(n)
        for n, name in enumerate(("transA", "transB"))
    )
    product = scaled(b.matmul(left, right), "alpha")
    # As in BLAS, a beta of 0 ignores even NaN.
    if not node.has(2) or not node.attribute("beta", 1.0):
        return product
    return b.apply("add", product, scaled(node.tensor(2), "beta"))


@converts("Einsum")
def _einsum(node: Node, b: Builder) -> Value:
    """Emits it as one matrix product, so that attention may be found in it."""
    equation = node.attribute("equation").replace(" ", "")
    *terms, result = words = equation.replace("->", ",").split(",")
    if "->" not in equation or len(terms) > 2 or any(len(set(x)) < len(x) for x in words):
        raise ValueError(
            f"{equation!r} is not supported, only up to two operands with '->' and no repeats"
        )
    operands = node.tensors()
    extents = dict[str, sizes.Size]()
    for n, term in enumerate(terms):
        extents |= {
            x: size
            for x, size in zip(term, shape_of(operands[n]), strict=True)
            if x not in extents or sizes.equals(extents[x], 1)
        }
        if lone := [i for i, x in enumerate(term) if "".join(words).count(x) == 1]:
            operands[n] = b.emit(relax.op.sum(operands[n], lone))
            terms[n] = "".join(x for i, x in enumerate(term) if i not in lone)
    if len(terms) == 1:
        return b.permute(operands[0], *map(terms[0].index, result))
    batch = [x for x in result if x in terms[0] and x in terms[1]]
    rows, columns = ([x for x in result if x in term and x not in batch] for term in terms)
    summed = [x for x in terms[0] if x not in result]

    def matrices(n: int, *groups: list[str]) -> Value:
        order = [*batch, *groups[0], *groups[1]]
        x = b.broadcast(
            b.permute(operands[n], *map(terms[n].index, order)), [extents[x] for x in order]
        )
        merged = (sizes.product(extents[x] for x in group) for group in groups)
        return b.reshape(x, [*(extents[x] for x in batch), *merged])

    product = b.matmul(matrices(0, rows, summed), matrices(1, summed, columns))
    order = batch + rows + columns
    return b.permute(b.reshape(product, [extents[x] for x in order]), *map(order.index, result))


@converts("Conv")
def _conv(node: Node, b: Builder) -> Value:
    """Emits it as a matrix product, in which each window is a row."""
    x = node.tensor(0)
    filters, channels, *window = shape_of(node.tensor(1))
    rank = len(window)
    groups = node.attribute("group", 1)
    strides, gaps = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * rank)
    mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    node.ignore("kernel_shape")
    for n in reversed(range(rank)):
        size = shape_of(x)[2 + n]
        span = (window[n] - 1) * gaps[n] + 1
        ends = pads[n::rank]
        if mode.startswith("SAME"):
            total = sizes.larger(
                sizes.simplify((size - 1) // strides[n] * strides[n] + span - size), 0
            )
            ends = [total // 2, total - total // 2][:: 1 if mode == "SAME_UPPER" else -1]
        x = b.pad(x, 2 + n, [*map(sizes.simplify, ends)], constant(0, dtype_of(x)))
        count = sizes.simplify((shape_of(x)[2 + n] - span) // strides[n] + 1)
        starts = b.unsqueeze(b.apply("multiply", b.arange(count), strides[n]), 1)
        x = b.take(x, b.apply("add", starts, b.tensor(np.arange(window[n]) * gaps[n])), 2 + n)
    batch, places = shape_of(x)[0], shape_of(x)[2::2]
    x = b.permute(x, 0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 2 + 2 * rank, 2))
    x = b.reshape(
        x, [batch, sizes.product(places), groups, terms := sizes.product([channels, *window])]
    )
    weights = b.reshape(node.tensor(1), [groups, filters // groups, terms])
    weights = b.permute(weights, 0, 2, 1)
    weights = b.reshape(weights, [terms, filters]) if groups == 1 else weights
    out = b.permute(b.matmul(b.permute(x, 0, 2, 1, 3), weights), 0, 1, 3, 2)
    out = b.reshape(out, [batch, filters, *places])
    return (
        b.apply("add", out, b.unsqueeze(node.tensor(2), *range(1, rank + 1)))
        if node.has(2)
        else out
    )
