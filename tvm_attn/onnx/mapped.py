"""Reads a model whose large weights stay in their files, from which they are mapped."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort import wire
from tvm_attn.onnx.ort.outline import outline
from tvm_attn.relax.backend.model import DTYPES
from tvm_attn.runtime.tensors import numpy_dtype

_RAW_DATA = 9  # the number of that field in onnx.proto


@dataclass
class MappedSource(files.Source):
    content: wire.Content = b""
    spans: dict[str, wire.Span] = field(default_factory=dict)  # of the weights in `content`
    _external: dict[Path, wire.Content] = field(default_factory=dict)

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        # A tensor of a subgraph may have the same name, but then it has its values.
        is_outlined = tensor.name in self.spans and not _has_values(tensor)
        if not is_outlined and not (files.is_large(tensor) and uses_external_data(tensor)):
            return super().array(tensor)
        try:
            content, span = self._inside(tensor) if is_outlined else self._outside(tensor)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
            if span and dtype in DTYPES:
                values = memoryview(content)[slice(*span)]
                return np.frombuffer(values, numpy_dtype(dtype)).reshape(tensor.dims)
            if is_outlined:  # Its values are packed in some way.
                tensor = onnx.TensorProto.FromString(content[slice(*self.spans[tensor.name])])
        except (ValueError, KeyError, OSError, DecodeError) as error:
            raise ValueError(f"cannot read the weight {tensor.name!r}: {error}") from None
        return super().array(tensor)

    def _inside(self, tensor: onnx.TensorProto) -> tuple[wire.Content, wire.Span | None]:
        bodies = {x.number: x.body for x in wire.fields(self.content, self.spans[tensor.name])}
        return self.content, bodies.get(_RAW_DATA)

    def _outside(self, tensor: onnx.TensorProto) -> tuple[wire.Content, wire.Span]:
        copy = onnx.TensorProto.FromString(tensor.SerializeToString())
        folder = self.follow_links(copy)
        info = ExternalDataInfo(copy)
        path = folder / info.location
        if not path.is_file():
            raise ValueError(f"{path} is no file")
        if path not in self._external:
            self._external[path] = wire.mapped(path)
        start = info.offset or 0
        item_bytes = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        size = info.length or math.prod(tensor.dims) * item_bytes
        return self._external[path], (start, start + size)


def _has_values(tensor: onnx.TensorProto) -> bool:
    return not files.is_large(tensor) or any(
        x.name.endswith("_data") for x, _ in tensor.ListFields()
    )


def read(model: files.ModelLike) -> files.Source:
    if not isinstance(model, str | os.PathLike | bytes):
        return files.read(model)
    content = model if isinstance(model, bytes) else wire.mapped(Path(model))
    rest, spans = outline(content)
    source = files.read(model, content=rest)
    return MappedSource(source.model, source.path, content=content, spans=spans)
