"""The forms of layer normalisation. TVM's converters lack further outputs, or narrow the sums."""

from __future__ import annotations

from tvm import relax

from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import MICROSOFT, Node, axis_in, converts
from tvm_attn.relax.backend.expansions.normalization import normalized
from tvm_attn.relax.graph import Value, shape_of


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(node: Node, b: Builder) -> list[Value]:
    node.ignore("stash_type")  # Sums are never narrower than float32.
    x = node.tensor(0)
    centers = node.proto.op_type == "LayerNormalization"
    axes = range(axis_in(node.attribute("axis", -1), rank := len(shape_of(x))), rank)
    weights = node.tensor(1), node.optional(2)
    return normalized(b, x, axes, node.attribute("epsilon", 1e-5), centers, weights)


@converts(MICROSOFT + "SkipLayerNormalization", MICROSOFT + "SkipSimplifiedLayerNormalization")
def _skip_layer_norm(node: Node, b: Builder) -> list[Value | None]:
    centers = "Simplified" not in node.proto.op_type
    x = b.apply("add", node.tensor(0), node.tensor(1))
    bias_input = 4 if centers else 3
    if node.has(bias_input):
        x = b.apply("add", x, node.tensor(bias_input))
    weights = node.tensor(2), node.optional(3) if centers else None
    result = normalized(b, x, [-1], node.attribute("epsilon", 1e-12), centers, weights)
    return [result[0], result[1] if centers else None, result[-1], x]


@converts("InstanceNormalization")
def _instance_norm(node: Node, b: Builder) -> Value:
    x, *weights = node.tensors()
    axes = range(2, len(shape_of(x)))
    weights = [b.unsqueeze(one, *range(1, len(axes) + 1)) for one in weights]
    return normalized(b, x, axes, node.attribute("epsilon", 1e-5), True, weights)[0]


@converts(MICROSOFT + "EmbedLayerNormalization")
def _embed_layer_norm(node: Node, b: Builder) -> list[Value]:
    node.choice("mask_index_type", 1)
    batch, tokens = shape_of(node.tensor(0))
    places = node.tensor(8) if node.has(8) else b.arange(tokens)
    x = b.apply("add", b.take(node.tensor(2), node.tensor(0)), b.take(node.tensor(3), places))
    x = b.apply("add", x, b.take(node.tensor(4), node.tensor(1))) if node.has(1) else x
    weights = node.tensor(5), node.tensor(6)
    result = normalized(b, x, [-1], node.attribute("epsilon", 1e-12), True, weights)[0]
    mask = node.tensor(7) if node.has(7) else b.full([batch, 1], 0, "int32")
    return [result, b.emit(relax.op.sum(b.astype(b.apply("equal", mask, 1), "int32"), [1])), x]
