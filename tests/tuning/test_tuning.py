"""`tvm-attn tune`, and the records that it writes."""

import dataclasses
import json
import shutil
import signal
import time
from argparse import Namespace
from pathlib import Path

import pytest
import tvm.rpc
import tvm.rpc.tracker
from tvm.s_tir import meta_schedule as ms

from tests.support import run_python, start_python
from tvm_attn.cli import tune as command
from tvm_attn.cli.main import main
from tvm_attn.compiler import folders, records
from tvm_attn.compiler.cache import launcher
from tvm_attn.runtime.cpu import cpu_name
from tvm_attn.runtime.recording import Shape
from tvm_attn.schedules.x86.space import SPACES
from tvm_attn.spec import KernelSpec, code_tier
from tvm_attn.tuning import builder, tuner
from tvm_attn.tuning.budget import Budget
from tvm_attn.tuning.cost_model import BATCH
from tvm_attn.tuning.machines import LocalMachine

SPEC = KernelSpec("attention", "float32", 8, 8, "generic")
FORMAT_1 = Path(__file__).with_name("format_1")
TRIALS = BATCH + 1  # so that the cost model is fitted again
TILED = Shape(1, 1, 1, 64, 900)  # The tuner adds it, so that decoding's tiled walk is timed too.
pytestmark = pytest.mark.xdist_group("tuning")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    command = f"tune --target generic --op attention --head-dim 8 --trials {TRIALS} --json".split()
    code = f"from tvm_attn.cli.main import main; raise SystemExit(main({command}))"
    output, progress = run_python(code, TVM_ATTN_CACHE=cache, OMP_NUM_THREADS=1)
    return cache, json.loads(output)["kernels"][0] | {"progress": progress}


@pytest.fixture
def user_log(tmp_path, monkeypatch):
    """The user's record file, which starts as one that format 1's first release wrote."""
    monkeypatch.setenv("TVM_ATTN_CACHE", str(tmp_path))
    shutil.copytree(FORMAT_1, folders.user_logs())
    return folders.user_logs() / "generic" / records.RECORD_FILE


def test_every_trial_is_a_metaschedule_record(tuned):
    cache, report = tuned
    database = ms.database.JSONDatabase(work_dir=str(cache / "tuning_logs/generic"))
    stored = database.get_all_tuning_records()
    assert len(stored) == TRIALS + 1 and report["trials"] == TRIALS
    assert all(0 < float(record.run_secs[0]) < 60 for record in stored)
    ours = list(records.read(cache / "tuning_logs", "generic"))
    assert len({record.decisions for record in ours[:TRIALS]}) == TRIALS
    assert all(0.1 < record.ratio < 10 for record in ours)
    assert ours[-1].ratio == pytest.approx(report["seconds_after"] / report["seconds_before"], 1e-3)


def test_a_pipe_gets_a_line_for_each_trial(tuned):
    lines = tuned[1]["progress"].splitlines()
    for number in range(1, TRIALS + 1):
        assert sum(f"forward/float32/d8: trial {number}" in line for line in lines) == 1
    assert "speed-up" in lines[-1]


def test_the_winner_shapes_every_variant(tuned, monkeypatch):
    cache, report = tuned
    monkeypatch.setenv("TVM_ATTN_CACHE", str(cache))
    variant = dataclasses.replace(SPEC, op="varlen_attention", softcap=True)
    for spec in (SPEC, variant, dataclasses.replace(SPEC, mask="bool")):
        assert dataclasses.asdict(records.decisions_for(spec)) == report["decisions"]


def test_a_new_record_is_a_new_kernel(tmp_path):
    call = "from tests.support import *; check(*operands(D=8))"
    settings = {"TVM_ATTN_CACHE": tmp_path, "TVM_ATTN_TARGET": "generic"}
    run_python(call, **settings)
    log = shutil.copytree(FORMAT_1, tmp_path / "tuning_logs") / "generic" / records.RECORD_FILE
    log.write_text(log.read_text().replace("[[4,4],[6,3],", "[[4,4],[6,0],"))  # another key tile
    assert "compiling" in run_python(call, **settings)[1]


def test_format_1_opens_whole(user_log, capsys):
    stored = list(records.read(folders.user_logs(), "generic"))
    assert len(stored) == len(user_log.read_text().splitlines())
    assert records.winners("generic")["forward/float32/d8"] == stored[-1]
    assert dataclasses.astuple(stored[-1].decisions) == (384, 96, 2, 4, 4, 4, 1, 1)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("cpu", "tier", "maker"),
    [
        ("AMD Ryzen 9 7950X", "avx512", "AMD"),
        ("11th Gen Intel(R) Core(TM)", "avx512", "Intel"),
        ("INTEL(R) XEON(R) PLATINUM", "avx512_vnni", "Intel"),
        ("Intel(R) Xeon(R)", "generic", "AMD"),
        ("Hygon C86", "avx512_bf16", "AMD"),
    ],
)
def test_shipped_records_follow_the_cpus_maker(user_log, cpu, tier, maker):
    found = records.winners(tier, folders.SHIPPED_LOGS, cpu=cpu)
    assert found and all(record.cpu.startswith(maker) for record in found.values())


def test_the_users_record_applies_whichever_cpu_measured_it(user_log):
    log = folders.user_logs() / "avx512" / records.RECORD_FILE
    log.parent.mkdir()
    log.write_text(user_log.read_text().replace("float32/d8", "float32/d64"))
    record = records.winners("avx512", cpu="Intel(R) Xeon(R)")["forward/float32/d64"]
    assert record.path == log and record.cpu.startswith("AMD")


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[: len(line) // 2],
        lambda line: "[]",
        lambda line: line.replace('["b0",1],["tvm_attn.format"]', '["b0",99],["tvm_attn.format"]'),
        lambda line: line.replace("[48,60,64,96,120,128,192,240,256]", str([7] * 9)),
        lambda line: json.dumps([0, [json.loads(line)[1][0], [0.0]]]),
    ],
    ids=["cut off", "no record", "later format", "outside the space", "no time"],
)
def test_a_bad_line_is_reported_and_skipped(user_log, capsys, damage):
    expected, lines = records.decisions_for(SPEC), user_log.read_text().splitlines()
    user_log.write_text("\n".join([*lines, damage(lines[-1])]))
    assert records.decisions_for(SPEC) == expected
    assert f"{user_log}:{len(lines) + 1}" in capsys.readouterr().err


def test_shipped_records_cover_the_common_head_sizes(capsys):
    tiers = [path.name for path in folders.SHIPPED_LOGS.iterdir() if path.is_dir()]
    assert "avx2" in tiers
    for tier in tiers:
        shipped = {r.kernel for r in records.read(folders.SHIPPED_LOGS, tier) if r.is_winner}
        families = {x for x in SPACES if code_tier(tier, x, "bfloat16") == tier}
        assert {kernel.split("/")[0] for kernel in shipped} == families
    shipped = records.winners("avx2").keys()
    assert shipped >= {
        f"{x}/bfloat16/d{n}" for x in ("forward", "decode") for n in (32, 64, 80, 128)
    }
    assert capsys.readouterr().err == ""


def tune(capsys, *arguments):
    assert main(["tune", "--target", "generic", "--json", *map(str, arguments)]) == 0
    output, errors = capsys.readouterr()
    return json.loads(output), errors


SMALL = (
    "--op",
    "attention",
    "--head-dim",
    "8",
    "--shape",
    "1,2,1,64,99,causal",
    "--search",
    "random",
)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes(tmp_path, capsys, stop):
    arguments = ["tune", "--target", "generic", *SMALL, "--log-dir", str(tmp_path)]
    process = start_python(
        f"""
        import signal, sys
        sys.modules["torch"] = None
        from tvm_attn.tuning import tuner
        tuner.BATCH = 2
        from tvm_attn.cli.main import main
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        exit(main({arguments}))
    """,
        OMP_NUM_THREADS=1,
    )
    log, deadline = tmp_path / "generic" / records.RECORD_FILE, time.monotonic() + 240
    while not (log.exists() and log.read_text().count("\n") >= 2):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    finished = log.read_text()
    log.write_text(kept := finished + finished[:300])
    count = finished.count("\n")
    report, errors = tune(capsys, *SMALL, "--log-dir", tmp_path, "--trials", count + 1)
    assert (report["kernels"][0]["resumed"], report["kernels"][0]["trials"]) == (count, count + 1)
    assert f"skipped the record at {log}:{count + 1}" in errors and log.read_text().startswith(kept)
    assert [x.is_winner for x in records.read(tmp_path, "generic")][count:] == [False, True]


def test_a_wrong_candidate_cannot_win(tmp_path, monkeypatch, capsys):
    standing = records.decisions_for(SPEC)

    class Broken(builder.Builder):
        def _build(self, decisions, latest_start):
            # Every other kernel skips half of the head, and so is faster.
            spec = SPEC if decisions == standing else dataclasses.replace(SPEC, head_dim=4)
            return builder.Builder(spec)._build(standing, latest_start)

    monkeypatch.setattr(tuner, "Builder", Broken)
    outcome = tuner.tune(SPEC, Budget(2), tmp_path, LocalMachine(), is_random=True)
    assert (
        outcome.decisions == standing and capsys.readouterr().err.count("dropped a candidate") == 2
    )


def test_a_recorded_run(tmp_path, capsys):
    calls = "from tests.support import *; check(*operands(L=1)); check(*operands())"
    run_python(calls, TVM_ATTN_RECORD=tmp_path / "run")
    options = "--from", tmp_path / "run", "--log-dir", tmp_path
    kernels = ["decode/float32/d32", "forward/float32/d32"]
    report, _ = tune(capsys, *options, "--minutes", 1e-9)
    assert (report["kernels"], report["out_of_time"]) == ([], kernels)
    report, _ = tune(capsys, *options, "--trials", 1)
    assert [(one["kernel"], one["trials"]) for one in report["kernels"]] == [
        (x, 1) for x in kernels
    ]


def test_flags_that_cannot_work_are_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    for options, cause in (
        (("--log-dir", tmp_path / "file"), "expected a folder"),
        (("--dtype", "float32", "int4", "--head-dim", 40), "a multiple of 32"),
    ):
        assert main(["tune", *map(str, options)]) != 0
        assert cause in capsys.readouterr().err


def test_a_kernel_whose_share_is_over_gets_one_trial(tmp_path):
    outcome = tuner.tune(SPEC, Budget(None, share=0), tmp_path, LocalMachine())
    assert outcome.trials == 1


def test_each_family_gets_the_shapes_that_suit_it():
    shapes = Shape(1, 8, 2, 512, 512, True), Shape(4, 8, 2, 1, 900)
    options = {"recorded": None, "dtype": None, "head_dim": None, "shape": shapes}
    work = command._work(Namespace(op=["attention", "attention_backward"], **options), "avx2")
    found = {spec.family: listed for spec, listed in work.items()}
    assert found == {"forward": [shapes[0]], "decode": [shapes[1], TILED], "backward": [shapes[0]]}


def test_a_resumed_run_skips_the_kernels_that_it_finished(user_log):
    lines, cpu = (
        user_log.read_text().splitlines(),
        records.read(folders.user_logs(), "generic")[0].cpu,
    )
    specs = [SPEC, dataclasses.replace(SPEC, head_dim=9, value_dim=9)]
    assert command._still_to_do(specs, folders.user_logs(), cpu) == specs[::-1]  # untuned first
    user_log.write_text("\n".join([*lines, lines[0].replace("float32/d8", "float32/d9")]))
    assert command._still_to_do(specs, folders.user_logs(), cpu) == specs[1:]
    user_log.write_text("\n".join([lines[-1].replace("float32/d8", "float32/d9"), *lines]))
    assert command._still_to_do(specs, folders.user_logs(), cpu) == specs[::-1]  # oldest first


def test_rpc(tmp_path, capsys):
    tracker = tvm.rpc.tracker.Tracker("127.0.0.1", 19190, 19290, silent=True)
    address = "127.0.0.1", tracker.port
    server = tvm.rpc.Server("127.0.0.1", 19300, 19400, key="box", tracker_addr=address, silent=True)
    try:
        deadline = time.monotonic() + 60
        while not tvm.rpc.connect_tracker(*address).summary()["queue_info"]:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        common = (
            "--log-dir",
            tmp_path,
            "--trials",
            1,
            "--op",
            "attention_backward",
            "bias_activation",
        )
        report, errors = tune(capsys, *SMALL, *common, "--rpc", f"127.0.0.1:{tracker.port}:box")
        assert main(["tune", "--rpc", f"127.0.0.1:{tracker.port}:other"]) == 1
    finally:
        server.terminate()
        tracker.terminate()
    assert "no server with the key 'other'" in capsys.readouterr().err and "dropped" not in errors
    assert [one["trials"] for one in report["kernels"]] == [1, 1, 1]
    assert {record.cpu for record in records.read(tmp_path, "generic")} == {cpu_name()}


def test_an_unknown_target_is_refused_before_any_write(tmp_path, capsys):
    assert main(["tune", "--target", "sse9", "--log-dir", str(tmp_path)]) == 1
    assert "--target: 'sse9' is not a tier" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_decoding_is_timed_on_both_of_its_loops():
    options = {"recorded": None, "dtype": None, "head_dim": None}
    work = command._work(
        Namespace(op=["decode"], shape=[Shape(4, 8, 2, 4, 900)], **options), "avx2"
    )
    assert list(work.values()) == [[Shape(4, 8, 2, 4, 900), Shape(4, 8, 2, 1, 900), TILED]]


def test_minutes_end_a_build_that_hangs(tmp_path, monkeypatch, capsys):
    launcher()
    monkeypatch.setenv("CC", "sh -c 'sleep 600'")
    options = "--minutes", "0.08", "--log-dir", str(tmp_path)
    assert main(["tune", "--target", "generic", *SMALL, *options]) == 0
    assert "The time ran out before forward/float32/d8" in capsys.readouterr().out
    assert not records.read(tmp_path, "generic")
