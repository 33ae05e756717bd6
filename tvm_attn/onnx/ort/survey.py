"""Imports a model only to find its attention. ONNX Runtime runs whatever Relax cannot."""

from __future__ import annotations

import functools
import math
from contextlib import suppress

import numpy as np
import onnx
from tvm import relax

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.builder import Operand
from tvm_attn.onnx.frontend.importer import ATTENTION_TYPES, Importer
from tvm_attn.relax.graph import Value
from tvm_attn.runtime.report import Finding

_LARGEST_READ = 4096  # A weight with more elements than this is no scale, shape or axis.
_CANDIDATES = (*ATTENTION_TYPES, "FlexAttention", "Softmax")


class Survey(Importer):
    """An importer that makes any result it cannot work out a variable of the inferred type."""

    def __init__(self, source: files.Source) -> None:
        super().__init__(source)
        self.left: list[Finding] = []
        self._read_elsewhere = [x.name for x in source.model.graph.output]

    def parameter(self, info: onnx.ValueInfoProto) -> Value | None:
        with suppress(ValueError):
            return super().parameter(info)
        return None

    def weight(self, tensor: onnx.TensorProto) -> Operand:
        is_top_level = tensor.name in self._weights
        if not is_top_level or (
            math.prod(tensor.dims) <= _LARGEST_READ and tensor.name not in self._inputs
        ):
            return super().weight(tensor)
        # A weight that is also an input may be fed another value.
        info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        with suppress(ValueError):
            return self.variable(self._inputs.get(tensor.name, info))
        return np.empty(0, "S1")  # No converter takes this type.

    def add_node(self, proto: onnx.NodeProto) -> None:
        try:
            super().add_node(proto)
        except ValueError as error:
            label = files.label(proto)
            if proto.op_type in _CANDIDATES:
                unknown = [x for x in proto.input if x and x not in self.values]
                reason = f"the type of {unknown[0]!r} is unknown" if unknown else str(error)
                self.left.append(Finding(label, reason.removeprefix(f"{label}: ")))
            elif any(x.op_type in _CANDIDATES for one in files.subgraphs(proto) for x in one.node):
                self.left.append(Finding(label, "the attention is inside a subgraph"))
            self._read_elsewhere += files.names_read(proto)
            for name in proto.output:
                self.values.pop(name, None)
                with suppress(ValueError, KeyError):
                    self.values[name] = self.variable(self._inferred[name])

    def results(self) -> list[Value]:
        values = map(self.values.get, self._read_elsewhere)
        return [x for x in values if isinstance(x, relax.Var)]

    @functools.cached_property
    def _weights(self) -> set[str]:
        return {x.name for x in self.source.model.graph.initializer}

    @functools.cached_property
    def _inputs(self) -> dict[str, onnx.ValueInfoProto]:
        may_be_fed = self.source.model.ir_version >= 4
        return {x.name: x for x in self.source.model.graph.input if may_be_fed}

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        """The types that the file records, unless its inputs now imply others."""
        bare = onnx.ModelProto()
        bare.CopyFrom(self.source.model)
        bare.graph.ClearField("value_info")
        recorded, fresh = _infer(self.source.model), _infer(bare)
        stale = (x for x in recorded.keys() & fresh.keys() if self._differ(recorded[x], fresh[x]))
        return recorded | {name: fresh[name] for name in stale}

    def _differ(self, recorded: onnx.ValueInfoProto, fresh: onnx.ValueInfoProto) -> bool:
        shapes = (files.declared_shape(x) or [] for x in (recorded, fresh))
        return any(
            isinstance(old, int) and old != new and (isinstance(new, int) or new in self.symbols)
            for old, new in zip(*shapes, strict=False)
        )


def _infer(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    graph = model.graph
    with suppress(ValueError, onnx.shape_inference.InferenceError):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    infos = (*graph.value_info, *graph.output)
    return {x.name: onnx.ValueInfoProto.FromString(x.SerializeToString()) for x in infos}
