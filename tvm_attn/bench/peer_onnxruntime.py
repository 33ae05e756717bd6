"""ONNX Runtime's three attention operators, each given its operands in its own layout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from tvm_attn.bench.cases import INT8_SCALE, Attention, Forms

_OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
Operators = dict[str, tuple[list[Any], dict[str, int]]]  # inputs and attributes, by name


def forms(case: Attention, threads: int) -> Forms:
    onnxruntime.disable_telemetry_events()
    # It has no bfloat16 attention on the CPU.
    widenings = {"float32": [False], "float16": [False, True], "bfloat16": [True]}[case.dtype]
    operators = (_decoding if case.group == "decode" else _prefill)(case)
    runners = {
        f"{name}, widened" if widen else name: _runner(case, threads, name, *operator, widen)
        for name, operator in operators.items()
        for widen in widenings
    }
    if case.quantized:
        name = "GroupQueryAttention"
        operator = _with_int8_cache(*operators[name])
        runners[f"{name}, int8 cache"] = _runner(case, threads, name, *operator, False)
    return runners


def _by_token(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def _prefill(case: Attention) -> Operators:
    _, heads, kv_heads, queries, keys, _ = case.shape
    data, causal = case.operands(), int(case.causal)
    q, k, v = data.q, data.k, data.v
    mask = None if data.mask is None else data.mask.repeat(queries, 2)
    lengths = case.lengths().astype(np.int32)
    operators: Operators = {"Attention": ([q, k, v, mask], {"is_causal": causal})}
    if heads == kv_heads:
        operators["MultiHeadAttention"] = (
            [_by_token(q), k, v, None, lengths if case.padded else None],
            {"num_heads": heads, "unidirectional": causal},
        )
    if causal:
        operators["GroupQueryAttention"] = (
            [*map(_by_token, (q, k, v)), None, None, lengths - 1, np.array(keys, np.int32)],
            {"num_heads": heads, "kv_num_heads": kv_heads},
        )
    return operators


def _decoding(case: Attention) -> Operators:
    """Two take a head group as query rows, and the third appends to its cache in place."""
    batch, heads, kv_heads, queries, keys, width = case.shape
    data = case.folded()
    q, k, v = data.q, data.k, data.v
    bias = (
        None if data.mask is None else np.where(data.mask, 0, -np.inf).astype(q.dtype)[None, None]
    )
    new = q.reshape(batch, heads, queries, width), k[:, :, -queries:], v[:, :, -queries:]
    lengths = case.lengths().astype(np.int32) - 1, np.array(keys, np.int32)
    operators: Operators = {
        "GroupQueryAttention": (
            [*map(_by_token, new), k, v, *lengths],
            {"num_heads": heads, "kv_num_heads": kv_heads},
        ),
    }
    if case.step:
        return operators
    return operators | {
        "Attention": ([q, k, v, data.mask], {}),
        "MultiHeadAttention": ([_by_token(q), k, v, None, None, bias], {"num_heads": kv_heads}),
    }


def _with_int8_cache(inputs: list[Any], options: Any) -> tuple[list[Any], dict[str, Any]]:
    """GroupQueryAttention takes an int8 cache under float32 tokens, with a scale for K and V."""
    tokens = [x.astype(np.float32) for x in inputs[:3]]
    caches = [(x.astype(np.float32) / INT8_SCALE).astype(np.int8) for x in inputs[3:5]]
    scale = np.array([INT8_SCALE], np.float32)
    cache_format = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
    return (
        [*tokens, *caches, *inputs[5:], *[None] * 5, scale, scale],
        options | cache_format | {"kv_cache_bit_width": 8},
    )


def _runner(
    case: Attention, threads: int, op: str, inputs: list[Any], options: Any, widen: bool
) -> Callable[[], np.ndarray]:
    feeds = {f"x{n}": np.asarray(x, order="C") for n, x in enumerate(inputs) if x is not None}
    names = [f"x{n}" if f"x{n}" in feeds else "" for n in range(len(inputs))]
    out = np.empty_like(feeds["x0"])
    domain = "" if op == "Attention" else "com.microsoft"
    outputs = ["wide" if widen else "out"]
    if op == "GroupQueryAttention":
        outputs += ["keys", "values"]
    nodes = []
    if widen:
        narrow = [name for name, x in feeds.items() if x.dtype == out.dtype]
        nodes = [helper.make_node("Cast", [x], [x + "w"], to=TensorProto.FLOAT) for x in narrow]
        names = [x + "w" if x in narrow else x for x in names]
    nodes += [helper.make_node(op, names, outputs, domain=domain, **options)]
    if widen:
        nodes += [helper.make_node("Cast", ["wide"], ["out"], to=_code(out))]
    declared = [helper.make_tensor_value_info(name, _code(x), x.shape) for name, x in feeds.items()]
    results = {"out": out}
    if op == "GroupQueryAttention" and "x3" in feeds and not widen:
        results |= {"keys": feeds["x3"], "values": feeds["x4"]}
    returned = [helper.make_tensor_value_info(n, _code(x), x.shape) for n, x in results.items()]
    graph = helper.make_graph(nodes, op, declared, returned)
    model = helper.make_model(graph, opset_imports=_OPSETS, ir_version=10)

    @functools.cache
    def bound() -> tuple[Any, Any]:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 4
        # Idle threads that went on spinning would slow down the next contender.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), settings, ["CPUExecutionProvider"]
        )
        binding = session.io_binding()
        for name, x in feeds.items():
            binding.bind_input(name, "cpu", 0, _code(x), x.shape, x.ctypes.data)
        for name, x in results.items():
            binding.bind_output(name, "cpu", 0, _code(x), x.shape, x.ctypes.data)
        return session, binding

    batch, heads, _, queries, _, width = case.shape
    by_head = out.reshape(*out.shape[:2], -1, width).swapaxes(1, 2) if domain else out

    def run() -> np.ndarray:
        session, binding = bound()
        session.run_with_iobinding(binding)
        return by_head.reshape(batch, heads, queries, width)

    return run


def _code(array: np.ndarray) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))
