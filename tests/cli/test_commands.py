"""`info`, `demo` and `bench`."""

import json

import pytest

from tvm_attn.bench import cases, race, serving
from tvm_attn.bench.limits import Limits
from tvm_attn.cli.main import main
from tvm_attn.runtime.cpu import supported_tiers

PEERS = {"PyTorch", "ONNX Runtime", "OpenVINO"}


def report(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def text(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


def test_info(capsys):
    facts = report(capsys, "info")
    assert facts["tier"] == supported_tiers()[-1] and facts["threads"] >= 1
    assert facts["tier"] in text(capsys, "info")


def test_demo(capsys):
    for case in report(capsys, "demo")["cases"]:
        assert 0 < case["share_of_allowed_error"] <= 1 and case["gflops"] > 0
    assert f"tier {supported_tiers()[-1]}" in text(capsys, "demo")


@pytest.mark.hub
def test_demo_runs_a_model(capsys):
    shown = text(capsys, "demo", "sentence-transformers/all-MiniLM-L6-v2")
    assert "cosine  1.000" in shown and "are the same" in shown


def test_bench_compares_with_the_fastest_peer(capsys):
    arguments = "bench", "--case", "128,128", "--dtype", "f32", "--rounds", "1"
    results = report(capsys, *arguments)
    case, backward = results["cases"]
    assert set(backward["seconds"]) == {"tvm-attn", "PyTorch"} and not backward["left_out"]
    seconds = case["seconds"]
    assert set(seconds) == {"tvm-attn", *PEERS}
    assert case["ratio"] == min(seconds[peer] for peer in PEERS) / seconds["tvm-attn"]
    assert results["groups"]["prefill"]["worst"] == case["ratio"]
    assert "of limit" in text(capsys, *arguments)


@pytest.mark.sampled(0)
def test_our_other_modes_are_no_peers_of_int8(capsys):
    (case,) = report(capsys, "bench", "--group", "int8", "--case", "197", "--rounds", "1")["cases"]
    seconds = case["seconds"]
    assert {"dynamic", "float32"} < set(seconds) and case["share_of_limit"] > 0
    assert case["ratio"] == min(seconds["PyTorch"], seconds["OpenVINO"]) / seconds["tvm-attn"]


def test_every_peer_does_the_same_job_with_masks_and_groups():
    chosen = [
        cases.Attention("prefill", "bfloat16", (2, 4, 2, 50, 50, 32), causal=True),
        cases.Attention("prefill", "float32", (2, 4, 4, 30, 50, 32), padded=True),
        cases.Attention("decode", "float16", (2, 4, 2, 1, 64, 32), True, page_size=16),
        cases.Attention("decode", "bfloat16", (1, 4, 2, 3, 64, 32), True, quantized=True),
        cases.Attention("decode", "float16", (2, 4, 2, 1, 70, 32), True, step=True),
    ]
    for result in race.run(chosen, 2, 1, Limits("generic", 2)):
        assert set(result.seconds) > PEERS, result.left_out
        assert not [form for form in result.left_out if "cache" in form or "vLLM" in form]


@pytest.mark.sampled(0)
def test_a_split_into_decode_calls_is_shown_but_is_no_peer():
    chosen = [
        serving.Serving("mixed", "float16", (1, 1, 5, 2, 5), 70, (4, 2, 32)),
        serving.Serving("MLA", "float32", (1, 1), 70, (4, 1, 576), 512),
    ]
    for result in race.run(chosen, 2, 1, Limits("generic", 2)):
        peers = dict(result.seconds)
        ours, split = peers.pop("tvm-attn"), peers.pop("decode calls")
        assert "OpenVINO" in peers and not result.left_out
        assert result.ratio == min(peers.values()) / ours
        assert split > 0 and result.share_of_limit > 0


def test_work_counts_visible_pairs():
    assert cases.Attention("", "float32", (1, 2, 1, 3, 3, 8), causal=True).flops() == 4 * 2 * 8 * 6
    assert cases.Attention("", "float32", (2, 1, 1, 3, 4, 8), padded=True).flops() == 4 * 8 * 3 * 6
    assert serving.Serving("", "float32", (1, 2), 4, (2, 1, 8), 6).flops() == 2 * 2 * 14 * 11


@pytest.mark.parametrize(
    "arguments", ["", "bench --rounds 0", "bench --dtype int4", "tune --head-dim 2000"]
)
def test_bad_flags(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert "error:" in capsys.readouterr().err


def test_a_filter_that_matches_nothing_is_an_error(capsys):
    assert main(["bench", "--case", "nothing"]) == 1
    assert "matches no case" in capsys.readouterr().err
