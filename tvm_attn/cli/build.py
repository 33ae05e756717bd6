"""Precompile kernels into a folder, which then runs with no compiler."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path

from rich.console import Console

import tvm_attn
from tvm_attn.cli import common
from tvm_attn.cli.common import Report
from tvm_attn.compiler import bundling, catalog, wheel
from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime import recording
from tvm_attn.runtime.cpu import current_target
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.spec import CUDA_TARGETS, TARGETS, KernelSpec, on_x86
from tvm_attn.tiers import TIERS

_DTYPES = ("float32", "bfloat16", "float16", "int8")
_HEAD_DIMS = (64, 128)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "host (the default), a tier, x86 for every tier, cuda-sm80 or cuda-sm90"
    parser.add_argument("--target", default="host", choices=["host", "x86", *TARGETS], help=about)
    common.add_kernel_filters(parser, ", ".join(_DTYPES), "64 and 128")
    about = "one kernel, as the error for a missing one prints it"
    parser.add_argument("--spec", action="append", default=[], metavar="JSON", help=about)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a bundle there is added to"
    )
    about = "only what a compiled model needs: the C library, and with --wheel the runtime"
    parser.add_argument("--no-kernels", action="store_true", help=about)
    parser.add_argument("--wheel", action="store_true", help="also pack it with the runtime")
    parser.add_argument("--jobs", type=common.integer(1), help="default: one for each thread")


def run(options: argparse.Namespace) -> Report:
    tiers = {"host": [current_target().tier], "x86": list(TIERS)}.get(options.target)
    tiers = tiers or [options.target]
    if options.target not in CUDA_TARGETS and tiers != ["generic"] and not on_x86():
        raise ValueError(f"--target: got {options.target}, expected generic, as this is no x86")
    specs = _all_specs(options, tiers)
    version = tvm_attn.__version__
    jobs = options.jobs or get_num_threads()
    with common.progress(len(specs)) as announce:
        bundle = bundling.write(options.output, specs, version, jobs, announce)
    return {
        "bundle": str(bundle.folder),
        "tiers": bundle.tiers(),
        "built": [spec.name for spec in specs],
        "kernels": len(bundle.entries),
        "bytes": sum(entry.size for entry in bundle.entries.values()),
        "wheel": str(wheel.write(bundle, version)) if options.wheel else None,
    }


def _all_specs(options: argparse.Namespace, tiers: list[str]) -> list[KernelSpec]:
    if options.no_kernels:
        if options.op or options.dtype or options.head_dim or options.recorded or options.spec:
            raise ValueError("--no-kernels: got it beside flags that choose kernels")
        return []
    chosen = (spec for tier in tiers for spec in _specs(options, tier))
    specs = dict.fromkeys(one for spec in chosen for one in spec.with_fallback())
    if not specs or (not options.spec and {spec.op for spec in specs} == {"copy", "upload"}):
        raise ValueError("--op and --dtype: these functions have no kernel in these dtypes")
    return list(specs)


def _specs(options: argparse.Namespace, tier: str) -> list[KernelSpec]:
    named = [spec for path in options.recorded or () for spec in recording.read(path)]
    named += map(_parse, options.spec)
    for spec in named:
        if spec.op not in PARAMETERS:
            raise ValueError(f"got the kernel {spec.op!r}, which this release does not have")
    specs = list(named)
    if not named or options.op or options.dtype or options.head_dim:
        chosen = options.op or catalog.FUNCTIONS, options.dtype or _DTYPES
        for function, dtype, size in itertools.product(*chosen, options.head_dim or _HEAD_DIMS):
            specs += catalog.common_specs(function, dtype, size, tier)
    return catalog.for_target(specs, tier)


def _parse(text: str) -> KernelSpec:
    try:
        return KernelSpec.from_json({"target": "generic"} | json.loads(text))
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"--spec: got {text!r}, which names no kernel ({error})") from None


def show(report: Report, console: Console) -> None:
    holds = f"{report['kernels']} kernels for {', '.join(report['tiers']) or 'any target'}"
    size = f"{report['bytes'] / 2**20:.1f} MiB"
    console.print(
        f"Built {len(report['built'])}. {report['bundle']} holds {holds}, in {size}", soft_wrap=True
    )
    if report["wheel"]:
        console.print(f"The wheel is {report['wheel']}", soft_wrap=True)
