"""Puts the custom operator in the place of each attention in an ONNX model."""

from __future__ import annotations

import itertools
from collections import ChainMap
from contextlib import suppress

import onnx
from tvm import relax

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort.attributes import DOMAIN, describe
from tvm_attn.onnx.ort.export import Exporter
from tvm_attn.onnx.ort.survey import Survey
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import Binding, Unfusable, Value, live, operands
from tvm_attn.relax.site import Site
from tvm_attn.runtime.report import Report


def rewrite(source: files.Source, threads: int) -> tuple[onnx.ModelProto, Report]:
    """Returns a changed copy of the model, whose attention runs on so many threads."""
    survey = Survey(source)
    function = survey.build()["main"]
    changes = _Changes(survey, _definitions(function), threads)
    fusion = Fusion(survey.label, changes.replace_attention)
    changes.replace_shapes(_definitions(fusion.rewrite(function)))
    fusion.report.left += survey.left
    return changes.applied_to(source.model), fusion.report


def _definitions(function: Value) -> dict[Value, Value]:
    bindings = [x for block in function.body.blocks for x in block.bindings]
    return {x.var: x.value for x in live(bindings, operands(function.body.body))}


class _Changes:
    def __init__(self, survey: Survey, values: dict[Value, Value], threads: int) -> None:
        self.survey = survey
        self.values = values
        self.threads = threads
        self.nodes = survey.source.model.graph.node
        named = reversed(survey.values.items())  # A variable's first name is that of its node.
        self.names = {value: name for name, value in named if isinstance(value, relax.Var)}
        taken = set(files.names_in(survey.source.model.graph))
        self.fresh = (x for n in itertools.count() if (x := f"{DOMAIN}_{n}") not in taken)
        self.replaced: set[str] = set()
        self.exporters: list[Exporter] = []

    def replace_attention(self, anchor: Value, site: Site, bindings: list[Binding]) -> None:
        """Writes anew the node of the result, and any further outputs of an operator."""
        survey = self.survey
        owner, operator = survey.nodes[bindings[-1].var], survey.nodes[anchor]
        if "If" in (owner.op_type, operator.op_type):
            raise Unfusable("the attention is inside a subgraph")
        outputs = [*filter(None, dict.fromkeys([*owner.output, *operator.output[1:]]))]
        gone = {*outputs, *operator.output}
        kept = {value: name for value, name in self.names.items() if name not in gone}
        defined = ChainMap({x.var: x.value for x in bindings}, self.values)
        exporter = Exporter(survey, defined, kept, self.fresh)
        for name in outputs:
            exporter.give(survey.builder.tensor(survey.values[name]), name)
        for node in exporter.calls:
            node.attribute.extend(describe(site, self.threads))
            node.name = f"{operator.name or operator.output[0]} on tvm-attn"
        self.replaced.update(outputs)
        self.exporters.append(exporter)

    def replace_shapes(self, remaining: dict[Value, Value]) -> None:
        """Rewrites each `Shape` of a fused tensor, which would keep the old nodes running."""
        fused_away = self.values.keys() - remaining.keys()
        kept = {value: name for value, name in self.names.items() if value not in fused_away}
        for node in (x for x in self.nodes if x.op_type == "Shape"):
            value, dims = map(self.survey.values.get, (node.input[0], node.output[0]))
            if isinstance(value, relax.Var) and value in fused_away and dims is not None:
                with suppress(Unfusable):
                    exporter = Exporter(self.survey, self.values, kept, self.fresh)
                    exporter.give_sizes(dims.tolist(), node.output[0])
                    self.replaced.update(node.output)
                    self.exporters.append(exporter)

    def applied_to(self, original: onnx.ModelProto) -> onnx.ModelProto:
        if not self.exporters:
            return original
        model = onnx.ModelProto()
        model.CopyFrom(original)
        graph = model.graph
        nodes = [x for x in self.nodes if self.replaced.isdisjoint(x.output)]
        for exporter in self.exporters:
            nodes += exporter.nodes
            graph.initializer.extend(exporter.weights)
            graph.value_info.extend(exporter.infos)
        graph.ClearField("node")
        graph.node.extend(files.needed_nodes(nodes, graph.output))
        read = {x for node in graph.node for x in files.names_read(node)}
        read.update(x.name for x in (*graph.input, *graph.output))
        for n in reversed(range(len(graph.initializer))):
            if graph.initializer[n].name not in read:
                del graph.initializer[n]
        if DOMAIN not in self.survey.opsets:
            model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
        return model
