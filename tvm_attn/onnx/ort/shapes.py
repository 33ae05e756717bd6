"""The result types of nodes that stay with ONNX Runtime, where ONNX's inference finds none."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from tvm_attn.onnx.frontend import files
from tvm_attn.relax.sizes import Shape, Size

TensorType = tuple[str, Shape]  # a dtype and a shape

# The first result of each has the type of its first input.
_LIKE_AN_INPUT = ("MoE", "QMoE", "BiasDropout", "BiasSoftmax", "GroupNorm", "LongformerAttention")


def by_rule(proto: onnx.NodeProto, type_of: Callable[[str], TensorType]) -> dict[str, TensorType]:
    """Returns the types of the outputs of a `com.microsoft` node, as far as there are rules."""
    found = _first_output(proto, type_of) if proto.domain == "com.microsoft" else None
    if not found:
        return {}
    # An embedding also gives the length of each sequence.
    more = [("int32", found[1][:1])] if proto.op_type == "QEmbedLayerNormalization" else []
    return dict(zip(proto.output, [found, *more], strict=False))


def _first_output(proto: onnx.NodeProto, type_of: Callable[[str], TensorType]) -> TensorType | None:
    attributes = {x.name: onnx.helper.get_attribute_value(x) for x in proto.attribute}

    def shape(place: int) -> Shape:
        return type_of(proto.input[place])[1]

    def dtype(place: int) -> str:
        return type_of(proto.input[place])[0]

    match proto.op_type:
        case "MatMulNBits" | "MatMulBnb4" if attributes.get("transB", 1):
            return dtype(0), (*shape(0)[:-1], attributes["N"])
        case "DynamicQuantizeMatMul" | "MatMulIntegerToFloat" if len(shape(1)) == 2:
            return dtype(2), (*shape(0)[:-1], shape(1)[1])
        case "GatherBlockQuantized":
            return _gathered(
                proto, attributes.get("gather_axis", 0), attributes.get("bits", 4), type_of
            )
        case "Attention" | "QAttention":
            widths = attributes.get("qkv_hidden_sizes", [shape(1)[1] // 3])
            return dtype(0 if proto.op_type == "Attention" else 2), (*shape(0)[:2], widths[-1])
        case "QEmbedLayerNormalization":
            return "float32", (*shape(0), shape(2)[1])
        case kind if kind in _LIKE_AN_INPUT:
            return dtype(0), shape(0)
    return None


def inferred(
    proto: onnx.NodeProto, opset: int, type_of: Callable[[str], TensorType]
) -> dict[str, TensorType]:
    """Returns the types of those outputs of a standard node whose sizes its inputs' types give."""
    if (
        files.domain_of(proto)
        or not onnx.defs.has(proto.op_type, opset)
        or any(files.subgraphs(proto))
    ):
        return {}
    symbols = dict[str, Size]()
    inputs = {}
    for name in filter(None, proto.input):
        dtype, shape = type_of(name)
        symbols |= {f"{name}[{n}]": size for n, size in enumerate(shape)}
        dims = [x if isinstance(x, int) else f"{name}[{n}]" for n, x in enumerate(shape)]
        inputs[name] = onnx.helper.make_tensor_type_proto(files.element_type(dtype), dims)
    schema = onnx.defs.get_schema(proto.op_type, opset)
    try:
        outputs = onnx.shape_inference.infer_node_outputs(schema, proto, inputs)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    found = {}
    for name, kind in outputs.items():
        declared = files.declared_shape(onnx.ValueInfoProto(type=kind))
        if declared is not None and all(isinstance(x, int) or x in symbols for x in declared):
            sizes = tuple(symbols[x] if isinstance(x, str) else x for x in declared)
            found[name] = files.dtype_named(kind.tensor_type.elem_type), sizes
    return found


def _gathered(
    proto: onnx.NodeProto, axis: int, bits: int, type_of: Callable[[str], TensorType]
) -> TensorType:
    (stored, table), (_, indices), (dtype, _) = map(type_of, proto.input[:3])
    if stored == "uint8":  # Its last axis then holds several numbers in each byte.
        table = (*table[:-1], table[-1] * (8 // bits))
    axis = range(len(table))[axis]
    return dtype, (*table[:axis], *indices, *table[axis + 1 :])
