"""`tvm-attn tune`, and the records that it writes."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from tvm.s_tir import meta_schedule as ms

from tests.support import run_python
from tvm_attn.cli.main import main
from tvm_attn.compiler import folders, records, search
from tvm_attn.spec import KernelSpec

SPEC = KernelSpec("attention", "float32", 8, 8, "generic")
FORMAT_1 = Path(__file__).with_name("format_1")
TRIALS = search.BATCH + 2  # so that the cost model proposes some
pytestmark = pytest.mark.xdist_group("tuning")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    command = f"tune --target generic --op attention --head-dim 8 --trials {TRIALS} --json".split()
    code = f"from tvm_attn.cli.main import main; raise SystemExit(main({command}))"
    output, _ = run_python(code, TVM_ATTN_CACHE=cache)
    return cache, json.loads(output)["kernels"][0]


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
    "damage",
    [
        lambda line: line[: len(line) // 2],
        lambda line: "[]",
        lambda line: line.replace('["b0",1],["tvm_attn.format"]', '["b0",99],["tvm_attn.format"]'),
        lambda line: line.replace("[48,60,64,96,120,128,192,240,256]", str([7] * 9)),
    ],
    ids=["cut off", "no record", "later format", "outside the space"],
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
        families = ["forward"] if tier == "avx512_bf16" else ["forward", "decode"]
        assert shipped >= {f"{x}/bfloat16/d{size}" for x in families for size in (32, 64, 80, 128)}
    assert capsys.readouterr().err == ""


def test_an_unknown_target_is_refused_before_any_write(tmp_path, capsys):
    assert main(["tune", "--target", "sse9", "--log-dir", str(tmp_path)]) == 1
    assert "--target: 'sse9' is not a tier" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
