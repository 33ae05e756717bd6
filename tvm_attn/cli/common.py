"""Argument types, tables and progress for all subcommands."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from tvm_attn.compiler.catalog import FUNCTIONS
from tvm_attn.runtime.cpu import cpu_name, permitted_tier
from tvm_attn.runtime.threads import get_num_threads
from tvm_attn.spec import CUDA_TARGETS, FLOAT_DTYPES, MAX_HEAD_DIM, SCALED_DTYPES

Report = dict[str, Any]
_SHORT_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "f64": "float64"}
_SHORT_DTYPES |= {"u8": "uint8"}


def integer(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < low or (high and int(text) > high):
            expected = f"from {low} to {high}" if high else f"of {low} or more"
            raise argparse.ArgumentTypeError(f"got {text!r}, expected an integer {expected}")
        return int(text)

    return parse


def add_list(parser: argparse.ArgumentParser, flag: str, about: str, **options: Any) -> None:
    """Adds a flag that takes several values, and may be repeated."""
    parser.add_argument(flag, nargs="+", action="extend", help=about, **options)


def add_dtypes(parser: argparse.ArgumentParser, choices: Sequence[str], about: str) -> None:
    add_list(parser, "--dtype", about, type=lambda x: _SHORT_DTYPES.get(x, x), choices=choices)


def add_kernel_filters(parser: argparse.ArgumentParser, dtypes: str, head_dims: str) -> None:
    """Adds the flags that choose kernels. `dtypes` and `head_dims` describe their defaults."""
    about = "as the functions are named; default: all"
    add_list(parser, "--op", about, choices=list(FUNCTIONS), metavar="FUNCTION")
    add_dtypes(parser, (*FLOAT_DTYPES, *SCALED_DTYPES, "uint8"), f"of K and V; default: {dtypes}")
    sizes = integer(1, MAX_HEAD_DIM)
    add_list(parser, "--head-dim", f"default: {head_dims}", type=sizes, metavar="D")
    about = "the kernels of a run with TVM_ATTN_RECORD=FILE"
    add_list(parser, "--from", about, type=Path, dest="recorded", metavar="FILE")


def machine() -> Report:
    return {"cpu": cpu_name(), "tier": permitted_tier(), "threads": get_num_threads()}


def describe_machine(report: Report) -> str:
    if report["tier"] in CUDA_TARGETS:
        return f"{report['cpu']}, {report['tier']}"
    return f"{report['cpu']}, tier {report['tier']}, {report['threads']} threads"


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for column in columns:
        result.add_column(column, overflow="fold")
    for row in rows:
        result.add_row(*("" if cell is None else str(cell) for cell in row))
    return result


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with a label as each item starts.

    A terminal gets a progress bar, and a log gets a line for each new label.
    """
    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    # A thread that refreshes the bar would disturb the measurements.
    bar = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=total)
    done = 0
    last = ""

    def announce(label: str) -> None:
        nonlocal done, last
        bar.update(task, completed=done, description=label, refresh=True)
        if not console.is_terminal and label != last:
            print(f"[{done}/{total or '?'}] {label}", file=sys.stderr, flush=True)
        done = done + 1
        last = label

    with bar:
        yield announce
