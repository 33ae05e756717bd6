"""A custom node's attributes, which say all that it computes. `operators/` reads them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from tvm_attn.onnx.frontend import files
from tvm_attn.relax.site import ALIGNMENTS, Site
from tvm_attn.runtime.cpu import Target
from tvm_attn.spec import NO_DIMS, KernelSpec

DOMAIN = "tvm_attn"  # A finished model adds the mark of its library to this.
PLAIN, CACHED, JOIN = "Attention", "CachedAttention", "Join"
# These are the inputs that a CACHED node may have, in the order of `step.c`.
ROLES = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink"),
    *("k_scale", "v_scale", "query_seqlens", "past_sequence_length"),
)


def is_ours(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> bool:
    return bool(proto.domain.partition(".")[0] == DOMAIN)


def attributes_of(
    integers: Mapping[str, int | Sequence[int]], reals: Mapping[str, float]
) -> list[onnx.AttributeProto]:
    # The reals are tensors, since a float attribute has only 32 bits.
    tensors = {x: onnx.numpy_helper.from_array(np.array(y, np.float64)) for x, y in reals.items()}
    return [onnx.helper.make_attribute(*x) for x in {**integers, **tensors}.items()]


def describe(site: Site, columns: Sequence[int]) -> list[onnx.AttributeProto]:
    """Returns the attributes of a site's PLAIN node. `columns` are as in `plain.c`."""
    mask = dict(site.extras).get("mask")
    integers: dict[str, int | Sequence[int]] = {
        "element_type": files.element_type(site.dtype),
        "mask_type": files.element_type(mask) if mask else 0,
        "head_dim": site.dims[0],
        "value_dim": site.dims[1],
        "result_rank": site.result_rank,
        "left": site.options.left,
        "right": site.options.right,
        "align": ALIGNMENTS.index(site.options.align),
        "zero_points": site.zero_points,
        "columns": columns,
    }
    for name, axes in zip(("q", "k", "v", "result"), site.axes, strict=True):
        integers[f"{name}_axes"] = axes
    for name in ("mask", "lengths", "positions"):
        integers[f"{name}_input"] = site.place_of(name)
    return attributes_of(integers, site.factors)


def set_threads(node: onnx.NodeProto, threads: int) -> None:
    """Says for how many threads the node cuts its work, where 0 is one on each core."""
    kept = [x for x in node.attribute if x.name != "threads"]
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute("threads", threads)])


def kernels_of(node: onnx.NodeProto, target: Target) -> list[KernelSpec]:
    """Returns the kernels that a node calls. It may come from a file, so this checks them."""
    try:
        specs = _kernels(node, target.tier)
    except (LookupError, AttributeError, TypeError):
        problem = "it does not describe its attention; make the session from the original model"
        raise ValueError(f"{files.label(node)}: {problem}") from None
    for spec in specs:
        KernelSpec.from_json(spec.as_json())
    return [replace(x, modelled=target.modelled).on_lowest_tier() for x in specs]


def _kernels(node: onnx.NodeProto, tier: str) -> list[KernelSpec]:
    if node.op_type == JOIN:
        return []
    values = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    is_capped = onnx.numpy_helper.to_array(values["softcap"]).item() > 0
    dtype = files.dtype_named(values["element_type"])
    width = values["head_dim"]
    if node.op_type == PLAIN:
        op = "quantized_attention" if dtype == "uint8" else "attention"
        mask = files.dtype_named(values["mask_type"]) if values["mask_type"] else None
        return [KernelSpec(op, dtype, width, values["value_dim"], tier, mask, is_capped)]
    given = {role for role, n in zip(ROLES, values["input_places"], strict=True) if n >= 0}
    stored = files.dtype_named(values["cache_type"])
    mask = dtype if "attention_bias" in given else None
    specs = [KernelSpec("decode", stored, width, width, tier, mask, is_capped)]
    if "cos_cache" in given or stored == "int8":
        specs.append(KernelSpec("rotary", "float32", *NO_DIMS, tier))
    return specs
