"""Lists what looks like attention in an ONNX graph, so that the report omits none that is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort.attributes import is_ours
from tvm_attn.runtime.report import Finding

_LONGEST_CHAIN = 10


def attention_in(nodes: Sequence[onnx.NodeProto]) -> Iterator[Finding]:
    """Gives each attention, with why it would be left if nothing more is known of it."""
    readers = defaultdict(list)
    for node in nodes:
        for name in filter(None, node.input):
            readers[name].append(node)
    for node in nodes:
        if node.op_type.endswith("Attention") and not is_ours(node):
            yield Finding(files.label(node), "this operator is not supported")
        elif _is_softmax(node) and (product := _product_after(node, readers)):
            reason = f"the way from its softmax to {files.label(product)} is not understood"
            yield Finding(files.label(node), reason)
        for graph in files.subgraphs(node):
            for name, _ in attention_in(graph.node):
                yield Finding(name, "the attention is inside a subgraph")


def _is_softmax(node: onnx.NodeProto) -> bool:
    return node.op_type in ("Softmax", "QLinearSoftmax", "BiasSoftmax")


def _product_after(
    softmax: onnx.NodeProto, readers: defaultdict[str, list[onnx.NodeProto]]
) -> onnx.NodeProto | None:
    names = set(softmax.output)
    for _ in range(_LONGEST_CHAIN):
        nodes = [node for name in sorted(names) for node in readers[name]]
        for node in nodes:
            if "MatMul" in node.op_type or node.op_type in ("Einsum", "Gemm", "QGemm"):
                return node
        names = {name for node in nodes if node.op_type != "Shape" for name in node.output}
    return None
