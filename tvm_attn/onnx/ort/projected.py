"""Splits `com.microsoft.Attention` and `QAttention` into a projection and attention.

The projection is one product, which stays with ONNX Runtime.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import helper

from tvm_attn.onnx.frontend import microsoft
from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import MICROSOFT, Node, converts
from tvm_attn.relax.graph import Value, shape_of

_PROJECTED = "ProjectedAttention"  # No runtime has this operator, so it has to be fused.


def projects(proto: onnx.NodeProto) -> bool:
    return proto.domain == "com.microsoft" and proto.op_type in ("Attention", "QAttention")


def split(
    proto: onnx.NodeProto, fresh: Iterator[str]
) -> tuple[list[onnx.NodeProto], onnx.NodeProto]:
    """Returns the nodes that give q, k and v side by side, and one that attends to them."""
    x, weight, bias, *rest = [*proto.input, *[""] * 9][:9]
    nodes = []

    def add(kind: str, *inputs: str, domain: str = "") -> str:
        nodes.append(helper.make_node(kind, inputs, [next(fresh)], domain=domain))
        return str(nodes[-1].output[0])

    if proto.op_type == "QAttention":
        x_scale, scale, mask, x_zero, zero, past = rest
        quantized = x, weight, x_scale, scale, x_zero, zero, bias
        inputs = [add("MatMulIntegerToFloat", *quantized, domain=proto.domain), mask]
    else:
        mask, past, score_bias, *_ = rest
        product = add("MatMul", x, weight)
        inputs = [add("Add", product, bias) if bias else product, mask, score_bias]
    if past or any(proto.output[1:]):
        raise ValueError("its cache has K and V in one tensor, and parting them would be slower")
    attention = helper.make_node(_PROJECTED, inputs, proto.output, proto.name, domain=proto.domain)
    attention.attribute.extend(proto.attribute)
    return nodes, attention


@converts(MICROSOFT + _PROJECTED)
def _projected_attention(node: Node, b: Builder) -> list[Value | None]:
    widths = node.attribute("qkv_hidden_sizes", [shape_of(node.tensor(0))[2] // 3] * 3)
    operands = b.split(node.tensor(0), 2, widths)
    return microsoft.attend_to_projections(node, b, operands, node.optional(1), node.optional(2))
