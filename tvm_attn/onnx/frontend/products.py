"""The operators that come down to a matrix product."""

from __future__ import annotations

from tvm import relax

from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import Node, converts
from tvm_attn.relax import sizes
from tvm_attn.relax.backend.expansions.windows import Walk, convolved
from tvm_attn.relax.graph import Value, shape_of


@converts("Gemm")
def _gemm(node: Node, b: Builder) -> Value:
    """TVM's lets NaN through a beta of 0."""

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
    """TVM's needs constant sizes for `auto_pad`."""
    x = node.tensor(0)
    _, _, *window = shape_of(node.tensor(1))
    rank = len(window)
    strides, gaps = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * rank)
    mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    node.ignore("kernel_shape")
    walks = []
    for n, size in enumerate(shape_of(x)[2:]):
        ends = pads[n::rank]
        if mode.startswith("SAME"):
            reach = (size - 1) // strides[n] * strides[n] + (window[n] - 1) * gaps[n] + 1
            total = sizes.larger(sizes.simplify(reach - size), 0)
            ends = [total // 2, total - total // 2][:: 1 if mode == "SAME_UPPER" else -1]
        walks.append(Walk(strides[n], gaps[n], [*map(sizes.simplify, ends)]))
    out = convolved(b, x, node.tensor(1), walks, node.attribute("group", 1))
    return (
        b.apply("add", out, b.unsqueeze(node.tensor(2), *range(1, rank + 1)))
        if node.has(2)
        else out
    )
