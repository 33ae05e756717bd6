"""The TensorIR functions that TVM's paged cache calls. They carry the kernels' code with them.

A cache is built inside a function, from where it cannot attach a library to the module.
"""

from __future__ import annotations

import hashlib
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import NamedTuple

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_attn.kernels.tir import ir
from tvm_attn.native import header
from tvm_attn.parameters import TYPE_CODES
from tvm_attn.relax import native
from tvm_attn.runtime.cpu import Target
from tvm_attn.spec import KernelSpec

_FOLDER = Path(__file__).parent
# The library's function takes these, and then `causal`, `window` and `sm_scale`.
_TENSORS = """
    q q_indptr out lse k v kv_indptr pages page_indptr page_values length_info
    tree_indptr tree_order
"""
_SCALARS = dict.fromkeys(("causal", "rotary_mode"), "int64")
_SCALARS |= dict.fromkeys(("rope_scale", "rope_theta", "sm_scale"), "float64")
_WARNING = (
    "tvm-attn: this cache keeps TVM's scalar attention; "
    "use RopeMode.NORMAL without support_sliding_window"
)


class Library(NamedTuple):
    name: str
    llvm: str  # It defines a function of that name, which calls `attention.c`.


def build(dtype: str, head_dim: int, target: Target) -> Library:
    plain = KernelSpec("paged_attention", dtype, head_dim, head_dim, target.tier)
    paged = replace(plain, modelled=target.modelled).on_lowest_tier()
    masked = replace(paged, op="decode", mask="bool")
    constants = {"TYPE": TYPE_CODES[dtype], "HEAD_DIM": head_dim}
    files = {
        "cache.h": header.defines(constants).encode(),
        "paged_builds": native.builds(paged),
        "masked_builds": native.builds(masked),
    }
    source = _FOLDER / "attention.c"
    digest = hashlib.sha256(b"".join([source.read_bytes(), *files.values()]))
    name = f"tvm_attn_paged_{digest.hexdigest()[:16]}"
    code = native.build(source, "-s", "-fvisibility=hidden", f"-Wl,-soname,{name}", files=files)
    pointers = [f"ptr %{x}" for x in _TENSORS.split()]
    llvm = Template((_FOLDER / "loader.ll").read_text()).substitute(
        name=name,
        name_size=len(name) + 1,
        code="\\" + code.hex("\\"),
        size=len(code),
        warning=_WARNING,
        warning_size=len(_WARNING) + 1,
        parameters=", ".join([*pointers, "i64 %causal", "i64 %window", "double %sm_scale"]),
    )
    return Library(name, llvm)


def attention(
    library: Library, parameters: str, window: int, own: str, has_code: bool
) -> tirx.PrimFunc:
    """Returns a function with these parameters. One function of a module has to have the code.

    It leaves keys that are not rotated yet to TVM's function with the symbol `own`.
    """
    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        T.func_attr({"tirx.is_scheduled": True})
        given = {
            name: T.arg(name, tirx.Var(name, _SCALARS[name]) if name in _SCALARS else T.handle())
            for name in parameters.split()
        }
        null = tirx.reinterpret(T.handle().ty, tirx.const(0, "uint64"))
        arguments = [given.get(name, null) for name in _TENSORS.split()]
        arguments += [given.get("causal", ir.index(0)), ir.index(window), given["sm_scale"]]
        with T.attr(0, "pragma_import_llvm", library.llvm) if has_code else nullcontext():
            with ir.when(given["rotary_mode"] != 0):
                T.evaluate(tirx.call_extern("int32", f"{library.name}_warn"))
                T.evaluate(tirx.call_cpacked(own, *given.values()))
            status = tirx.call_extern("int32", library.name, *arguments)
            with ir.when(given["rotary_mode"].equal(0)), ir.when(status != 0):
                T.evaluate(tirx.tvm_throw_last_error())
    return builder.get()
