"""Imports a model only to find its attention. ONNX Runtime runs whatever Relax cannot."""

from __future__ import annotations

import functools
import itertools
from contextlib import suppress

import numpy as np
import onnx
from tvm import relax

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.builder import Operand, shape
from tvm_attn.onnx.frontend.importer import Importer
from tvm_attn.onnx.ort import cached, projected, shapes
from tvm_attn.onnx.ort.attributes import DOMAIN
from tvm_attn.onnx.ort.shapes import TensorType
from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Value, as_shape, dtype_of

_MALFORMED = (ValueError, LookupError, TypeError, ZeroDivisionError)


class Survey(Importer):
    """An importer that makes any result it cannot work out a variable of the inferred type.

    Nodes that append to a cache need no recogniser, and get their `replacements` here.
    """

    def __init__(self, source: files.Source) -> None:
        super().__init__(source)
        self.problems: dict[str, str] = {}  # why each node, by its label, could not be imported
        self.replacements: list[tuple[onnx.NodeProto, cached.Replacement]] = []
        self.projections: list[onnx.NodeProto] = []  # new nodes that a fused attention may need
        taken = set(files.names_in(source.model.graph))
        self.fresh = (x for n in itertools.count() if (x := f"{DOMAIN}_{n}") not in taken)
        self._read_elsewhere = [x.name for x in source.model.graph.output]

    def parameter(self, info: onnx.ValueInfoProto) -> Value | None:
        with suppress(ValueError):
            return super().parameter(info)
        return None

    def weight(self, tensor: onnx.TensorProto) -> Operand:
        is_top_level = tensor.name in self._weights
        if not is_top_level or not (files.is_large(tensor) or tensor.name in self._inputs):
            return super().weight(tensor)
        # A weight that is also an input may be fed another value.
        with suppress(ValueError):
            return self.variable(self._inputs.get(tensor.name, _info_of(tensor)))
        return np.empty(0, "S1")  # No converter takes this type.

    def add_node(self, proto: onnx.NodeProto) -> None:
        try:
            if cached.appends(proto):
                self._add_cached(proto)
            elif projected.projects(proto):
                self._add_projected(proto)
            else:
                super().add_node(proto)
        except (ValueError, LookupError) as error:
            unknown = [x for x in proto.input if x and x not in self.values]
            cause = str(error).partition("): ")[2] or str(error)
            if unknown and "is not supported" not in cause:
                cause = f"the type of {unknown[0]!r} is unknown"
            self.problems[files.label(proto)] = cause
            self._leave(proto)

    def type_of(self, name: str) -> TensorType:
        if (tensor := self._weights.get(name)) is not None and name not in self._inputs:
            # This has types, such as int4, that no variable can have.
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return dtype.name, tuple(tensor.dims)
        if (value := self.values.get(name)) is None:
            raise ValueError(f"the type of {name!r} is unknown")
        return value.dtype.name if isinstance(value, np.ndarray) else dtype_of(value), shape(value)

    def _add_cached(self, proto: onnx.NodeProto) -> None:
        made = cached.replacement(proto, self.type_of, self.fresh)
        self.replacements.append((proto, made))
        self._read_elsewhere += files.names_read(proto)
        dtype, (batch, tokens, _) = self.type_of(proto.input[0])
        out, *present = made.nodes[-1].output
        self._declare(out, dtype, (batch, tokens, made.width))
        stored, heads, width = made.cache
        for name in present:
            slots = sizes.symbol(f"{name}[2]")
            self.read_from[slots] = name, 2
            self._declare(name, stored, (batch, heads, slots, width))

    def _add_projected(self, proto: onnx.NodeProto) -> None:
        projections, attention = projected.split(proto, self.fresh)
        for node in projections:
            self.add_node(node)
        super().add_node(attention)
        self.projections += projections

    def _leave(self, proto: onnx.NodeProto) -> None:
        """Gives the outputs of a node that stays with ONNX Runtime their types, where known."""
        self._read_elsewhere += files.names_read(proto)
        for name in proto.output:
            self.values.pop(name, None)
        with suppress(*_MALFORMED):
            for name, found in shapes.by_rule(proto, self.type_of).items():
                self._declare(name, *found)
        for name in (x for x in proto.output if x not in self.values):
            with suppress(ValueError, KeyError):
                self.values[name] = self.variable(self._inferred[name])
        # Inference on the whole graph knows nothing that follows one of ONNX Runtime's operators.
        if any(x and x not in self.values for x in proto.output):
            with suppress(*_MALFORMED):
                for name, found in shapes.inferred(proto, self.opsets[""], self.type_of).items():
                    if name not in self.values:
                        self._declare(name, *found)

    def _declare(self, name: str, dtype: str, dims: sizes.Shape) -> None:
        if name:
            self.values[name] = relax.Var(name, relax.TensorType(as_shape(dims), dtype))

    def results(self) -> list[Value]:
        values = map(self.values.get, self._read_elsewhere)
        return [x for x in values if isinstance(x, relax.Var)]

    @functools.cached_property
    def _weights(self) -> dict[str, onnx.TensorProto]:
        return {x.name: x for x in self.source.model.graph.initializer}

    @functools.cached_property
    def _inputs(self) -> dict[str, onnx.ValueInfoProto]:
        may_be_fed = self.source.model.ir_version >= 4
        return {x.name: x for x in self.source.model.graph.input if may_be_fed}

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        """The types that the file records, unless its inputs now imply others."""
        model = self._for_inference()
        recorded = _infer(model)
        model.graph.ClearField("value_info")
        fresh = _infer(model)
        stale = (x for x in recorded.keys() & fresh.keys() if self._differ(recorded[x], fresh[x]))
        return recorded | {name: fresh[name] for name in stale}

    def _for_inference(self) -> onnx.ModelProto:
        """Returns a copy that imports all its domains, and has unread weights as inputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.source.model)
        graph = model.graph
        missing = {x.domain for x in files.nodes_of(graph)} - {x.domain for x in model.opset_import}
        model.opset_import.extend(onnx.helper.make_opsetid(x, 1) for x in missing if x)
        inputs = {x.name for x in graph.input}
        for n, tensor in reversed(list(enumerate(graph.initializer))):
            if files.is_large(tensor) or tensor.name in self._inputs:
                if tensor.name not in inputs:
                    graph.input.append(_info_of(tensor))
                del graph.initializer[n]
        return model

    def _differ(self, recorded: onnx.ValueInfoProto, fresh: onnx.ValueInfoProto) -> bool:
        shapes = (files.declared_shape(x) or [] for x in (recorded, fresh))
        return any(
            isinstance(old, int) and old != new and (isinstance(new, int) or new in self.symbols)
            for old, new in zip(*shapes, strict=False)
        )


def _info_of(tensor: onnx.TensorProto) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)


def _infer(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    graph = model.graph
    with suppress(ValueError, onnx.shape_inference.InferenceError):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    infos = (*graph.value_info, *graph.output)
    return {x.name: onnx.ValueInfoProto.FromString(x.SerializeToString()) for x in infos}
