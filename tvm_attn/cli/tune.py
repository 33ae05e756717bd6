"""Search for the fastest schedules on this machine or another, and record them."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from tvm_attn.cli import common
from tvm_attn.cli.common import Report
from tvm_attn.compiler import catalog, folders, nvcc, records
from tvm_attn.runtime import recording
from tvm_attn.runtime.cpu import require_tier
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.x86.space import FEW_ROW_STRIP, MOST_FEW_ROWS
from tvm_attn.spec import CUDA_TARGETS, INT4, INT4_MULTIPLE, KernelSpec
from tvm_attn.tiers import TIERS
from tvm_attn.tuning.budget import Budget, OutOfTime
from tvm_attn.tuning.machines import LocalMachine
from tvm_attn.tuning.trials import GpuMachine, Machine

if TYPE_CHECKING:  # The tuner imports TVM, which the other subcommands do not wait for.
    from tvm_attn.tuning.tuner import Outcome

_TRIALS = 32
_START_AND_EXIT = 1.5  # Python takes about so many seconds of --minutes, before and after `run`.
_MOST_SHAPES = 4
# A shape with so few rows for a KV head tunes `decode`. The few-row loop's own limit lies between
# 4 and 32 rows, and depends on the tier and on the decisions that are being tuned.
_FEW_ROWS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="host",
        help="host (the default), a tier that it runs, cuda-sm80 or cuda-sm90",
    )
    common.add_kernel_filters(parser, "float32", "64")
    about = "time these in place of the built-in shapes; add ,causal for that"
    common.add_list(parser, "--shape", about, type=_shape, metavar="B,H,Hkv,L,S")
    about = f"for each kernel; default: {_TRIALS}, or with --minutes as many as fit"
    parser.add_argument("--trials", type=common.integer(1), help=about)
    parser.add_argument("--minutes", type=_minutes, help="the most that the command may take")
    about = "rank candidates with XGBoost (the default), or draw them at random"
    parser.add_argument("--search", choices=("xgboost", "random"), default="xgboost", help=about)
    about = "default: tuning_logs in the cache, where calls find them"
    parser.add_argument("--log-dir", type=Path, help=about)
    parser.add_argument("--seed", type=common.integer(0, 2**30), default=0, help="of the search")
    about = "measure on a server with this key, from TVM's RPC tracker"
    elsewhere = parser.add_mutually_exclusive_group()
    elsewhere.add_argument("--rpc", type=_tracker, metavar="HOST:PORT:KEY", help=about)
    about = "only build candidates for a GPU; `python -m tvm_attn.measure DIR` times them there"
    elsewhere.add_argument("--export", type=Path, metavar="DIR", help=about)
    about = "record the times that came back"
    elsewhere.add_argument("--import", type=Path, dest="measured", metavar="DIR", help=about)


def _shape(text: str) -> Shape:
    parts = text.removesuffix(",causal").split(",")
    sizes = [common.integer(1)(x) for x in parts] if len(parts) == 5 else []
    if not sizes or sizes[1] % sizes[2]:
        expected = "B,H,Hkv,L,S or B,H,Hkv,L,S,causal, where Hkv divides H"
        raise argparse.ArgumentTypeError(f"got {text!r}, expected {expected}")
    batch, heads, kv_heads, queries, keys = sizes
    return Shape(batch, heads, kv_heads, queries, keys, causal=text.endswith(",causal"))


def _minutes(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"got {text!r}, expected a positive number")


def _tracker(text: str) -> tuple[str, int, str]:
    if len(parts := text.split(":", 2)) != 3 or not all(parts):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected HOST:PORT:KEY")
    return parts[0], common.integer(1, 65535)(parts[1]), parts[2]


def run(options: argparse.Namespace) -> Report:
    end = time.monotonic() + 60 * (options.minutes or math.inf) - _START_AND_EXIT
    logs = options.log_dir or folders.user_logs()
    if logs.exists() and not logs.is_dir():
        raise ValueError(f"--log-dir: got the file {logs}, expected a folder")
    if options.export or options.measured:
        return _export(options, logs) if options.export else _import(options.measured, logs)
    machine, tier = _machine_and_tier(options)
    work = _work(options, tier)
    work = {spec: work[spec] for spec in _still_to_do(list(work), logs, machine.cpu)}
    trials = options.trials or (None if options.minutes else _TRIALS)
    kernels = []
    with common.progress(trials and len(work) * (trials + 2)) as announce, suppress(OutOfTime):
        announce("loading TVM and MetaSchedule")
        with _without_torch():
            from tvm_attn.tuning.tuner import tune

        for done, (spec, shapes) in enumerate(work.items()):
            budget = Budget(trials, (end - time.monotonic()) / (len(work) - done), end)
            budget.check()
            report = functools.partial(_announce_for, spec, announce)
            report("compiling")
            is_random = options.search == "random"
            outcome = tune(spec, budget, logs, machine, shapes, options.seed, is_random, report)
            report(f"speed-up {outcome.seconds_before / outcome.seconds_after:.2f}")
            kernels.append(_row(spec, outcome))
    about = {"cpu": machine.cpu, "tier": tier, "threads": machine.threads, "log_dir": str(logs)}
    left = [records.kernel_key(spec) for spec in list(work)[len(kernels) :]]
    return about | {"kernels": kernels, "out_of_time": left}


def _announce_for(spec: KernelSpec, announce: Callable[[str], None], news: str) -> None:
    announce(f"{records.kernel_key(spec)}: {news}")


@contextmanager
def _without_torch() -> Iterator[None]:
    """TVM imports PyTorch if it can, which would take seconds of a short budget."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]


def _row(spec: KernelSpec, outcome: Outcome) -> Report:
    return {"kernel": records.kernel_key(spec), "tier": spec.target} | dataclasses.asdict(outcome)


def _export(options: argparse.Namespace, logs: Path) -> Report:
    if options.target not in CUDA_TARGETS:
        raise ValueError(
            f"--target: got {options.target}, expected {' or '.join(CUDA_TARGETS)} with --export"
        )
    if options.minutes:
        raise ValueError("--minutes: expected --trials with --export, which times nothing")
    work = _work(options, options.target)
    trials = options.trials or _TRIALS
    nvcc.command()
    from tvm_attn.tuning import exchange

    with common.progress(None) as announce:
        count = exchange.export(options.export, work, trials, logs, options.seed, announce)
    return {"exported": str(options.export), "candidates": count}


def _import(folder: Path, logs: Path) -> Report:
    from tvm_attn.tuning import exchange

    gpu, outcomes = exchange.import_times(folder, logs)
    about = {"cpu": gpu, "tier": next(iter(outcomes)).target, "threads": None, "log_dir": str(logs)}
    return about | {"kernels": [_row(*pair) for pair in outcomes.items()]}


def _machine_and_tier(options: argparse.Namespace) -> tuple[Machine, str]:
    if options.target in CUDA_TARGETS:
        advice = "for a GPU that is elsewhere, use --export"
        if options.rpc:
            raise ValueError(f"--rpc: got {options.target}, expected a CPU's tier; {advice}")
        try:
            return GpuMachine(options.target), options.target
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"--target: {error}; {advice}") from None
    if not options.rpc:
        local = LocalMachine()
        is_host = options.target == "host"
        return local, local.tier if is_host else require_tier(options.target, "--target")
    if options.target not in ("host", *TIERS):
        require_tier(options.target, "--target")
    from tvm_attn.tuning.remote import RemoteMachine

    remote = RemoteMachine(*options.rpc)
    tier = remote.tiers[-1] if options.target == "host" else options.target
    if tier not in remote.tiers:
        raise ValueError(f"--target: the server runs {', '.join(remote.tiers)}, and not {tier}")
    return remote, tier


def _work(options: argparse.Namespace, tier: str) -> dict[KernelSpec, list[Shape]]:
    """Returns each kernel to tune with its largest shapes. With none, it gets built-in ones."""
    calls = [item for path in options.recorded or () for item in recording.read(path).items()]
    if not calls or options.op or options.dtype or options.head_dim:
        functions = options.op or catalog.FUNCTIONS
        sizes = options.head_dim or [64]
        for size in sizes:
            if INT4 in (options.dtype or ()) and size % INT4_MULTIPLE:
                expected = f"a multiple of {INT4_MULTIPLE} with --dtype {INT4}"
                raise ValueError(f"--head-dim: got {size}, expected {expected}")
        for function, dtype, size in itertools.product(
            functions, options.dtype or ["float32"], sizes
        ):
            if spec := catalog.plain_spec(catalog.FUNCTIONS[function][0], dtype, size, tier):
                calls.append((spec, []))
    work: dict[KernelSpec, list[Shape]] = {}
    for spec, shapes in calls:
        spec = dataclasses.replace(spec, target=tier)
        if spec.is_cuda and spec.dtype == "float64":
            continue
        for shape in shapes:
            work.setdefault(spec.tuned_as()[-1 if _is_few(shape) else 0].plain(), []).append(shape)
        if not shapes:
            work.setdefault(spec.plain(), [])
        if any(map(_is_few, options.shape or ())):
            work.setdefault(spec.tuned_as()[-1].plain(), [])
    for spec, shapes in work.items():
        # Timed on the other kind of shape, a schedule would get slower at its own.
        shapes += [x for x in options.shape or () if _is_few(x) == (spec.family == "decode")]
        largest = sorted(set(shapes), key=lambda x: (-x.batch * x.heads * x.queries * x.keys, x))
        shapes[:] = [x for x in largest if 0 not in x.sizes][:_MOST_SHAPES]
        if spec.is_cached and not spec.is_cuda and shapes:
            shapes += _for_the_other_loop(shapes)
    if not work:
        raise ValueError("--dtype: these functions have no kernel to tune in these dtypes")
    return work


def _for_the_other_loop(shapes: list[Shape]) -> Iterator[Shape]:
    """Yields a shape for any decoding loop that none takes, lest noise pick its decisions."""
    one = shapes[0]._replace(batch=1)
    if not any(_is_few(x, FEW_ROW_STRIP) for x in shapes):
        yield shapes[0]._replace(heads=FEW_ROW_STRIP * one.kv_heads, queries=1)
    if all(_is_few(x, MOST_FEW_ROWS) for x in shapes):
        yield one._replace(heads=1, kv_heads=1, queries=2 * MOST_FEW_ROWS)


def _is_few(shape: Shape, rows: int = _FEW_ROWS) -> bool:
    return shape.queries * shape.heads <= rows * shape.kv_heads


def _still_to_do(specs: list[KernelSpec], logs: Path, cpu: str) -> list[KernelSpec]:
    """Returns the kernels to tune, without those that a stopped run had finished.

    Those with no winner from this CPU go first, and then those with the oldest, so that short runs
    reach all kernels in time.
    """
    last = {
        (tier, record.kernel): (line, record.is_winner)
        for tier in {spec.target for spec in specs}
        for line, record in enumerate(records.read(logs, tier))
        if record.cpu == cpu
    }
    found = [last.get((spec.target, records.kernel_key(spec)), (0, None)) for spec in specs]
    states = [has_ended for _, has_ended in found]
    stopped = states.index(False) if False in states else 0
    again = sorted((n for n in range(stopped, len(specs)) if states[n]), key=found.__getitem__)
    untuned = [n for n, has_ended in enumerate(states) if not has_ended]
    return [specs[n] for n in untuned + again]


def show(report: Report, console: Console) -> None:
    if folder := report.get("exported"):
        advice = f"Run `python -m tvm_attn.measure {folder}` on the GPU, then --import the folder"
        console.print(f"Built {report['candidates']} candidates. {advice}", soft_wrap=True)
        return
    rows = [
        (
            *(one[name] for name in ("kernel", "tier", "trials")),
            f"{one['seconds_before'] * 1e3:.2f}",
            f"{one['seconds_after'] * 1e3:.2f}",
            f"{one['seconds_before'] / one['seconds_after']:.2f}",
        )
        for one in report["kernels"]
    ]
    columns = "kernel", "tier", "trials", "before, ms", "after, ms", "speed-up"
    if rows:
        console.print(common.table(common.describe_machine(report), columns, rows))
    if left := report.get("out_of_time"):
        advice = "Run the command again to go on" if rows else "Give it more --minutes"
        console.print(f"The time ran out before {', '.join(left)}. {advice}", soft_wrap=True)
    if rows:
        console.print(f"The records are in {report['log_dir']}", soft_wrap=True)
