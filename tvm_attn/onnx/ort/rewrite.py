"""Puts a custom operator in the place of each attention in an ONNX model."""

from __future__ import annotations

from collections import ChainMap
from contextlib import suppress

import onnx
from tvm import relax

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort import census
from tvm_attn.onnx.ort.attributes import JOIN, is_ours
from tvm_attn.onnx.ort.export import Exporter, info_of
from tvm_attn.onnx.ort.survey import Survey
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.relax import sizes
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import Binding, Unfusable, Value, live, operands
from tvm_attn.relax.site import Site
from tvm_attn.runtime.report import Finding, Report

_PAST_KEY = {("", "Attention"): 4, ("com.microsoft", "MultiHeadAttention"): 6}  # among the inputs


def replace_attention(source: files.Source) -> Report:
    """Changes the source's model. Its new nodes still lack their threads and their library."""
    graph = source.model.graph
    nodes = files.needed_nodes(graph.node, graph.output)
    survey = Survey(source)
    function = survey.build()["main"]
    changes = _Changes(survey, _definitions(function))
    fusion = Fusion(survey.label, changes.replace_attention)
    changes.replace_shapes(_definitions(fusion.rewrite(function)))
    report = fusion.report
    report.fused += [Finding(files.label(x), made.detail) for x, made in survey.replacements]
    earlier = (x for x in nodes if is_ours(x) and x.op_type != JOIN)
    report.fused += [Finding(files.label(x), "rewritten before") for x in earlier]
    listed = {name for name, _ in (*report.fused, *report.left)}
    for name, reason in census.attention_in(nodes):
        if name not in listed:
            report.left.append(Finding(name, survey.problems.get(name, reason)))
    changes.apply(graph)
    return report


def _definitions(function: Value) -> dict[Value, Value]:
    bindings = [x for block in function.body.blocks for x in block.bindings]
    return {x.var: x.value for x in live(bindings, operands(function.body.body))}


def _only_decodes_on_a_copy(operator: onnx.NodeProto, site: Site, survey: Survey) -> bool:
    """Such a node is slower here, and has no prompt on which it could make up for that."""
    place = _PAST_KEY.get((files.domain_of(operator), operator.op_type))
    if place is None or not any(operator.input[place : place + 1]):
        return False
    # The loss is known only for float32 without a window.
    if site.dtype != "float32" or site.options.left < UNBOUNDED:
        return False
    query, past = (survey.type_of(operator.input[n])[1] for n in (0, place))
    if len(query) == 5:  # On the CPU, stock takes no packed input.
        return False
    if len(query) == 4:
        heads, tokens = query[1:3]
    else:
        heads = next(x.i for x in operator.attribute if x.name in ("num_heads", "q_num_heads"))
        tokens = query[1]
    return sizes.equals(tokens, 1) and sizes.same(heads, past[1])


class _Changes:
    def __init__(self, survey: Survey, values: dict[Value, Value]) -> None:
        self.survey = survey
        self.values = values
        self.nodes = survey.source.model.graph.node
        named = reversed(survey.values.items())  # A variable's first name is that of its node.
        self.names = {value: name for name, value in named if isinstance(value, relax.Var)}
        self.replaced: set[str] = set()
        self.exporters: list[Exporter] = []

    def replace_attention(self, anchor: Value, site: Site, bindings: list[Binding]) -> None:
        """Writes anew the node of the result, and any further outputs of an operator."""
        survey = self.survey
        owner, operator = survey.nodes[bindings[-1].var], survey.nodes[anchor]
        if "If" in (owner.op_type, operator.op_type):
            raise Unfusable("the attention is inside a subgraph")
        if any(operator.output[3:]):
            raise Unfusable("its scores are an output, so they would be computed twice")
        if _only_decodes_on_a_copy(operator, site, survey):
            raise Unfusable("with one query, no head groups and a copied cache, stock is faster")
        outputs = [*filter(None, dict.fromkeys([*owner.output, *operator.output[1:]]))]
        gone = {*outputs, *operator.output}
        kept = {value: name for value, name in self.names.items() if name not in gone}
        defined = ChainMap({x.var: x.value for x in bindings}, self.values)
        exporter = Exporter(survey, defined, kept, survey.fresh, site)
        for name in outputs:
            exporter.give(survey.builder.tensor(survey.values[name]), name)
        if exporter.call:
            exporter.call.name = f"{operator.name or operator.output[0]} on tvm-attn"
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
                    exporter = Exporter(self.survey, self.values, kept, self.survey.fresh)
                    exporter.give_sizes(dims.tolist(), node.output[0])
                    self.replaced.update(node.output)
                    self.exporters.append(exporter)

    def apply(self, graph: onnx.GraphProto) -> None:
        survey = self.survey
        if not self.exporters and not survey.replacements:
            return
        added = list(survey.projections)
        infos = []
        for exporter in self.exporters:
            added += exporter.nodes
            graph.initializer.extend(exporter.weights)
            infos += exporter.infos
        for _, made in survey.replacements:
            added += made.nodes
            graph.initializer.extend(made.weights)
            self.replaced.update(made.nodes[-1].output)
            infos += [info_of(survey, x, survey.values[x]) for x in made.nodes[-1].output]
        _declare(graph, infos)
        nodes = [x for x in self.nodes if self.replaced.isdisjoint(x.output)]
        graph.ClearField("node")
        graph.node.extend(files.needed_nodes(nodes + added, graph.output))
        read = {x for node in graph.node for x in files.names_read(node)}
        read.update(x.name for x in (*graph.input, *graph.output))
        for n in reversed(range(len(graph.initializer))):
            if graph.initializer[n].name not in read:
                del graph.initializer[n]


def _declare(graph: onnx.GraphProto, infos: list[onnx.ValueInfoProto]) -> None:
    """Gives the custom nodes' outputs their types, which ONNX Runtime cannot infer."""
    declared = {x.name: x for x in (*graph.value_info, *graph.output)}
    for info in infos:
        if info.name not in declared:
            graph.value_info.append(info)
        elif not declared[info.name].type.tensor_type.elem_type:
            declared[info.name].type.CopyFrom(info.type)
