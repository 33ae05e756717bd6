"""The operators that TVM's own converters import."""

from __future__ import annotations

import warnings

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import MICROSOFT, Node, converts
from tvm_attn.relax.graph import Value, dtype_of, shape_of

_AS_THEY_ARE = """
    Abs Neg Reciprocal Sqrt Exp Log Erf Floor Ceil Round Sign IsNaN Not BitwiseNot
    Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh
    Relu LeakyRelu Gelu Sigmoid HardSigmoid HardSwish Mish Softplus Softsign
    Softmax LogSoftmax GroupNormalization
    ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ArgMax ArgMin CumSum
    GlobalAveragePool GlobalMaxPool Transpose Flatten Trilu
    MatMulInteger QuantizeLinear DequantizeLinear
"""
_BROADCASTING = """
    Add Sub Mul Div Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Where
    BitwiseAnd BitwiseOr BitwiseXor
"""


def borrowed(node: Node, inputs: list[Value | None]) -> list[Value]:
    """Returns the outputs of TVM's converter."""
    b = node.builder
    if node.proto.domain in ("", "ai.onnx"):  # ONNX's checker has seen these names.
        node.ignore(*node.attributes)
    attributes: dict[str, object] = {
        name: x.encode() if isinstance(x, str) else tuple(x) if isinstance(x, list) else x
        for name, x in node.attributes.items()
    }
    attributes["tvm_custom"] = {"name": node.proto.name, "num_outputs": len(node.proto.output)}
    converter = onnx_frontend._get_convert_map()[node.proto.op_type].get_converter(node.opset)
    with warnings.catch_warnings(action="ignore"):
        result = converter(b.blocks, onnx_frontend.onnx_input(inputs), attributes, [{}, {}])
    result = result if isinstance(result, relax.Var) else b.emit(result)
    return b.fields(result) if isinstance(result.ty, relax.TupleType) else [result]


@converts(*_AS_THEY_ARE.split(), MICROSOFT + "Gelu", MICROSOFT + "BiasGelu")
def as_is(node: Node, _: Builder) -> list[Value]:
    return borrowed(node, [*map(node.optional, range(len(node.inputs)))])


@converts(*_BROADCASTING.split())
def _broadcasting(node: Node, b: Builder) -> list[Value]:
    node.choice("broadcast", 0)  # Before opset 7, that had other rules.
    return borrowed(node, [*b.aligned(node.tensors())])


@converts("Mod")
def _mod(node: Node, b: Builder) -> list[Value]:
    if "float" in dtype_of(node.tensor(0)):
        node.attributes["fmod"] = node.choice("fmod", 1)
    return _broadcasting(node, b)


@converts("MatMul")
def _matmul(node: Node, b: Builder) -> list[Value]:
    operands = node.tensors()
    has_batches = min(len(shape_of(x)) for x in operands) > 2
    return borrowed(node, [*(b.aligned(operands, matrix_axes=2) if has_batches else operands)])


@converts("AveragePool", "MaxPool")
def _pool(node: Node, b: Builder) -> Value:
    # With other values than these, TVM's windows differ from ONNX's.
    node.choice("ceil_mode", 0)
    node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER")
    node.choice("dilations", [1] * len(node.attribute("kernel_shape", [])))
    return as_is(node, b)[0]


@converts("BatchNormalization")
def _batch_norm(node: Node, b: Builder) -> Value:
    node.choice("training_mode", 0)
    # TVM reads neither of these older attributes.
    node.choice("spatial", 1)
    if node.opset < 7 and not node.attribute("is_test", 0):
        raise ValueError("training is not supported, only is_test=1")
    return as_is(node, b)[0]


@converts("PRelu")
def _prelu(node: Node, b: Builder) -> list[Value]:
    x, slope = node.tensors()
    inner = len(shape_of(x)) - 2
    # Before opset 7, a vector of slopes lay along the channels and not along the last axis.
    if node.opset < 7 and len(shape_of(slope)) == 1 and inner > 0:
        slope = b.reshape(slope, [*shape_of(slope), *[1] * inner])
    return borrowed(node, [x, slope])


@converts("TopK")
def _top_k(node: Node, b: Builder) -> list[Value]:
    (count,) = node.constants(1) or [node.attribute("k")]
    if count < 1:  # Relax takes that for the whole axis.
        raise ValueError(f"a K of {count} is not supported, only 1 or more")
    node.attributes["k"] = count  # TVM reads the attribute at opset 10 too, where K is an input.
    node.attributes["sorted"] = 1  # Any order will do without it.
    return as_is(node, b)
