"""Gives the operators that append to a cache a custom node, which does that in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort.attributes import CACHED, DOMAIN, ROLES, attributes_of
from tvm_attn.parameters import UNBOUNDED
from tvm_attn.relax.sizes import Shape
from tvm_attn.spec import MAX_HEAD_DIM

# These are each operator's inputs. The custom node takes those in ROLES, and the bias.
_MULTI_HEAD = ("query", "key", "value", "bias", "key_padding_mask", "attention_bias")
_PAST = ("past_key", "past_value", "past_sequence_length")
_INPUTS = {
    "GroupQueryAttention": (*ROLES[:14], "q_norm_weight", "k_norm_weight", "query_seqlens"),
    "MultiHeadAttention": (*_MULTI_HEAD, *_PAST, "cache_indirection"),
    "DecoderMaskedMultiHeadAttention": (
        *("query", "key", "value", "mask_index", "attention_bias", *_PAST),
        *("beam_width", "cache_indirection", "bias"),
    ),
}
# An attribute has one of these values, of which the first is its default.
_SCALED = (b"NONE", b"PER_TENSOR", b"PER_CHANNEL")
_CHOICES: dict[str, tuple[int | bytes, ...]] = {
    "causal": (1, 0),
    "do_rotary": (0, 1),
    "k_quant_type": _SCALED,
    "kv_cache_bit_width": (0, 8),
    "output_qk": (0,),
    "past_present_share_buffer": (1,),
    "qk_output": (0,),
    "rotary_interleaved": (0, 1),
    "sliding_window_cache": (0,),
    "smooth_softmax": (-1, 0, 1),
    "unidirectional": (0, 1),
    "v_quant_type": _SCALED,
}
_NUMBERS = ("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size")
# These matter only beside inputs that the node does not take.
_IDLE = ("mask_filter_value", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
_MOST_HEADS = 2**15 - 1


@dataclass
class Replacement:
    detail: str  # for the report
    width: int  # of the first output
    cache: tuple[str, int, int]  # its dtype, heads and head size
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    weights: list[onnx.TensorProto] = field(default_factory=list)


def appends(proto: onnx.NodeProto) -> bool:
    """Whether a node's present cache may be the memory of its past one."""
    if proto.domain != "com.microsoft" or proto.op_type not in _INPUTS:
        return False
    return proto.op_type == "GroupQueryAttention" or "past_sequence_length" in _inputs(proto)


def replacement(
    proto: onnx.NodeProto, type_of: Callable[[str], tuple[str, Shape]], fresh: Iterator[str]
) -> Replacement:
    """Returns what takes the place of a node that `appends`, or says why not in a ValueError."""
    inputs = _inputs(proto)
    settings = _settings(proto)
    _check_inputs(proto, inputs, settings)
    heads = settings.get("num_heads", 0)
    kv_heads = settings.get("kv_num_heads", heads)
    if not 1 <= kv_heads <= heads <= _MOST_HEADS or heads % kv_heads:
        raise ValueError(f"{kv_heads} key heads do not divide {heads} query heads")
    dtype, shape = type_of(inputs["query"])
    if dtype not in ("float32", "float16") or len(shape) != 3:
        raise ValueError(f"the query is {dtype} with {len(shape)} axes")
    all_heads = heads if "key" in inputs else heads + 2 * kv_heads
    if not isinstance(shape[2], int) or shape[2] % all_heads:
        raise ValueError(f"a width of {shape[2]} does not divide into {all_heads} heads")
    if not 1 <= (width := shape[2] // all_heads) <= MAX_HEAD_DIM:
        raise ValueError(f"the head size is {width}, not 1 to {MAX_HEAD_DIM}")
    stored = _cache_dtype(inputs, settings, dtype, type_of)
    if proto.op_type != "GroupQueryAttention" and type_of(inputs["value"])[1][2:] != shape[2:]:
        raise ValueError("the values are not as wide as the queries")

    is_causal = settings["causal" if proto.op_type == "GroupQueryAttention" else "unidirectional"]
    window = settings.get("local_window_size", -1)
    if window < -1 or window == 0 or (window > 0 and not is_causal):
        raise ValueError(f"the attribute local_window_size={window} is not supported")
    scale = settings.get("scale") or width**-0.5
    softcap = max(settings.get("softcap", 0.0), 0.0)
    parts = ["decode", f"{stored} cache", f"head size {width}", f"scale {scale:.4g}"]
    notes = {"causal": is_causal, "softcap": softcap, "rotary": settings["do_rotary"]}
    detail = ", ".join([*parts, *filter(notes.get, notes), "appends in place"])
    made = Replacement(detail, heads * width, (stored, kv_heads, width))
    if "bias" in inputs:
        _add_bias(made, inputs, fresh)

    unused = [] if settings["do_rotary"] else ["cos_cache", "sin_cache", "position_ids"]
    unused += [] if stored == "int8" else ["k_scale", "v_scale"]
    roles = [x for x in ROLES if x in inputs and x not in unused]
    integers = {
        "element_type": files.element_type(dtype),
        "cache_type": files.element_type(stored),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": width,
        "interleaved": settings["rotary_interleaved"],
        "smooth": int(settings["smooth_softmax"] == 1),
        "left": min(window - 1, UNBOUNDED) if window > 0 else UNBOUNDED,
        "right": 0 if is_causal else UNBOUNDED,
        "input_places": [roles.index(x) if x in roles else -1 for x in ROLES],
    }
    given = [*proto.output, "", ""][:3]
    outputs = [x or next(fresh) for x in (given if any(given[1:]) else given[:1])]
    name = f"{proto.name or outputs[0]} on tvm-attn"
    node = helper.make_node(CACHED, [inputs[x] for x in roles], outputs, name, domain=DOMAIN)
    node.attribute.extend(attributes_of(integers, {"scale": scale, "softcap": softcap}))
    made.nodes.append(node)
    return made


def _inputs(proto: onnx.NodeProto) -> dict[str, str]:
    roles = _INPUTS[proto.op_type]
    named = ((roles[n] if n < len(roles) else f"input {n}", x) for n, x in enumerate(proto.input))
    return {role: name for role, name in named if name}


def _settings(proto: onnx.NodeProto) -> dict[str, Any]:
    given = {x.name: helper.get_attribute_value(x) for x in proto.attribute}
    for name, value in given.items():
        if name in _NUMBERS and isinstance(value, float if name in ("scale", "softcap") else int):
            continue
        if name not in _IDLE and value not in _CHOICES.get(name, ()):
            raise ValueError(f"the attribute {name}={value!r} is not supported")
    return {name: values[0] for name, values in _CHOICES.items()} | given


def _check_inputs(
    proto: onnx.NodeProto, inputs: Mapping[str, str], settings: Mapping[str, Any]
) -> None:
    for role, name in inputs.items():
        if role not in (*ROLES, "bias", "beam_width"):
            raise ValueError(f"its {role}, {name!r}, is not supported")
    needed = ["query", "seqlens_k", "total_sequence_length"]
    if proto.op_type != "GroupQueryAttention":
        needed = ["query", "key", "value", *_PAST]
    if settings["do_rotary"]:
        needed += ["cos_cache", "sin_cache"]
    if missing := [x for x in needed if x not in inputs]:
        raise ValueError(f"it has no {missing[0]}")
    if any(proto.output[3:]):
        raise ValueError("its scores are an output, and no kernel stores them")


def _cache_dtype(
    inputs: Mapping[str, str],
    settings: Mapping[str, Any],
    dtype: str,
    type_of: Callable[[str], tuple[str, Shape]],
) -> str:
    is_scaled = [settings[f"{x}_quant_type"] != b"NONE" for x in "kv"]
    if any(is_scaled) and not (all(is_scaled) and {"k_scale", "v_scale"} <= inputs.keys()):
        raise ValueError("K and V are not both quantized, with their scales")
    stored = "int8" if any(is_scaled) else dtype
    if "past_key" in inputs and (given := type_of(inputs["past_key"])[0]) != stored:
        raise ValueError(f"the cache is {given}, not {stored}")
    return stored


def _add_bias(made: Replacement, inputs: dict[str, str], fresh: Iterator[str]) -> None:
    """Adds a third of the bias to each of the query, the key and the value."""
    for n, role in enumerate(("query", "key", "value")):
        places, part, total = next(fresh), next(fresh), next(fresh)
        indices = np.arange(n * made.width, (n + 1) * made.width, dtype=np.int32)
        made.weights.append(onnx.numpy_helper.from_array(indices, places))
        made.nodes.append(helper.make_node("Gather", [inputs["bias"], places], [part]))
        made.nodes.append(helper.make_node("Add", [inputs[role], part], [total]))
        inputs[role] = total
