"""`tvm-attn build`, and its bundles where there is no compiler."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, run_python
from tvm_attn.cli.main import main
from tvm_attn.compiler import catalog
from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime import bundle, cpu, recording
from tvm_attn.spec import code_tier

CPU_OPS = set(PARAMETERS) - {"copy", "upload", "start_step"}

pytestmark = pytest.mark.xdist_group("bundles")
ATTENTION = '{"op":"attention","dtype":"float32","head_dim":32,"value_dim":32}'
FIRST_CALL = """
import numpy as np, tvm_attn as t
from tvm_attn import reference
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 40, 32), "float32")
out, lse = t.attention(q, k, v, return_lse=True)
assert np.allclose(out, reference.attention(q, k, v)[0], atol=1e-5)
"""
# Reaches every kernel, and prints a digest of each result.
EVERYTHING = (
    FIRST_CALL
    + """
import zlib
ends, packed, lengths = np.array([0, 40]), q[0].swapaxes(0, 1), np.array([9])
pairs, steps = t.calibrate(q, k, v), t.quantize(q, (0.02, 128))
mask, table = t.create_block_mask(t.mods.causal, 1, 1, 40, 40), np.ones((40, 16), "float32")
results = [
    t.varlen_attention(packed, packed, packed, ends, ends),
    *t.attention_backward(q, q, k, v, out, lse),
    *t.varlen_attention_backward(*[packed] * 5, lse[0], ends, ends),
    t.flex_attention(q, k, v, score_mod=t.mods.alibi(2), block_mask=mask),
    t.quantized_attention(steps, steps, steps, **pairs),
    t.attention(q, k, v, quantize="int8"),
    t.attention_probabilities(q, k),
    *t.project_kv(q[0], t.Projections(*[k[0, 0]] * 4)),
    t.decode_step(q[:, 0, :6], k.copy(), v.copy(), lengths, cos=table, sin=table),
    *t.merge_states(np.stack([out, q]), np.stack([lse, lse])),
    t.bias_activation(q),
    t.restore_padding(q[0, 0], ends),
    t.paged_attention(packed, k, v, ends, ends[1:], None),
]
t.copy_slots(k, v, ends[:1], lengths)
results += [k, v]
print([zlib.crc32(x.tobytes()) for x in results])
"""
)


def build(*arguments):
    assert main(["build", *map(str, arguments)]) == 0


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A bundle and wheel of what a run used, and what that run printed."""
    folder = tmp_path_factory.mktemp("recorded")
    printed, _ = run_python(EVERYTHING, TVM_ATTN_RECORD=folder / "run.jsonl")
    build("--from", folder / "run.jsonl", "-o", folder / "kernels", "--wheel")
    return folder / "kernels", printed


@pytest.fixture(scope="module")
def every_tier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("x86")
    build("--target", "x86", "--spec", ATTENTION, "-o", folder)
    return folder


@pytest.fixture(scope="module")
def deployed(recorded, tmp_path_factory):
    """Runs code in a fresh environment with the wheel and NumPy, and no compiler on its PATH."""
    folder = tmp_path_factory.mktemp("deployed")
    venv.create(folder)
    python, wheel = folder / "bin/python", next(recorded[0].glob("*.whl"))
    install = "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    site = next(folder.glob("lib/*/site-packages"))
    for package in Path(np.__file__).parent.parent.glob("numpy*"):
        (site / package.name).symlink_to(package)

    def run(code, **variables):
        options = {"cwd": folder, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([python, "-c", code], env={"PATH": "", **variables}, **options)

    return run, site


def test_a_wheel_runs_every_operator_with_no_compiler(recorded, deployed):
    run, site = deployed
    assert {spec.op for spec in bundle.Bundle(recorded[0]).entries} == CPU_OPS
    done = run(EVERYTHING)
    assert (done.stdout, done.stderr) == (recorded[1], "")
    assert "No module named 'tvm'" in run("import tvm").stderr
    assert sum(x.stat().st_size for x in (site / "tvm_attn").rglob("*")) < 10 * 2**20
    needs = (next(site.glob("tvm_attn*info")) / "METADATA").read_text().split("Requires-Dist: ")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert [x.strip() for x in needs[1:]] == [x for x in project["dependencies"] if "numpy" in x]
    assert run("import tvm_attn.measure").returncode == 0


@pytest.mark.parametrize("host", ["torch", "transformers"])
def test_a_wheel_has_the_adapter_of_a_host(deployed, host):
    paths = [str(deployed[1]), *map(os.path.abspath, sys.path)]
    code = f"import tvm_attn.{host} as x; print(x.__file__)"
    done = deployed[0](code, PYTHONPATH=os.pathsep.join(paths), USER="user")
    assert done.stdout.startswith(str(deployed[1])), done.stderr


@pytest.mark.hub
def test_a_wheel_runs_a_compiled_minilm(deployed, tmp_path):
    from huggingface_hub import hf_hub_download

    import tvm_attn.onnx
    from tvm_attn.bench.onnx_models import ENCODER

    path = tmp_path / "model.so"
    tvm_attn.onnx.compile(hf_hub_download(*ENCODER), path)
    code = """
import os, zlib, numpy as np, tvm_attn.onnx
model, ids = tvm_attn.onnx.load(os.environ["MODEL"]), np.arange(1000, 1040).reshape(2, 20)
feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
print(zlib.crc32(model.run(None, feeds)[0]))
"""
    done = deployed[0](code, MODEL=path)
    assert (done.stdout, done.stderr) == run_python(code, MODEL=path)
    refusal = deployed[0]("import tvm_attn.onnx as x; x.compile('a', 'b')").stderr
    assert "the runtime wheel only loads compiled models" in refusal


def test_a_missing_kernel_gives_the_line_that_adds_it(deployed, every_tier, tmp_path):
    folder = shutil.copytree(every_tier, tmp_path / "my kernels")
    code = FIRST_CALL + "t.create_block_mask(t.mods.sliding_window(3), 1, 1, 9, 9)"
    command = shlex.split(deployed[0](code, TVM_ATTN_KERNELS=str(folder)).stderr.splitlines()[-1])
    assert command[:4] == ["tvm-attn", "build", "--target", "x86"] and main(command[1:]) == 0
    assert deployed[0](f"import tvm_attn; tvm_attn.load({str(folder)!r})\n{code}").returncode == 0
    assert len(bundle.Bundle(folder).entries) == 6


@pytest.mark.parametrize("tier", cpu.supported_tiers())
def test_the_best_tier_is_picked(every_tier, tier, tmp_path):
    code = FIRST_CALL + "print(*{x for x in open('/proc/self/maps').read().split() if 'd32' in x})"
    settings = {"TVM_ATTN_TARGET": tier, "TVM_ATTN_KERNELS": every_tier, "TVM_ATTN_CACHE": tmp_path}
    loaded, errors = run_python(code, **settings)
    shared = code_tier(tier, "forward", "float32")
    assert f"{every_tier}/attention-float32-d32-{shared}-" in loaded and not errors


def edit_manifest(change):
    def damage(folder):
        manifest = json.loads((folder / bundle.MANIFEST).read_text())
        change(manifest)
        (folder / bundle.MANIFEST).write_text(json.dumps(manifest))

    return damage


def cut(pattern):
    return lambda folder: os.truncate(next(folder.glob(pattern)), 500)


def flip_a_byte(folder):
    for path in folder.glob("attention*"):
        path.write_bytes(b"?" + path.read_bytes()[1:])


def link_outside(folder):
    path = next(folder.glob("launcher*"))
    path.symlink_to(path.rename(folder.parent / "elsewhere.so"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut("attention*"), "has 500 bytes.*cut off"),
        (cut("manifest*"), "manifest.json is damaged"),
        (flip_a_byte, "does not match its checksum"),
        (lambda folder: next(folder.glob("launcher*")).unlink(), "is missing"),
        (shutil.rmtree, "cannot read manifest.json"),
        (link_outside, "leaves the folder"),
        (edit_manifest(lambda x: x["kernels"][0].update(file="../a.so")), "leaves the folder"),
        (edit_manifest(lambda x: x.update(format=2, version="9.0")), "format 2.*tvm-attn 9.0"),
        (edit_manifest(lambda x: x.update(machine="riscv64")), "it is for riscv64"),
        (edit_manifest(lambda x: x["kernels"][0]["spec"].update(new=3)), "unknown kernel"),
        (edit_manifest(lambda x: x["kernels"][0]["spec"].update(softcap=True)), "it lists .* as"),
        (edit_manifest(lambda x: x["kernels"][0]["spec"].update(value_dim=8)), "it lists .* as"),
        (edit_manifest(lambda x: x["calling_convention"].update(revision=99)), "another way"),
        (
            edit_manifest(lambda x: x["calling_convention"]["parameters"]["attention"].pop()),
            "other parameters",
        ),
        (
            edit_manifest(lambda x: x.update(kernels=x["kernels"][1:2])),
            "need avx512, and this CPU's tier is generic",
        ),
    ],
)
def test_a_bad_bundle_is_named(every_tier, deployed, tmp_path, damage, message):
    folder = shutil.copytree(every_tier, tmp_path / "kernels")
    damage(folder)
    settings = {"TVM_ATTN_KERNELS": folder, "TVM_ATTN_TARGET": "generic"}
    _, errors = run_python(FIRST_CALL, succeeds=False, **settings)
    assert re.search(f"ValueError: the bundle {folder}: .*{message}", errors)


def test_the_line_is_given_when_only_the_c_compiler_is_missing(tmp_path):
    _, errors = run_python(FIRST_CALL, succeeds=False, CC="absent", TVM_ATTN_CACHE=tmp_path)
    assert "needs a C compiler" in errors and errors.splitlines()[-1].startswith("tvm-attn build")


def test_a_recorded_decode_has_its_real_lengths(recorded):
    calls = recording.read(recorded[0].parent / "run.jsonl")
    assert [x.keys for spec in calls if spec.op == "decode" for x in calls[spec]] == [10]


def test_filters_and_the_catalog(tmp_path, capsys):
    build("--op", "decode_step", "--dtype", "int8", "--head-dim", 32, "-o", tmp_path, "--json")
    built = {name.rsplit("-", 1)[0] for name in json.loads(capsys.readouterr().out)["built"]}
    assert built >= {"decode-int8-d32", "write_cache-float32", "rotary-float32"}
    assert {op for ops in catalog.FUNCTIONS.values() for op in ops} == CPU_OPS - {"sort_blocks"}


def test_the_users_records_shape_a_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_ATTN_CACHE", str(tmp_path))
    command = "--target", "generic", "--spec", ATTENTION.replace(":32", ":8")
    build(*command, "-o", tmp_path / "bundle")
    (before,) = bundle.Bundle(tmp_path / "bundle").entries.values()
    log = shutil.copytree(ROOT / "tests/tuning/format_1", tmp_path / "tuning_logs")
    log /= "generic/database_tuning_record.json"
    log.write_text(log.read_text().replace("[[4,4],[6,3],", "[[4,4],[6,0],"))  # another key tile
    build(*command, "-o", tmp_path / "bundle")
    (after,) = bundle.Bundle(tmp_path / "bundle").entries.values()
    assert after != before and (tmp_path / "bundle" / before.file).exists()


@pytest.mark.parametrize(
    "arguments",
    [["--spec", "{}"], ["--spec", ATTENTION.replace("attention", "other")], ["--from", __file__]],
)
def test_bad_arguments_write_nothing(arguments, tmp_path, capsys):
    assert main(["build", *arguments, "-o", str(tmp_path / "kernels")]) == 1
    assert capsys.readouterr().err.count("\n") == 1 and not list(tmp_path.iterdir())
