"""Writes the C headers that have to agree with Python's tables."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence

from tvm_attn import parameters
from tvm_attn.native import FOLDER, cuda_api
from tvm_attn.parameters import (
    ARGUMENTS,
    COMMON_PARAMETERS,
    CUDA_PARAMETERS,
    FFI_TYPES,
    PARAMETERS,
    TYPE_CODES,
    Argument,
    Parameter,
    dlpack_type,
)
from tvm_attn.runtime.cpu import TILE_REQUEST
from tvm_attn.runtime.model import container
from tvm_attn.spec import INT4, INT4_GROUPS, INT4_MULTIPLE, MAX_HEAD_DIM, TARGETS, KernelSpec
from tvm_attn.tiers import TIERS, needed_flags

# The entry fills these structs. One that begins with another's arguments has that as a member.
_STRUCTS = {
    "Forward": ARGUMENTS["attention"],
    "BackwardParameters": ARGUMENTS["attention_backward"],
    "QuantizedParameters": ARGUMENTS["quantized_attention"],
    "Cache": parameters.CACHE_ARGUMENTS,
    "Decode": ARGUMENTS["decode"],
    "PagedParameters": ARGUMENTS["paged_attention"],
    "WriteParameters": ARGUMENTS["write_cache"],
    "RotaryParameters": ARGUMENTS["rotary"],
    "CopyParameters": ARGUMENTS["copy"],
    "UploadParameters": ARGUMENTS["upload"],
}
_C_TYPES = {"pointer": "const char *", "int64": "int64_t ", "float64": "double "}
_SHARED_NUMBERS = ("SERIAL_WORK", "FEWEST_ROWS", "FEWEST_DECODE_ROWS", "ALIGNMENT", "COPY_AXES")


def entry() -> str:
    """Returns the "parameters.h" of the entry: constants, dtypes, operators and their structs."""
    constants = {
        "ENTRY_SYMBOL": json.dumps(parameters.ENTRY_SYMBOL),
        "SCRATCH_SYMBOL": json.dumps(parameters.SCRATCH_SYMBOL),
        "UNBOUNDED": f"INT64_C({parameters.UNBOUNDED})",
        "MAX_HEAD_DIM": MAX_HEAD_DIM,
        "INT4_GROUPS": INT4_GROUPS,
        "INT4_MULTIPLE": INT4_MULTIPLE,
        **{name: getattr(parameters, name) for name in _SHARED_NUMBERS},
    }
    dtypes = (_braces([*dlpack_type(dtype), 1]) for dtype in TYPE_CODES)
    operators = (
        _braces([json.dumps(op), _types(own), len(COMMON_PARAMETERS) + len(own)])
        for op, own in PARAMETERS.items()
    )
    return "".join(
        [
            defines(constants),
            _enum("TYPE", TYPE_CODES),
            _enum("OP", PARAMETERS),
            f"static const DLDataType DTYPES[] = {_braces(dtypes)};\n",
            "static const struct { const char *name; const int32_t *types; int count; }\n",
            f"OPERATORS[] = {_braces(operators)};\n",
            f"static const int32_t CUDA_TYPES[] = {{{ffi_types(CUDA_PARAMETERS)}}};\n",
            *map(_struct, _STRUCTS),
        ]
    )


def targets() -> str:
    """Returns the "targets.h" of a bundle's module, with the tiers and the marks of a model."""
    constants = {
        "TIER_COUNT": len(TIERS),
        "TILE_REQUEST": ", ".join(map(str, TILE_REQUEST)),
        "MODEL_FORMAT": container.FORMAT,
        "MODEL_MAGIC": json.dumps(container.MAGIC.rstrip(b"\0").decode()),
        "INDEX_MAGIC": json.dumps(container.INDEX_MAGIC.decode()),
    }
    flags = (json.dumps(" ".join(needed_flags(tier))) for tier in TIERS)
    return (
        defines(constants)
        + _enum("TARGET", TARGETS)
        + f"static const char *const TARGETS[] = {_braces(map(json.dumps, TARGETS))};\n"
        + f"static const char *const TIER_FLAGS[] = {_braces(flags)};\n"
    )


def kernel_table(kernels: Iterable[tuple[KernelSpec, str, bytes]]) -> str:
    """Returns the "kernels.h" of a bundle's module, from each kernel's spec, file name and code."""
    rows = []
    for spec, file, code in sorted(kernels, key=lambda x: -TARGETS.index(x[0].target)):
        if spec.score_mod or spec.mask_mod:  # Only Python can trace a mod.
            continue
        mask = TYPE_CODES[spec.mask] if spec.mask else "ABSENT"
        fields = [f"OP_{spec.op.upper()}", _code_of(spec.dtype), spec.head_dim, spec.value_dim]
        fields += [mask, int(spec.softcap), int(spec.dropout), int(spec.mixed)]
        fields.append(_code_of(spec.value_dtype) + 1 if spec.value_dtype else 0)
        target = TARGETS.index(spec.target)
        rows.append([_braces(fields), target, json.dumps(file), len(code), zlib.adler32(code)])
    return f"static const Listed LISTED[] = {_braces([*map(_braces, rows), '{{0}}'])};\n"


def _code_of(dtype: str) -> int:
    return TYPE_CODES["uint8" if dtype == INT4 else dtype]


def cuda_driver() -> str:
    """Returns the driver's declarations, and the constants of CUDA's calling convention."""
    functions = (f"F({name}, {types})" for name, types in cuda_api.FUNCTIONS.items())
    constants = {
        "CUDA_LIBRARY": f'"{cuda_api.LIBRARY}"',
        "CUDA_FUNCTIONS(F)": " \\\n  ".join(functions),
        "POOL_PROPERTY_WORDS": cuda_api.POOL_PROPERTY_WORDS,
        "OLD_DRIVER": f'"{cuda_api.OLD_DRIVER}"',
        "IS_LOADING_ERROR(x)": f"({' || '.join(f'x == {x:d}' for x in cuda_api.LOADING_ERRORS)})",
        "POOL_KEPT_BYTES": cuda_api.POOL_KEPT_BYTES,
        **{f"CU_{name}": int(value) for name, value in cuda_api.Cu.__members__.items()},
        **{f"ARGUMENT_{name.upper()}": n for n, (name, _) in enumerate(CUDA_PARAMETERS)},
        "CUDA_COMMON": len(CUDA_PARAMETERS),
        "WORKERS_PER_MULTIPROCESSOR": parameters.WORKERS_PER_MULTIPROCESSOR,
        "HEADER_BYTES": parameters.HEADER_BYTES,
        "MOST_PASSED": parameters.MOST_PASSED,
    }
    template = (FOLDER / "cuda_driver.h.in").read_text()
    return template.replace("// GENERATED\n", defines(constants))


def defines(constants: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in constants.items())


def ffi_types(listed: Iterable[Parameter]) -> str:
    """Returns tvm-ffi's codes for these parameters, with commas between them."""
    return ",".join(str(FFI_TYPES[kind]) for _, kind in listed)


def _types(own: Sequence[Parameter]) -> str:
    return f"(const int32_t[]){{{ffi_types((*COMMON_PARAMETERS, *own))}}}"


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _enum(prefix: str, names: Iterable[str]) -> str:
    members = (f"{prefix}_{name}".upper().replace("-", "_") for name in (*names, "count"))
    return f"enum {_braces(members)};\n"


def _struct(name: str) -> str:
    arguments = _STRUCTS[name]
    starts = [x for x, own in _STRUCTS.items() if x != name and arguments[: len(own)] == own]
    members = []
    if starts:
        members.append(f"{starts[-1]} {starts[-1].lower()}")
        arguments = arguments[len(_STRUCTS[starts[-1]]) :]
    members += map(_member, arguments)
    return "typedef struct {\n" + "".join(f"  {x};\n" for x in members) + f"}} {name};\n"


def _member(argument: Argument) -> str:
    """A tensor, or a list of strides, is an array of words."""
    if len(argument.parameters) > 1:
        return f"int64_t {argument.name}[{len(argument.parameters)}]"
    return _C_TYPES[argument.parameters[0].kind] + argument.name
