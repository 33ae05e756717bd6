"""A bundle's C header: its files' names, and a struct for each operator's parameters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from tvm_attn import parameters
from tvm_attn.parameters import COMMON_PARAMETERS, PARAMETERS
from tvm_attn.runtime.bundle import Entry
from tvm_attn.runtime.library import FFI_TYPES
from tvm_attn.spec import KernelSpec

NAME = "tvm_attn.h"
_C_TYPES = {"pointer": "const void *", "int64": "int64_t ", "float64": "double "}


def text(launcher: Entry, entries: Mapping[KernelSpec, Entry]) -> str:
    constants: dict[str, object] = {
        "ENTRY": f'"{parameters.ENTRY_SYMBOL}"',
        "SCRATCH": f'"{parameters.SCRATCH_SYMBOL}"',
        "COMMON_PARAMETERS": len(COMMON_PARAMETERS),
        "MOST_PARAMETERS": max(map(len, PARAMETERS.values())),
        "UNBOUNDED": f"INT64_C({parameters.UNBOUNDED})",
        **{f"TYPE_{dtype}": code for dtype, code in parameters.TYPE_CODES.items()},
        "LAUNCHER": f'"{launcher.file}"',
        **{re.sub(r"\W", "_", spec.name): f'"{entry.file}"' for spec, entry in entries.items()},
    }
    lines = [f"#define TVM_ATTN_{name.upper()} {value}" for name, value in constants.items()]
    for op in sorted({spec.op for spec in entries}):
        fields = [f"  {_C_TYPES[kind]}{name};" for name, kind in PARAMETERS[op]]
        types = ",".join(str(FFI_TYPES[kind]) for _, kind in (*COMMON_PARAMETERS, *PARAMETERS[op]))
        lines += ["", "typedef struct {", *fields, f"}} tvm_attn_{op};"]
        lines += [f"static const int32_t tvm_attn_{op}_types[] = {{{types}}};"]
    return Path(__file__).with_suffix(".h").read_text().replace("// GENERATED", "\n".join(lines))
