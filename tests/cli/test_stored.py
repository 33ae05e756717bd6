"""Bundles and recorded runs of earlier releases. Their fixtures are never made again."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import run_python
from tvm_attn.cli.main import main
from tvm_attn.parameters import PARAMETERS, REVISION
from tvm_attn.runtime import bundle, recording
from tvm_attn.spec import KernelSpec, on_x86

FORMAT_1 = Path(__file__).with_name("format_1")
RELEASED = FORMAT_1 / "released"  # `decode` at head size 4, as revision 1 built it
needs_x86 = pytest.mark.skipif(not on_x86(), reason="the stored kernel is for x86")
DECODE = """
import numpy as np, tvm_attn as t
from tvm_attn import reference
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 700, 4), "float32")
q, lengths = q[:, :, :3], np.array([700])
def check(out, **options):
    assert np.allclose(out, reference.attention(q, k, v, **options)[0], atol=1e-5)
check(t.decode(q, k, v, lengths), causal=True, align="bottom_right")
"""


def test_format_1_still_opens():
    stored = bundle.Bundle(FORMAT_1)
    assert {spec.op for spec in stored.entries} <= set(PARAMETERS) and len(stored.entries) >= 17
    written = json.loads((FORMAT_1 / bundle.MANIFEST).read_text())["calling_convention"]
    assert written["type_codes"].items() <= bundle.calling_convention()["type_codes"].items()
    assert len(recording.read(FORMAT_1 / "run.jsonl")) == len(stored.entries)


def test_every_released_signature_is_still_known():
    written = json.loads((RELEASED / bundle.MANIFEST).read_text())["calling_convention"]
    known = bundle.calling_convention(1)["parameters"]
    assert written["parameters"] == {op: known[op] for op in written["parameters"]}


def test_a_stored_spec_may_have_an_alignment():
    spec = KernelSpec("attention", "float32", 64, 64, "avx2")
    assert KernelSpec.from_json(spec.as_json() | {"alignment": 16}) == spec


@needs_x86
def test_a_released_kernel_runs_with_no_compiler(tmp_path):
    code = """
halves = k[:, :, :300], v[:, :, :300], k[:, :, 300:], v[:, :, 300:]
check(t.decode_shared_prefix(q, *halves, lengths - 300), causal=True, align="bottom_right")
"""
    settings = {"TVM_ATTN_KERNELS": RELEASED, "TVM_ATTN_CACHE": tmp_path, "CC": "absent"}
    assert run_python(DECODE + code, **settings) == ("", "")


@needs_x86
def test_a_newer_option_is_a_missing_kernel_and_its_line_renews_the_bundle(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "kernels")
    code = DECODE + "check(t.decode(q, k, v, lengths, causal=False))"
    settings = {"TVM_ATTN_KERNELS": folder, "TVM_ATTN_TARGET": "generic"}
    without_compiler = settings | {"TVM_ATTN_CACHE": tmp_path, "CC": "absent"}
    _, errors = run_python(code, succeeds=False, **without_compiler)
    assert "options, which are newer than the bundle" in errors
    run_python(code, **settings)
    assert main(shlex.split(errors.splitlines()[-1])[1:]) == 0
    assert bundle.Bundle(folder).revision == REVISION
    run_python(code, **without_compiler)


@needs_x86
def test_info_names_the_fixes_that_a_bundle_predates():
    code = "from tvm_attn.cli.main import main; main(['info'])"
    printed, _ = run_python(code, TVM_ATTN_KERNELS=RELEASED)
    assert "It predates these fixes" in printed and "hidden" in printed
    assert "on a GPU" not in printed
