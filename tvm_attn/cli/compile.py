"""Compile an ONNX model, with its weights, to one file."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

import tvm_attn.onnx
from tvm_attn.cli import common
from tvm_attn.cli.common import Report
from tvm_attn.tiers import TIERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx file, beside its external weights")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    about = "x86 holds every tier; default: host"
    parser.add_argument("--target", default="host", choices=["host", "x86", *TIERS], help=about)
    about = "let runs append to the KV cache in place; its tensors then have their tokens first"
    parser.add_argument("--keep-cache", action="store_true", help=about)


def run(options: argparse.Namespace) -> Report:
    try:
        report = tvm_attn.onnx.compile(
            options.model, options.output, target=options.target, keep_cache=options.keep_cache
        )
    except ImportError as error:
        raise RuntimeError(str(error)) from None
    return outcome(report, options.output, [options.output])


def outcome(report: tvm_attn.onnx.Report, output: Path, written: Iterable[Path]) -> Report:
    findings = {name: [x._asdict() for x in found] for name, found in vars(report).items()}
    return {"output": str(output), "bytes": sum(x.stat().st_size for x in written), **findings}


def show(report: Report, console: Console) -> None:
    rows = [(x["name"], kind, x["detail"]) for kind in ("fused", "left") for x in report[kind]]
    if rows:
        console.print(common.table("Attention", ["where", "outcome", "details"], rows))
    counts = f"{len(report['fused'])} attention layers fused, {len(report['left'])} left"
    console.print(f"Wrote {report['output']} ({report['bytes'] / 1e6:.1f} MB): {counts}")
