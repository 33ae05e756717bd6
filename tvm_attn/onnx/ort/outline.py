"""Takes the large weights out of a serialized model, so that parsing it does not copy them."""

from __future__ import annotations

import onnx
from google.protobuf.message import DecodeError

from tvm_attn.onnx.frontend.files import LARGEST_SMALL, is_large
from tvm_attn.onnx.ort import wire
from tvm_attn.onnx.ort.wire import GRAPH_INITIALIZER, MODEL_GRAPH, Content, Field, Span

# These are the numbers of fields in onnx.proto.
_GRAPH_NODE = 1
_NODE_OUTPUT, _NODE_TYPE, _NODE_ATTRIBUTE, _NODE_DOMAIN = 2, 4, 5, 7
_ATTRIBUTE_TENSOR = 5
_TENSOR_VALUES = (4, 5, 6, 7, 9, 10, 11)


def outline(content: Content) -> tuple[bytes, dict[str, Span]]:
    """Returns the model with no values in its large weights, and where each of those tensors lies.

    A large `Constant` becomes an initializer.
    """
    pieces = []
    weights = dict[str, Span]()
    try:
        for field in wire.fields(content, (0, len(content))):
            if field.number == MODEL_GRAPH:
                parts = (_part(content, x, weights) for x in wire.fields(content, field.body))
                pieces.append(wire.sized(MODEL_GRAPH, b"".join(parts)))
            else:
                pieces.append(_whole(content, field))
    except (ValueError, DecodeError):
        return content[:], {}  # The parser will say what is wrong with it.
    return b"".join(pieces), weights


def _whole(content: Content, field: Field) -> bytes:
    return content[field.start : field.body[1]]


def _part(content: Content, field: Field, weights: dict[str, Span]) -> bytes:
    """Returns what stands for one field of the graph."""
    start, stop = field.body
    name, span = None, None
    if stop - start > LARGEST_SMALL and field.number == GRAPH_INITIALIZER:
        span = field.body
    elif stop - start > LARGEST_SMALL and field.number == _GRAPH_NODE:
        name, span = _constant(content, field.body)
    if span is None:
        return _whole(content, field)
    kept = (x for x in wire.fields(content, span) if x.number not in _TENSOR_VALUES)
    tensor = onnx.TensorProto.FromString(b"".join(_whole(content, x) for x in kept))
    if not is_large(tensor) or tensor.external_data:
        return _whole(content, field)
    tensor.name = name or tensor.name
    weights[tensor.name] = span
    return wire.sized(GRAPH_INITIALIZER, tensor.SerializeToString())


def _constant(content: Content, node: Span) -> tuple[str | None, Span | None]:
    """Returns the name and the tensor of a node, if it is a `Constant`."""
    bodies = {x.number: x.body for x in wire.fields(content, node)}
    kind, domain, output = (
        content[slice(*bodies.get(x, (0, 0)))] for x in (_NODE_TYPE, _NODE_DOMAIN, _NODE_OUTPUT)
    )
    if kind != b"Constant" or domain or not output:
        return None, None
    attribute = wire.fields(content, bodies.get(_NODE_ATTRIBUTE, (0, 0)))
    return output.decode(), next((x.body for x in attribute if x.number == _ATTRIBUTE_TENSOR), None)
