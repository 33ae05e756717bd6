"""Rewrite an ONNX model, so that stock ONNX Runtime runs its attention on these kernels."""

from __future__ import annotations

import argparse
from pathlib import Path

from rich.console import Console

import tvm_attn.onnx
from tvm_attn.cli import compile
from tvm_attn.cli.common import Report
from tvm_attn.tiers import TIERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx file, beside its external weights")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    about = "host (the default), a tier, or x86 for every tier"
    parser.add_argument("--target", default="host", choices=["host", "x86", *TIERS], help=about)


def run(options: argparse.Namespace) -> Report:
    try:
        report = tvm_attn.onnx.rewrite(options.model, options.output, options.target)
    except ImportError as error:
        raise RuntimeError(str(error)) from None
    written = [*options.output.glob("model.onnx*"), options.output / "tvm_attn_ort.so"]
    return compile.outcome(report, options.output, written)


def show(report: Report, console: Console) -> None:
    compile.show(report, console)
