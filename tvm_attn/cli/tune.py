"""Search for the fastest schedules on this machine, and record them."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pathlib import Path

from rich.console import Console

from tvm_attn.cli import common
from tvm_attn.cli.common import Report
from tvm_attn.compiler import folders, records
from tvm_attn.runtime.cpu import current_target, require_tier
from tvm_attn.spec import FLOAT_DTYPES, INTEGER_FAMILIES, MAX_HEAD_DIM, KernelSpec

# The kernel that is tuned for each function. Those of one family share its records.
_TUNED = {
    **dict.fromkeys(("attention", "varlen_attention", "flex_attention"), "attention"),
    **dict.fromkeys(("decode", "decode_step", "decode_shared_prefix"), "decode"),
    **dict.fromkeys(("split_qkv", "apply_rotary", "write_cache", "bias_activation"), "rotary"),
    **dict.fromkeys(("merge_states", "remove_padding", "restore_padding"), "rotary"),
    **dict.fromkeys(("quantize", "dequantize"), "rotary"),
    **dict.fromkeys(("attention_backward", "varlen_attention_backward"), "attention_backward"),
    "quantized_attention": "quantized_attention",
    "dynamic_attention": "dynamic_attention",  # `attention` with `quantize="int8"`
}
_UNSUITED: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("attention", "attention_backward"), ("int8", "uint8")
)
_UNSUITED |= {"decode": ("uint8",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", default="host", help="host (the default) or a tier that it runs"
    )
    common.add_list(parser, "--op", "default: all", choices=list(_TUNED), metavar="FUNCTION")
    common.add_dtypes(parser, (*FLOAT_DTYPES, "int8", "uint8"), "of K and V; default: float32")
    sizes = common.integer(1, MAX_HEAD_DIM)
    common.add_list(parser, "--head-dim", "default: 64", type=sizes, metavar="D")
    parser.add_argument(
        "--trials", type=common.integer(1), default=32, help="for each kernel; default: 32"
    )
    parser.add_argument(
        "--log-dir", type=Path, help="default: tuning_logs in the cache, where calls find them"
    )
    parser.add_argument("--seed", type=common.integer(0, 2**30), default=0, help="of the search")


def run(options: argparse.Namespace) -> Report:
    is_host = options.target == "host"
    tier = current_target().tier if is_host else require_tier(options.target, "--target")
    logs = options.log_dir or folders.user_logs()
    specs = dict.fromkeys(
        _spec(_TUNED[op], dtype, size, tier)
        for op in options.op or _TUNED
        for dtype in options.dtype or ["float32"]
        for size in options.head_dim or [64]
        if dtype not in _UNSUITED.get(_TUNED[op], ())
    )
    if not specs:
        raise ValueError(f"--dtype: got {options.dtype[0]}, expected a float dtype for this --op")
    kernels = []
    with common.progress(len(specs) * options.trials + 1) as step:
        step("loading TVM and MetaSchedule")
        from tvm_attn.compiler.tuning import tune

        for spec in specs:
            on_trial = functools.partial(step, spec.name)
            outcome = tune(spec, options.trials, logs, options.seed, on_trial)
            label = {"kernel": records.kernel_key(spec), "tier": spec.target}
            kernels.append(label | dataclasses.asdict(outcome))
    return common.machine() | {"tier": tier, "log_dir": str(logs), "kernels": kernels}


def _spec(op: str, dtype: str, size: int, tier: str) -> KernelSpec:
    spec = KernelSpec(op, dtype, size, size, tier)
    if spec.family == "rows":
        spec = KernelSpec(op, spec.real, 0, 0, tier)
    elif spec.family in INTEGER_FAMILIES:  # one kernel serves for all dtypes
        spec = dataclasses.replace(spec, dtype="uint8" if spec.family == "quantized" else "float32")
    return spec.on_lowest_tier()


def show(report: Report, console: Console) -> None:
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
    console.print(common.table(common.describe_machine(report), columns, rows))
    console.print(f"The records are in {report['log_dir']}", soft_wrap=True)
