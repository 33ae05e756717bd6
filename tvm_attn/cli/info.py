"""Show the CPU tier, GPUs, threads, cached kernels and the tuning records that apply."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console

import tvm_attn
from tvm_attn.cli import common
from tvm_attn.cli.common import Report
from tvm_attn.compiler import cache, folders, records
from tvm_attn.ops.lookup import bundles
from tvm_attn.runtime import driver
from tvm_attn.runtime.cpu import supported_tiers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> Report:
    report = {"version": tvm_attn.__version__, **common.machine()}
    gpus = _gpus()
    targets = dict.fromkeys([report["tier"], *(gpu.target.tier for gpu in gpus)])
    return report | {
        "supported_tiers": supported_tiers(),
        "gpus": [gpu.name for gpu in gpus],
        "gpu_targets": [gpu.target.tier for gpu in gpus],
        "cache": str(folders.cache_folder()),
        "kernels": cache.stored_kernels(),
        "bundles": [
            {
                "folder": str(one.folder),
                "tiers": one.tiers(),
                "kernels": len(one.entries),
                "missed_fixes": one.missed_fixes(),
            }
            for one in bundles()
        ],
        "records": [
            {
                "kernel": record.kernel,
                "source": "shipped" if folders.SHIPPED_LOGS in record.path.parents else "user",
                "cpu": record.cpu,
                "decisions": dataclasses.asdict(record.decisions),
            }
            for target in targets
            for _, record in sorted(records.in_use(target).items())
        ],
    }


def _gpus() -> list[driver.Gpu]:
    found: list[driver.Gpu] = []
    with suppress(RuntimeError, ValueError):  # no driver, no further GPU, or one that is too old
        for index in range(driver.count_gpus()):
            found.append(driver.gpu(index))
    return found


def _describe_bundle(bundle: Report) -> Iterator[str]:
    yield f"{bundle['folder']} ({bundle['kernels']} kernels for {', '.join(bundle['tiers'])})"
    if bundle["missed_fixes"]:
        yield "  It predates these fixes, which `tvm-attn build` into its folder brings:"
        yield from (f"  - {fix}" for fix in bundle["missed_fixes"])


def show(report: Report, console: Console) -> None:
    gpus = ", ".join(map("{} ({})".format, report["gpus"], report["gpu_targets"]))
    bundle_lines = [line for one in report["bundles"] for line in _describe_bundle(one)]
    facts = {
        "tvm-attn": report["version"],
        "CPU": report["cpu"],
        "Tier": f"{report['tier']} (this CPU runs {', '.join(report['supported_tiers'])})",
        "Threads": report["threads"],
        "GPU": gpus or "none",
        "Cache": report["cache"],
        "Bundles": f"\n{'':10}".join(bundle_lines) or "none",
        "Kernels": f"\n{'':10}".join(report["kernels"]) or "none yet; each compiles on first use",
    }
    for name, fact in facts.items():
        console.print(f"{name:10}{fact}", soft_wrap=True)
    rows = [(one["kernel"], one["source"], one["cpu"]) for one in report["records"]]
    if rows:
        title = "\nTuning records in use; other kernels take the defaults"
        console.print(common.table(title, ("kernel", "source", "measured on"), rows))
    else:
        console.print("No tuning record applies to this tier; `tvm-attn tune` makes some.")
