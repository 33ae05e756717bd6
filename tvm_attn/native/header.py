"""Writes the C headers that have to agree with Python's tables."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tvm_attn import parameters
from tvm_attn.native import FOLDER, cuda_api
from tvm_attn.parameters import COMMON_PARAMETERS, CUDA_PARAMETERS, FFI_TYPES, PARAMETERS
from tvm_attn.spec import KernelSpec

BUNDLE_HEADER = "tvm_attn.h"


def bundle(launcher_file: str, kernel_files: Mapping[KernelSpec, str]) -> str:
    """Returns a bundle's header, with its files' names and a struct for each operator."""
    constants = {
        "ENTRY": f'"{parameters.ENTRY_SYMBOL}"',
        "SCRATCH": f'"{parameters.SCRATCH_SYMBOL}"',
        "COMMON_PARAMETERS": len(COMMON_PARAMETERS),
        "MOST_PARAMETERS": max(map(len, PARAMETERS.values())),
        "UNBOUNDED": f"INT64_C({parameters.UNBOUNDED})",
        **{f"TYPE_{dtype}": code for dtype, code in parameters.TYPE_CODES.items()},
        "LAUNCHER": f'"{launcher_file}"',
        **{re.sub(r"\W", "_", spec.name): f'"{file}"' for spec, file in kernel_files.items()},
    }
    text = defines({f"TVM_ATTN_{name.upper()}": value for name, value in constants.items()})
    for op in sorted({spec.op for spec in kernel_files}):
        text += "\n" + _parameters(op, f"tvm_attn_{op}", f"tvm_attn_{op}_types", "const void *")
    return _filled("bundle.h", text)


def attend() -> str:
    """Returns the "parameters.h" of `attend.c`.

    The 8-bit kernel's parameters start with those of the float kernels, so one struct serves all.
    """
    constants = {
        "ENTRY_SYMBOL": f'"{parameters.ENTRY_SYMBOL}"',
        "SCRATCH_SYMBOL": f'"{parameters.SCRATCH_SYMBOL}"',
        "SERIAL_WORK": parameters.SERIAL_WORK,
        "FEWEST_ROWS": parameters.FEWEST_ROWS,
    }
    struct = _parameters("quantized_attention", "Parameters", "PARAMETER_TYPES", "const char *")
    return defines(constants) + struct


def cuda_driver() -> str:
    """Returns the driver's declarations, and the places of every CUDA kernel's first arguments."""
    functions = (f"F({name}, {types})" for name, types in cuda_api.FUNCTIONS.items())
    constants = {
        "CUDA_LIBRARY": f'"{cuda_api.LIBRARY}"',
        "CUDA_FUNCTIONS(F)": " \\\n  ".join(functions),
        "POOL_PROPERTY_WORDS": cuda_api.POOL_PROPERTY_WORDS,
        "POOL_KEPT_BYTES": cuda_api.POOL_KEPT_BYTES,
        **{f"CU_{name}": int(value) for name, value in cuda_api.Cu.__members__.items()},
        **{f"ARGUMENT_{name.upper()}": n for n, (name, _) in enumerate(CUDA_PARAMETERS)},
        "CUDA_COMMON": len(CUDA_PARAMETERS),
    }
    return _filled("cuda_driver.h", defines(constants))


def defines(constants: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in constants.items())


def _parameters(op: str, struct: str, table: str, pointer: str) -> str:
    """Declares a struct of the operator's own parameters, and a table of all its tvm-ffi types."""
    c_types = {"pointer": pointer, "int64": "int64_t ", "float64": "double "}
    fields = "".join(f"  {c_types[kind]}{name};\n" for name, kind in PARAMETERS[op])
    codes = ",".join(str(FFI_TYPES[kind]) for _, kind in (*COMMON_PARAMETERS, *PARAMETERS[op]))
    return (
        f"typedef struct {{\n{fields}}} {struct};\nstatic const int32_t {table}[] = {{{codes}}};\n"
    )


def _filled(template: str, text: str) -> str:
    return (FOLDER / template).read_text().replace("// GENERATED\n", text)
