"""Reads and checks an ONNX model."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from tvm_attn.relax.backend.model import DTYPES
from tvm_attn.runtime.tensors import numpy_dtype

LARGEST_SMALL = 4096  # A tensor with more elements is a layer's weight, and no scale or shape.

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


@dataclass
class Source:
    """A model whose external weights are not loaded, and where to find them."""

    model: onnx.ModelProto
    path: Path | None
    weights_folder: Path | None = None  # where external weights are, if not beside the model
    defaults: tuple[str, ...] = ()  # the weights that count as inputs, which come after the others

    @property
    def opsets(self) -> dict[str, int]:
        # ONNX Runtime knows its own domain, whether or not a model imports it.
        return {"com.microsoft": 1} | {domain_of(x): x.version for x in self.model.opset_import}

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        weights = {x.name for x in self.model.graph.initializer}
        inputs = self.model.graph.input
        return [x for x in inputs if x.name not in weights] + [
            x for x in inputs if x.name in self.defaults
        ]

    def files(self) -> set[Path]:
        """Returns the model's own file, and those of its external weights."""
        entries = (x for tensor in tensors_of(self.model.graph) for x in tensor.external_data)
        names = {x.value for x in entries if x.key == "location"}
        return {self.path, *(self.path.parent / x for x in names)} if self.path else set()

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if not external_data_helper.uses_external_data(tensor):
                return numpy_helper.to_array(tensor)
            # The bytes are read into a copy, so that the model does not keep them.
            copy = onnx.TensorProto.FromString(tensor.SerializeToString())
            return numpy_helper.to_array(copy, str(self.follow_links(copy)))
        except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
            raise ValueError(f"cannot read the weight {tensor.name!r}: {error}") from None

    def follow_links(self, tensor: onnx.TensorProto) -> Path:
        """Points an external weight at its real file, and gives the folder that it starts from.

        In Hugging Face's cache, both the model and its weights are links into another folder.
        """
        if self.weights_folder:
            return self.weights_folder
        if not self.path:
            raise ValueError(f"{tensor.name!r} is external, so pass the model's path")
        for entry in (x for x in tensor.external_data if x.key == "location"):
            real = (self.path.parent / entry.value).resolve()
            for folder in (self.path.parent.resolve(), self.path.resolve().parent):
                if real.is_relative_to(folder):
                    entry.value = str(real.relative_to(folder))
                    return folder
        raise ValueError(f"the file of {tensor.name!r} is outside the model's folder")


def read(
    model: ModelLike, weights_folder: Path | None = None, content: bytes | None = None
) -> Source:
    """`content` is parsed in place of the model's own bytes."""
    path = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
    name = str(path or "model")
    if path or isinstance(model, bytes):
        if content is None:
            content = path.read_bytes() if path else cast(bytes, model)
        try:
            model = onnx.ModelProto.FromString(content)
        except DecodeError:
            is_pointer = content.startswith(b"version https://git-lfs")
            cause = (
                "it is a Git LFS pointer"
                if is_pointer
                else "it is cut off, or another kind of file"
            )
            raise ValueError(f"{name} is not an ONNX model: {cause}") from None
    elif not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model: got {type(model).__name__}, expected a path or a ModelProto")
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ValueError(f"{name} is not an ONNX model, or is cut off: it has no {missing}")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return Source(model, path, weights_folder)


def is_large(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) > LARGEST_SMALL


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def dtype_named(element_type: int) -> str:
    is_known = element_type in onnx.helper.get_all_tensor_dtypes()
    if is_known and (name := onnx.helper.tensor_dtype_to_np_dtype(element_type).name) in DTYPES:
        return str(name)
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    raise ValueError(f"the type {names.get(element_type, element_type)} is not supported")


def element_type(dtype: str) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)))


def declared_shape(info: onnx.ValueInfoProto) -> list[int | str | None] | None:
    kind = info.type.tensor_type
    dims = (
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in kind.shape.dim
    )
    return list(dims) if kind.HasField("shape") else None


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Gives the nodes of a graph and of its subgraphs."""
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from nodes_of(inner)


def names_in(graph: onnx.GraphProto) -> Iterator[str]:
    """Gives every name that a graph or its subgraphs have for a tensor."""
    yield from (x.name for x in (*graph.input, *graph.initializer, *graph.value_info))
    for node in graph.node:
        yield from node.output
        for inner in subgraphs(node):
            yield from names_in(inner)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Gives a node's inputs, and whatever its subgraphs name."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (name for inner in graph.node for name in names_read(inner))
        yield from (x.name for x in graph.output)


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[onnx.ValueInfoProto]
) -> list[onnx.NodeProto]:
    """Returns the nodes that the outputs need, each after those of its inputs."""
    places = {name: n for n, node in enumerate(nodes) for name in node.output if name}
    sources = [[places[x] for x in names_read(node) if x in places] for node in nodes]
    needed = set[int]()
    pending = [places[x.name] for x in outputs if x.name in places]
    while pending:
        if (n := pending.pop()) not in needed:
            needed.add(n)
            pending += sources[n]
    ordered: dict[int, None] = {}
    while len(ordered) < len(needed):
        before = len(ordered)
        for n in sorted(needed - ordered.keys()):
            if all(x in ordered for x in sources[n]):
                ordered[n] = None
        if len(ordered) == before:
            raise ValueError(f"{label(nodes[min(needed - ordered.keys())])}: it is part of a cycle")
    return [nodes[n] for n in ordered]


def label(node: onnx.NodeProto) -> str:
    kind = ".".join(filter(None, (domain_of(node), node.op_type)))
    return f"node {node.name or next(filter(None, node.output), '')!r} ({kind})"


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (x.t for x in node.attribute if x.HasField("t"))
        for inner in subgraphs(node):
            yield from tensors_of(inner)
