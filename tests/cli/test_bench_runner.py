"""The benchmark's operands, its checks and its rounds."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tvm_attn import reference
from tvm_attn.bench import cases, models, race, serving
from tvm_attn.bench.contenders import OURS, Contender


def test_a_large_operand_repeats_no_row():
    x = cases.normal(np.random.default_rng(0), (40_000, 64), "float32")
    assert len(np.unique(x[:, :2], axis=0)) == len(x) and abs(x.std() - 1) < 0.01


@pytest.mark.parametrize("options", [{"causal": True}, {"padded": True}])
def test_a_check_tells_the_heads_of_a_group_apart(options):
    case = cases.Attention("prefill", "float32", (2, 6, 2, 60, 70, 8), **options)
    data = case.operands()
    out, _ = reference.attention(
        data.q, data.k, data.v, mask=data.mask, causal=case.causal, align="bottom_right"
    )
    swapped = out[:, [1, 0, 2, 3, 4, 5]]
    errors = case.errors({"right": case.sample(out), "swapped": case.sample(swapped)})
    assert errors["right"] < 1 < errors["swapped"]


def test_a_serving_check_follows_each_sequences_positions():
    case = serving.Serving("mixed", "float32", (1, 60, 3), 70, (6, 2, 8))
    batch = case.batch()

    def result(causal):
        parts = [
            reference.attention(
                q.swapaxes(0, 1)[None], k[None], v[None], causal=causal, align="bottom_right"
            )[0][0].swapaxes(0, 1)
            for q, k, v in zip(np.split(batch.q, [1, 61]), batch.k, batch.v, strict=True)
        ]
        return case.sample(np.concatenate(parts))

    errors = case.errors({causal: result(causal) for causal in (True, False)})
    assert errors[True] < 1 < errors[False]


@pytest.mark.parametrize(("is_long", "rounds", "runs"), [(False, 2, 3), (True, 5, 1), (True, 6, 2)])
def test_a_long_cases_checked_run_is_a_round(is_long, rounds, runs):
    class Unchecked(models.Model):
        def errors(self, samples):
            return dict.fromkeys(samples, 0)

    calls = []

    def run():
        calls.append(time.sleep(0.16))  # One call fills a round.
        return np.zeros(1, "float32")

    case = Unchecked("float32", models.GENERATOR, "prefill", 1, is_long=is_long)
    contender = Contender(OURS, ("tvm_attn",), lambda *_: {"prefill": run})
    with ThreadPoolExecutor(1) as thread:
        result = race._race(case, {contender: thread}, 1, rounds)
    assert len(calls) == runs and result.seconds[OURS] >= 0.16
