"""Times vLLM's engine on SmolLM2, with and without the plugin.

Run it as `python -m tvm_attn.bench.vllm_engine`. Each engine has a process of its own, and the two
take turns. The timed prefills fill the prefix cache, from which the timed decoding then starts.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from tvm_attn.bench.models import GENERATOR

# The engine stays in its caller's process, on loopback, and sends no usage report.
LOCAL_ENGINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_PAGE_SIZE = 128  # vLLM's default
_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4  # SmolLM2's keys and values in float32
_VOCABULARY = 49152
_STEPS = 24  # of decoding, in each round
_SETTLE_SECONDS = 0.3  # for the other engine's threads to stop spinning

Prompts = Sequence[Sequence[int]]
_llm: Any = None


class Run(NamedTuple):
    step_seconds: list[float]
    tokens: list[list[int]]


def _start(with_plugin: bool, options: argparse.Namespace) -> None:
    global _llm
    os.environ.update(LOCAL_ENGINE, TVM_ATTN_VLLM=str(int(with_plugin)))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    import vllm
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    longest = options.tokens + 2 * _PAGE_SIZE
    _llm = vllm.LLM(
        GENERATOR,
        dtype=options.dtype,
        enforce_eager=not options.compile,
        max_model_len=longest,
        kv_cache_memory_bytes=(options.sequences + 1) * longest * _BYTES_PER_TOKEN,
        enable_prefix_caching=True,
        skip_tokenizer_init=True,
    )
    if AttentionBackendEnum.CPU_ATTN.is_overridden() != with_plugin:
        raise RuntimeError("vLLM did not take the plugin; VLLM_LOGGING_LEVEL=DEBUG shows why")
    _generate([[1] * 100], 2)


def _generate(prompts: Prompts, count: int) -> Run:
    import vllm

    engine = _llm.llm_engine
    settings = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    for number, prompt in enumerate(prompts):
        engine.add_request(str(number), {"prompt_token_ids": prompt}, settings)
    run = Run([], [[] for _ in prompts])
    while engine.has_unfinished_requests():
        start = time.perf_counter()
        outputs = engine.step()
        run.step_seconds.append(time.perf_counter() - start)
        for output in outputs:
            run.tokens[int(output.request_id)] = list(output.outputs[0].token_ids)
    return run


def _take_turns(
    engines: Sequence[ProcessPoolExecutor], batches: Sequence[Prompts], count: int
) -> list[list[Run]]:
    """Returns each engine's run of each batch."""
    runs: list[list[Run]] = [[] for _ in engines]
    for batch in batches:
        for engine, own in zip(engines, runs, strict=True):
            time.sleep(_SETTLE_SECONDS)
            own.append(engine.submit(_generate, batch, count).result())
    return runs


def _report(task: str, runs: list[list[Run]], is_decoding: bool) -> None:
    """A decoding run counts as its median step. Its first step, a prefill, is left out."""

    def seconds(run: Run) -> float:
        return statistics.median(run.step_seconds[1:]) if is_decoding else sum(run.step_seconds)

    stock, ours = ([seconds(run) for run in own] for own in runs)
    ratios = [a / b for a, b in zip(stock, ours, strict=True)]
    is_same = all(a.tokens == b.tokens for a, b in zip(*runs, strict=True))
    print(
        f"{task}: stock {statistics.median(stock) * 1e3:.1f} ms, "
        f"tvm-attn {statistics.median(ours) * 1e3:.1f} ms, ratio {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}), {'the same' if is_same else 'other'} tokens",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time vLLM with and without tvm-attn.")
    # The prefix cache holds whole pages, and a prompt's last token is always computed.
    about = "in each prompt; default: %(default)s"
    parser.add_argument("--tokens", type=int, default=23 * _PAGE_SIZE + 1, help=about)
    parser.add_argument("--sequences", type=int, default=8, help="default: 8")
    parser.add_argument("--rounds", type=int, default=7, help="of decoding; default: 7")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--compile", action="store_true", help="use torch.compile: slow to start")
    options = parser.parse_args()
    if min(options.tokens, options.sequences, options.rounds) < 1:
        parser.error("--tokens, --sequences and --rounds have to be at least 1")
    shape = options.sequences, options.tokens
    prompts = np.random.default_rng(0).integers(_VOCABULARY, size=shape).tolist()
    sharing = [prompts[0][:-1] + prompt[-1:] for prompt in prompts]
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        engines = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2)]
        stock, ours = engines
        for start in (stock.submit(_start, False, options), ours.submit(_start, True, options)):
            start.result()
        runs = _take_turns(engines, [[prompt] for prompt in prompts], 1)
        _report(f"Prefill of {options.tokens} tokens", runs, is_decoding=False)
        for about, batch in (("their own prompts", prompts), ("a shared prefix", sharing)):
            runs = _take_turns(engines, [batch] * options.rounds, 1 + _STEPS)
            _report(f"A step of {len(batch)} sequences with {about}", runs, is_decoding=True)


if __name__ == "__main__":
    main()
