"""Walks an ONNX graph, and builds the Relax function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.frontend.builder import Builder, Operand
from tvm_attn.onnx.frontend.folding import fold
from tvm_attn.onnx.frontend.node import CONVERTERS, Node
from tvm_attn.relax import sizes
from tvm_attn.relax.graph import Unfusable, Value, as_shape, shape_of

ATTENTION_TYPES = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_NEVER_FOLDED = (*ATTENTION_TYPES, "If", "Identity", "Dropout", "SimplifiedLayerNormalization")
Scope = MutableMapping[str, Operand]


class Importer:
    def __init__(self, source: files.Source) -> None:
        self.source = source
        self.builder = Builder()
        self.opsets = source.opsets
        self.values: dict[str, Operand] = {}
        self.nodes: dict[
            Value, onnx.NodeProto
        ] = {}  # the top-level node that each variable comes from
        self.symbols: dict[str, sizes.Size] = {}
        self.read_from: dict[sizes.Size, tuple[str, int]] = {}  # the tensor and axis of a symbol
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._context.opset_imports = self.opsets

    def build(self) -> tvm.IRModule:
        graph = self.source.model.graph
        blocks = self.builder.blocks
        parameters = [self.parameter(x) for x in self.source.inputs]
        with blocks.function("main", [x for x in parameters if x is not None]), ExitStack() as end:
            results: list[Value] = []
            # The function is closed after an error too, or TVM would warn of its open block.
            end.callback(lambda: blocks.emit_func_output(relax.Tuple(results)))
            self._add_weights(graph, self.values)
            for proto in files.needed_nodes(graph.node, graph.output):
                self.add_node(proto)
                for name in proto.output:
                    if isinstance(value := self.values.get(name), relax.Var):
                        self.nodes.setdefault(value, proto)
            results += self.results()
        module = blocks.get()
        owner = None
        for binding in reversed([x for one in module["main"].body.blocks for x in one.bindings]):
            owner = self.nodes.setdefault(binding.var, owner)
        return module

    def label(self, value: Value) -> str | None:
        return files.label(node) if (node := self.nodes.get(value)) else None

    def parameter(self, info: onnx.ValueInfoProto) -> Value | None:
        try:
            self.values[info.name] = self.variable(info)
        except ValueError as error:
            raise ValueError(f"the input {info.name!r}: {error}") from None
        return self.values[info.name]

    def variable(self, info: onnx.ValueInfoProto) -> Value:
        """Returns a variable of the declared type, in which sizes of one name are one symbol."""
        if (declared := files.declared_shape(info)) is None:
            raise ValueError("it is no tensor, or its number of axes is not declared")
        dims = []
        for axis, size in enumerate(declared):
            if not isinstance(size, int):
                name = size if size and size != "?" else f"{info.name}[{axis}]"
                size = self.symbols.setdefault(name, sizes.symbol(name))
                self.read_from.setdefault(size, (info.name, axis))
            dims.append(size)
        dtype = files.dtype_named(info.type.tensor_type.elem_type)
        return relax.Var(info.name, relax.TensorType(as_shape(dims), dtype))

    def weight(self, tensor: onnx.TensorProto) -> Operand:
        return self.source.array(tensor)

    def results(self) -> list[Value]:
        names = [x.name for x in self.source.model.graph.output]
        return [self.builder.tensor(x) for x in self._look_up(names, self.values)]

    def add_node(self, proto: onnx.NodeProto) -> None:
        self._convert(proto, self.values)

    def _add_weights(self, graph: onnx.GraphProto, scope: Scope) -> None:
        fed = self.source.defaults if scope is self.values else ()
        scope.update((x.name, self.weight(x)) for x in graph.initializer if x.name not in fed)

    def _look_up(self, names: Sequence[str], scope: Scope) -> list[Operand | None]:
        for name in names:
            if name and name not in scope:
                raise ValueError(f"nothing in the graph gives {name!r}")
        return [scope[x] if x else None for x in names]

    def _convert(self, proto: onnx.NodeProto, scope: Scope) -> None:
        try:
            outputs = self._outputs(proto, scope)
            for n, name in enumerate(proto.output):
                if name and (n >= len(outputs) or outputs[n] is None):
                    raise ValueError(f"its output {n}, {name!r}, is not supported")
                if name:
                    scope[name] = outputs[n]
                    if not isinstance(outputs[n], np.ndarray):
                        shape_of(outputs[n])
        except Unfusable:
            raise ValueError(
                f"{files.label(proto)}: its result's shape depends on the data"
            ) from None
        except Exception as error:  # TVM and ONNX raise all kinds for a malformed node
            cause = str(error).strip().split("\n\n")[0] or type(error).__name__
            raise ValueError(f"{files.label(proto)}: {cause}") from error

    def _outputs(self, proto: onnx.NodeProto, scope: Scope) -> list[Operand | None]:
        domain = files.domain_of(proto)
        kind = proto.op_type
        if domain not in self.opsets:
            raise ValueError("the model imports no opset of its domain")
        # That one operator of the default domain is ONNX Runtime's own.
        if not domain and kind != "SimplifiedLayerNormalization":
            if not onnx.defs.has(kind, self.opsets[""]):
                raise ValueError(f"opset {self.opsets['']} has no such operator")
            if not any(files.subgraphs(proto)) and kind != "Constant" and not proto.domain:
                onnx.checker.check_node(proto, self._context)

        def inline(graph: onnx.GraphProto, arguments: list[Operand]) -> list[Operand]:
            inner = ChainMap(
                dict(zip((x.name for x in graph.input), arguments, strict=True)), scope
            )
            self._add_weights(graph, inner)
            for one in graph.node:
                self._convert(one, inner)
            return self._look_up([x.name for x in graph.output], inner)

        attributes = {x.name: self._attribute(x) for x in proto.attribute}
        if (domain, kind) == ("", "Constant") and "value" in attributes:
            return [attributes["value"]]
        node = Node(
            proto,
            self.opsets[domain],
            self._look_up(proto.input, scope),
            attributes,
            self.builder,
            inline,
        )
        converter = CONVERTERS.get(f"{domain}.{kind}" if domain else kind)
        may_fold = not domain and kind not in _NEVER_FOLDED and (converter or kind == "Constant")
        # ONNX's own evaluator gets the old softmax wrong.
        is_misread = kind.endswith("Softmax") and node.opset < 13
        if may_fold and not is_misread and (folded := fold(node, self.opsets)) is not None:
            return list(folded)
        if not converter:
            raise ValueError("this operator is not supported")
        outputs = converter(node, self.builder)
        if node.unread:
            raise ValueError(f"the attribute {min(node.unread)} is not supported")
        return outputs if isinstance(outputs, list) else [outputs]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.source.array(value)
        return value.decode() if isinstance(value, bytes) else value
