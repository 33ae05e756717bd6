"""The C API through ctypes, and a good call of each function. It imports neither torch nor TVM."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

from tests.support import D, normal, offsets, operands
from tvm_attn.parameters import dlpack_type

NONE, BOOL, INT, FLOAT, TEXT, TENSOR, STREAM = range(7)
ERRORS = [None, TypeError, ValueError, MemoryError, RuntimeError]


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Option(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("kind", c_int32),
        ("integer", c_int64),
        ("real", c_double),
        ("pointer", c_void_p),
    )


def words(values):
    return (c_int64 * len(values))(*values)


def describe(array):
    if not isinstance(array, np.ndarray):
        return array
    strides = [x // array.itemsize for x in array.strides]
    kind = *dlpack_type(array.dtype.name), 1
    tensor = Tensor(array.ctypes.data, 1, 0, array.ndim, *kind, words(array.shape), words(strides))
    tensor.array = array
    return tensor


def option(name, value):
    if isinstance(value, Option):
        return value
    value = describe(value)
    made = Option(name.encode())
    if isinstance(value, Tensor | str):
        made.held = (
            value if isinstance(value, Tensor) else ctypes.create_string_buffer(value.encode())
        )
        made.kind, made.pointer = TEXT + isinstance(value, Tensor), ctypes.addressof(made.held)
    elif isinstance(value, float):
        made.kind, made.real = FLOAT, value
    elif value is not None:
        made.kind, made.integer = BOOL if isinstance(value, bool) else INT, value
    return made


class Library:
    def __init__(self, folder):
        self.code = ctypes.CDLL(f"{folder}/tvm_attn.so")
        self.code.tvm_attn_last_error.restype = c_char_p

    def check(self, status):
        if status:
            raise ERRORS[status](self.code.tvm_attn_last_error().decode(errors="replace"))

    def call(self, function, tensors, options):
        described = [*map(describe, tensors)]
        listed = [option(*pair) for pair in options.items()]
        pointers = (x and ctypes.byref(x) for x in described)
        array = (Option * len(listed))(*listed)
        self.check(self.code[f"tvm_attn_{function}"](*pointers, array, c_size_t(len(listed))))


QUANTS = {
    "q": (0.03, 128),
    "k": (0.03, 120),
    "v": (0.03, 130),
    "p": (1 / 255, 0),
    "out": (0.01, 128),
}


def good_calls():
    """Each function's tensors and options, and the tensors that it writes."""
    q, k, v = operands(L=5, S=8)
    out, lse = np.zeros_like(q), np.zeros(q.shape[:3], "f4")
    rows, ends, lengths = normal((7, 4, D)), offsets([3, 4]), np.array([8, 6])
    packed, pairs = np.zeros_like(rows), normal((2, 7, 2, D))
    table, gradients = np.array([[1], [0]]), [np.zeros_like(x) for x in (q, k, v)]
    levels = [np.clip(x * 30 + 128, 0, 255).astype("uint8") for x in (q, k, v, out)]
    quants = {f"{x}_scale": scale for x, (scale, _) in QUANTS.items()}
    quants |= {f"{x}_zero_point": zero for x, (_, zero) in QUANTS.items()}
    scores = {"scale": 0.2, "sinks": normal((4,))}
    band = {"causal": True, "window_left": 3}
    masked = {"mask": normal((5, 8)) > -1, "align": "bottom_right", **band, **scores}
    return {
        "attention": ([q, k, v, out], masked | {"lse": lse, "layout": "bhld"}, [out, lse]),
        "varlen_attention": ([rows, *pairs, ends, ends, packed], band | scores, [packed]),
        "attention_backward": ([q + 1, q, k, v, q - 1, lse + 1, *gradients], scores, gradients),
        "quantized_attention": (levels, quants, levels[3:]),
        "decode": ([q, k, v, lengths, out], band | scores | {"page_table": table}, [out]),
        "paged_attention": ([rows, k, v, ends, lengths, table, packed], band | scores, [packed]),
        "write_cache": ([*pairs, k, v], {"slots": np.arange(7) * 2}, [k, v]),
    }
