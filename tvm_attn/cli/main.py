"""Parses the command line and prints a subcommand's report, as tables or as JSON."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from rich.console import Console

import tvm_attn
from tvm_attn.cli import bench, build, compile, demo, info, rewrite, tune

_COMMANDS = {
    "info": info,
    "demo": demo,
    "bench": bench,
    "build": build,
    "tune": tune,
    "compile": compile,
    "rewrite": rewrite,
}
_INTERRUPTED = 130
_PIPED_WIDTH = 160


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tvm-attn", description=tvm_attn.__doc__)
    parser.add_argument("--version", action="version", version=tvm_attn.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        subparser.add_argument("--json", action="store_true", help="print the report as JSON")
        module.add_arguments(subparser)
    options = parser.parse_args(argv)
    command = _COMMANDS[options.command]
    try:
        report = command.run(options)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"tvm-attn {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        width = None if sys.stdout.isatty() else _PIPED_WIDTH
        command.show(report, Console(markup=False, highlight=False, width=width))
    return 0
