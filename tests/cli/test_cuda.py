"""`build`, `tune` and `info` for a GPU."""

import json

import pytest

from tests.gpu.machine import emulated_driver, using_gpu
from tests.support import run_python
from tvm_attn.cli.main import main
from tvm_attn.compiler import catalog, records
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning import measure

ONE_KERNEL = "--target", "cuda-sm80", "--op", "decode", "--dtype", "float16", "--head-dim", "32"
NO_TVM = "import sys; sys.modules.update(dict.fromkeys(['tvm', 'tvm_ffi', 'tvm_attn.compiler']))\n"


def command(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def gpu():
    with using_gpu("cuda-sm80"):
        yield


def test_a_bundle_for_sm80_serves_any_gpu_with_no_compiler(tmp_path, capsys):
    spec = json.dumps({"op": "decode", "dtype": "float16", "head_dim": 32, "value_dim": 32})
    report = command(capsys, "build", "--target", "cuda-sm80", "--spec", spec, "-o", tmp_path)
    assert (report["tiers"], report["kernels"]) == (["cuda-sm80"], 3)
    code = """
import numpy as np, tvm_attn
from tests.gpu.arrays import asarray
from tests.support import assert_right, operands, reference
inputs = [*operands("float16", L=1), np.array([150, 3])]
inputs[0] = np.asfortranarray(inputs[0])
assert_right(tvm_attn.decode(*map(asarray, inputs)).get(), None, reference.decode, *inputs)
tvm_attn.attention(*map(asarray, inputs[:3]))
"""
    _, errors = run_python(NO_TVM + code, succeeds=False, TVM_ATTN_KERNELS=tmp_path)
    assert "no bundle has the kernel attention-float16-d32-cuda" in errors
    assert "tvm-attn build --target cuda-sm" in errors


def test_a_block_mask_is_bundled_for_the_cpu_too():
    sorting = KernelSpec("sort_blocks", "float32", 0, 0, "avx2")
    targets = {x.target for x in catalog.for_target([sorting], "cuda-sm90") if x.op == sorting.op}
    assert targets == {"cuda-sm90", "generic"}


def test_without_nvcc_nothing_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("NVCC", "no-such-nvcc")
    for arguments in (["build", "-o"], ["tune", "--export"]):
        assert main([*arguments, str(tmp_path / "made"), *ONE_KERNEL]) == 1
        assert "needs nvcc" in capsys.readouterr().err and not (tmp_path / "made").exists()


def test_tuning_on_the_gpu_itself(tmp_path, capsys):
    options = "--shape", "1,2,1,1,40", "--trials", 2, "--log-dir", tmp_path
    (kernel,) = command(capsys, "tune", *ONE_KERNEL, *options)["kernels"]
    assert (kernel["kernel"], kernel["trials"]) == ("decode/float16/d32", 2)
    assert [x.is_winner for x in records.read(tmp_path, "cuda-sm80")] == [False, False, True]


def test_candidates_are_measured_elsewhere(tmp_path, capsys):
    folder, logs = tmp_path / "candidates", tmp_path / "logs"
    options = "--shape", "1,2,1,1,40", "--trials", 2, "--export", folder
    assert command(capsys, "tune", *ONE_KERNEL, *options)["candidates"] == 3
    run_python(f"{NO_TVM}from tvm_attn import measure; sys.exit(measure.main([{str(folder)!r}]))")

    times = json.loads((folder / measure.TIMES).read_text())
    assert [len(x) for x in times["seconds"][0]] == [21] * 3
    for change in (
        {"format": 2},
        {"candidates": "0"},
        {"seconds": [[[1.0], [-1.0], None]]},
        {"seconds": []},
        {"seconds": [[None] * 3]},
    ):
        (folder / measure.TIMES).write_text(json.dumps(times | change))
        assert main(["tune", "--import", str(folder), "--log-dir", str(logs)]) == 1
        assert "times.json" in capsys.readouterr().err and not logs.exists()

    (folder / measure.TIMES).write_text(json.dumps(times | {"seconds": [[[3.0], None, [2.0]]]}))
    report = command(capsys, "tune", "--import", folder, "--log-dir", logs)
    assert report["cpu"] == times["gpu"] and report["kernels"][0]["seconds_after"] == 2.0
    (kernel,), _ = measure.read_exported(folder)
    masked = KernelSpec("decode", "float16", 32, 32, "cuda-sm80", mask="bool")
    assert vars(records.decisions_for(masked, logs)) == kernel.decisions[2]

    listing = folder / measure.CANDIDATES
    sound, damaged = listing.read_text(), json.loads(listing.read_text())
    damaged["kernels"][0]["shapes"][0][2] = 0
    listing.write_text(json.dumps(damaged))
    assert measure.main([str(folder)]) == 1 and "no call has the shape" in capsys.readouterr().err
    listing.write_text(sound)
    (folder / kernel.files[1].file).write_bytes(b"cut off")
    assert measure.main([str(folder)]) == 1 and "checksum" in capsys.readouterr().err


def test_info_names_the_gpu(capsys):
    report = command(capsys, "info")
    assert report["gpu_targets"][0] == "cuda-sm80"
    assert (report["gpus"] == ["emulator"]) == bool(emulated_driver())
