"""An importer for `compile`, which goes on after an obstacle in order to list them all.

The back end adds its own, and raises the error.
"""

from __future__ import annotations

import functools
from contextlib import suppress

import numpy as np
import onnx
import tvm
from tvm import relax

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.builder import Operand
from tvm_attn.onnx.frontend.importer import Importer
from tvm_attn.onnx.frontend.node import CONVERTERS
from tvm_attn.onnx.ort.attributes import is_ours
from tvm_attn.relax.backend.obstacles import Obstacles
from tvm_attn.relax.graph import Value

_NARROW_OPERATORS = ("MatMulNBits", "MatMulBnb4", "MatMulFpQ4", "GatherBlockQuantized", "QMoE")
_NARROW_TYPES = ("int4", "uint4", "int2", "uint2", "float4_e2m1fn")
_NARROW = (
    "compile takes no weights of 4 bits, or in blocks; "
    "`tvm-attn rewrite` runs such a model in ONNX Runtime, with this attention"
)
_REWRITTEN = "it comes from `tvm-attn rewrite`; compile the original model"


class ThoroughImporter(Importer):
    def __init__(self, source: files.Source, keeps_cache: bool) -> None:
        super().__init__(source)
        self.builder.weights = {}
        self.builder.keeps_cache = keeps_cache
        self.obstacles = Obstacles()
        # These are the tensors behind an obstacle of which not even the type is known.
        self._lost = set[str]()
        self._read_by_refused = list[str]()
        self._stand_ins = list[Value]()

    def build(self) -> tvm.IRModule:
        module = super().build()
        if self._stand_ins:  # As parameters, they and their sizes are known to the back end.
            main = module["main"]
            parameters = [*main.params, *self._stand_ins]
            module["main"] = relax.Function(parameters, main.body, None, main.is_pure, main.attrs)
        return module

    def parameter(self, info: onnx.ValueInfoProto) -> Value | None:
        try:
            return super().parameter(info)
        except ValueError as error:
            self.obstacles.add(f"the input {info.name!r}", error)
            self._lost.add(info.name)
            return None

    def add_node(self, proto: onnx.NodeProto) -> None:
        kind = ".".join(filter(None, (files.domain_of(proto), proto.op_type)))
        label = files.label(proto)
        if proto.op_type in _NARROW_OPERATORS or any(map(self._is_narrow, proto.input)):
            self.obstacles.add(label, _NARROW)
        elif is_ours(proto):
            self.obstacles.add(label, _REWRITTEN)
        elif self._lost.isdisjoint(files.names_read(proto)):
            try:
                return super().add_node(proto)
            except ValueError as error:
                self.obstacles.add(label, error)
        elif kind not in CONVERTERS:
            self.obstacles.add(label, "this operator is not supported")
        self._read_by_refused += files.names_read(proto)
        for name in filter(None, proto.output):
            self._lost.add(name)
            with suppress(KeyError, ValueError):
                self.values[name] = self._stand_in(name)
                self._stand_ins.append(self.values[name])
                self._lost.remove(name)

    def results(self) -> list[Value]:
        if not self.obstacles:
            return super().results()
        # All that could be imported stays alive, so that the back end looks at it.
        names = [*self._read_by_refused, *(x.name for x in self.source.model.graph.output)]
        return [x for x in map(self.values.get, names) if isinstance(x, relax.Var)]

    def _is_narrow(self, name: str) -> bool:
        value = self.values.get(name)
        return isinstance(value, np.ndarray) and value.dtype.name in _NARROW_TYPES

    def _stand_in(self, name: str) -> Operand:
        """Integers get none: they may be sizes, and a converter would blame their reader."""
        info = self._inferred[name]
        if "int" in files.dtype_named(info.type.tensor_type.elem_type):
            raise KeyError(name)
        return self.variable(info)

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        graph = self.source.model.graph
        with suppress(ValueError, onnx.shape_inference.InferenceError):
            graph = onnx.shape_inference.infer_shapes(self.source.model).graph
        return {x.name: x for x in graph.value_info}
