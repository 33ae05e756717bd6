"""A custom node's attributes, which say all that it computes. `custom_op.c` reads them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx

from tvm_attn.onnx.frontend import files
from tvm_attn.relax.site import ALIGNMENTS, Site
from tvm_attn.runtime.cpu import Target
from tvm_attn.spec import KernelSpec

DOMAIN = "tvm_attn"


class KernelKey(NamedTuple):
    """The attributes that choose a kernel. Types are ONNX's numbers, and 0 stands for no mask."""

    element_type: int
    mask_type: int
    head_dim: int
    value_dim: int
    has_softcap: bool

    def spec(self, target: Target) -> KernelSpec:
        dtype = files.dtype_named(self.element_type)
        values = {
            "op": "quantized_attention" if dtype == "uint8" else "attention",
            "dtype": dtype,
            "head_dim": self.head_dim,
            "value_dim": self.value_dim,
            "target": target.tier,
            "mask": files.dtype_named(self.mask_type) if self.mask_type else None,
            "softcap": self.has_softcap,
        }
        KernelSpec.from_json(values)  # This checks the values, which may come from a file.
        return KernelSpec(**values, modelled=target.modelled).on_lowest_tier()  # type: ignore[arg-type]


def describe(site: Site, threads: int) -> list[onnx.AttributeProto]:
    """Returns the attributes of a site's node. `threads` is 0 for one on each core."""
    mask = dict(site.extras).get("mask")
    values: dict[str, Any] = {
        "element_type": files.element_type(site.dtype),
        "mask_type": files.element_type(mask) if mask else 0,
        "head_dim": site.dims[0],
        "value_dim": site.dims[1],
        "result_rank": site.result_rank,
        "left": site.options.left,
        "right": site.options.right,
        "align": ALIGNMENTS.index(site.options.align),
        "zero_points": site.zero_points,
        "threads": threads,
    }
    for name, axes in zip(("q", "k", "v", "result"), site.axes, strict=True):
        values[f"{name}_axes"] = axes
    for name in ("mask", "lengths", "positions", "sinks"):
        values[f"{name}_input"] = site.place_of(name)
    # These are tensors, since a float attribute has only 32 bits.
    for name, factor in site.factors.items():
        values[name] = onnx.numpy_helper.from_array(np.array(factor, np.float64))
    return [onnx.helper.make_attribute(name, value) for name, value in values.items()]


def kernel_key(node: onnx.NodeProto) -> KernelKey:
    values = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    try:
        has_softcap = onnx.numpy_helper.to_array(values["softcap"]).item() > 0
        numbers = [int(values[name]) for name in KernelKey._fields[:-1]]
    except (KeyError, AttributeError, TypeError):
        problem = "it does not describe its attention; make the session from the original model"
        raise ValueError(f"{files.label(node)}: {problem}") from None
    return KernelKey(*numbers, has_softcap)  # type: ignore[call-arg, arg-type]
