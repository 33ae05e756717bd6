"""The operators that TVM's own converters import."""

from __future__ import annotations

import warnings
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_attn.onnx.frontend.builder import Builder
from tvm_attn.onnx.frontend.node import Node, converts
from tvm_attn.relax.graph import Value

# None of them takes an index from the data, which TVM's kernels would not check.
_BORROWED = """
    Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Sign LeakyRelu
    HardSigmoid HardSwish Mish Softplus Softsign BitwiseAnd BitwiseOr BitwiseXor BitwiseNot
    CumSum AveragePool MaxPool GlobalAveragePool GlobalMaxPool
    MatMulInteger
"""


@converts(*_BORROWED.split())
def _borrowed(node: Node, b: Builder) -> Value:
    # With other values than these, TVM's windows differ from ONNX's.
    if "Pool" in node.proto.op_type:
        node.choice("ceil_mode", 0)
        node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER")
        node.choice("dilations", [1] * len(node.attribute("kernel_shape", [])))
    node.ignore(*node.attributes)  # ONNX's checker has seen their names
    attributes: dict[str, Any] = {
        name: x.encode() if isinstance(x, str) else tuple(x) if isinstance(x, list) else x
        for name, x in node.attributes.items()
    }
    attributes["tvm_custom"] = {"name": node.proto.name, "num_outputs": len(node.proto.output)}
    inputs = onnx_frontend.onnx_input(map(node.optional, range(len(node.inputs))))
    converter = onnx_frontend._get_convert_map()[node.proto.op_type].get_converter(node.opset)
    with warnings.catch_warnings(action="ignore"):
        result = b.emit(converter(b.blocks, inputs, attributes, [{}, {}]))
    is_tuple = isinstance(result.ty, relax.TupleType)
    return b.emit(relax.TupleGetItem(result, 0)) if is_tuple else result
