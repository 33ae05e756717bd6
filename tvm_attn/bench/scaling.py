"""Models each benchmark case's best speed-up on many cores, from the tasks that it makes for them.

Run it as `python -m tvm_attn.bench.scaling`. It needs one core. The model's cores are all as fast
as that one, wake at once, and never compete for memory.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator

import numpy as np

import tvm_attn
from tvm_attn.bench.backward import Backward
from tvm_attn.bench.cases import Attention
from tvm_attn.bench.flex import Flex
from tvm_attn.bench.race import GROUPS
from tvm_attn.bench.tasks import trace
from tvm_attn.ops import backward
from tvm_attn.ops.flex_call import flex_call
from tvm_attn.ops.options import Options

CORES = 16, 64, 192
Call = Callable[[], object]
_OPERATORS = [group for group in GROUPS if group != "models"]
_ONE_KV_HEAD = 1, 1, 1, 128, 32768, 128
_WITH_TABLE = 4, 12, 12, 1024, 1024, 64


def learned_table(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> Call:
    """Returns the backward pass through `score + table[i - j]`, as autograd runs it."""
    table = tvm_attn.capture(np.zeros(q.shape[2] + k.shape[2], np.float32))
    call = flex_call(q, k, v, Options(), lambda score, b, h, i, j: score + table[i - j])
    out, log_sum, row_max = (view.tensor for view in call.run_in_parts("flex_attention"))

    def run() -> backward.Backward:
        one = backward.Backward(call, out, out, log_sum, row_max, None)
        one.ask_for_tables([0])
        one.run()
        return one

    return run


def _calls(groups: list[str], dtype: str, wanted: str) -> Iterator[tuple[str, Call]]:
    """Yields our call for each case. Beside the benchmark's, some have little to spread."""
    further: dict[str, list[Attention]] = {
        "prefill": [Attention("prefill", dtype, _ONE_KV_HEAD)],
        "backward": [Backward("backward", dtype, _ONE_KV_HEAD)],
    }
    for group in groups:
        cases_in, (ours, *_) = GROUPS[group]
        for case in (*cases_in("uint8" if group == "int8" else dtype), *further.get(group, [])):
            if wanted in (name := f"{group} {case.name}"):
                (call,) = ours.forms(case, 1).values()
                yield name, call
    case = Flex("backward", dtype, _WITH_TABLE, mod="learned table[i - j]")
    if case.group in groups and wanted in (name := f"{case.group} {case.name}"):
        data = case.operands()
        yield name, learned_table(data.q, data.k, data.v)


def _row(name: str, call: Call, rounds: int) -> str:
    call()  # This loads the kernels.
    alone = trace(call, 1, rounds).work()
    cells = [name, f"{alone * 1e3:.3g} ms" if alone < 1 else f"{alone:.2f} s"]
    for cores in CORES:
        found = trace(call, cores, rounds)
        # What smaller tasks cost more counts against them. If they seem cheaper, that is noise.
        speed_up = min(alone, found.work()) / found.seconds()
        cells.append(f"{speed_up:.1f}, {speed_up / cores:.0%}")
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", nargs="+", choices=_OPERATORS, default=_OPERATORS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--case", default="", help="only the cases whose name holds this text")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, metavar="1-9")
    options = parser.parse_args(arguments)
    print(f"| Case | One core | {' | '.join(f'{cores} cores' for cores in CORES)} |")
    print("|---" * (2 + len(CORES)) + "|")
    for name, call in _calls(options.group, options.dtype, options.case):
        print(_row(name, call, options.rounds), flush=True)


if __name__ == "__main__":
    main()
