"""The disk cache, through whole processes."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, finish, run_python, start_python
from tvm_attn.compiler import cache

CALL = "from tests.support import *; check(*operands())"
pytestmark = pytest.mark.xdist_group("cache")


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that two processes raced to fill."""
    folder = tmp_path_factory.mktemp("cache")
    racers = [start_python(CALL, TVM_ATTN_CACHE=folder) for _ in range(2)]
    assert "compiling attention-float32-d32" in "".join(finish(racer)[1] for racer in racers)
    return folder


@pytest.fixture
def warm(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_a_race_leaves_one_good_kernel(filled):
    files = sorted((filled / "kernels").iterdir())
    assert [path.name.split("-")[0] for path in files] == ["attention", "launcher"]
    assert all(map(cache.is_whole, files))


def test_a_warm_cache_needs_neither_tvm_nor_a_compiler_for_any_length(warm):
    code = """
        import sys
        from tests.support import *
        for sizes in ({}, {"B": 1, "H": 3, "Hkv": 1, "L": 1, "S": 999}, {"L": 400, "S": 3}):
            check(*operands(**sizes), causal=True, align="top_left", scale=0.1)
        print(sorted({"tvm", "tvm_ffi", "torch", "rich"} & set(sys.modules)))
    """
    assert run_python(code, TVM_ATTN_CACHE=warm, CC="no-such-compiler") == ("[]\n", "")


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[: len(code) // 2], lambda code: code[:5000] + bytes(999) + code[5999:]],
    ids=["cut off", "overwritten"],
)
def test_a_damaged_file_is_replaced(warm, damage):
    files = list((warm / "kernels").iterdir())
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    assert "compiling" in run_python(CALL, TVM_ATTN_CACHE=warm)[1]
    assert all(map(cache.is_whole, files))


def test_a_kill_during_the_write_leaves_no_kernel(warm):
    next((warm / "kernels").glob("attention*")).unlink()
    killed = """
        import os, pathlib
        def write_half(path, content):
            with open(path, "wb") as file:
                file.write(content[: len(content) // 2])
            os.kill(os.getpid(), 9)
        pathlib.Path.write_bytes = write_half
    """
    run_python(f"{killed}\n        {CALL}", succeeds=False, TVM_ATTN_CACHE=warm)
    assert [path.suffix for path in (warm / "kernels").glob("attention*")] == [".partial"]
    assert "compiling" in run_python(CALL, TVM_ATTN_CACHE=warm)[1]


def test_a_home_that_cannot_be_written_costs_only_the_cache(tmp_path):
    home = tmp_path / "home"
    home.touch()  # a file stops root too, which permissions would not
    _, errors = run_python(CALL, TVM_ATTN_CACHE=None, XDG_CACHE_HOME=None, HOME=home)
    assert "cannot cache" in errors and "TVM_ATTN_CACHE" in errors


def test_a_noexec_cache_gets_advice(filled, tmp_path):
    """The mount exists only in a namespace of this test's own."""
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o noexec none "$0" && "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("this system does not let a user mount a file system")
    fill = f"import shutil; shutil.copytree({str(filled)!r}, {str(tmp_path / 'cache')!r})"
    done = subprocess.run(
        [*mount, sys.executable, "-c", f"{fill}; {CALL}"],
        env=os.environ | {"TVM_ATTN_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "mounted noexec; set TVM_ATTN_CACHE" in done.stderr.splitlines()[-1]


def test_a_missing_compiler_is_named(tmp_path):
    _, errors = run_python(CALL, succeeds=False, TVM_ATTN_CACHE=tmp_path, CC="no-such-compiler")
    assert "needs a C compiler" in errors and "no-such-compiler" in errors


def test_a_change_to_the_schedule_is_a_new_key(warm, tmp_path):
    copy = shutil.copytree(ROOT / "tvm_attn", tmp_path / "copy/tvm_attn")
    call = f"import sys; sys.path.insert(0, {str(copy.parent)!r}); {CALL}"
    assert run_python(call, TVM_ATTN_CACHE=warm)[1] == ""
    with open(copy / "schedules/x86/support.ll", "a") as source:
        source.write("; changed\n")
    assert "compiling" in run_python(call, TVM_ATTN_CACHE=warm)[1]


def test_sources_that_change_under_a_running_process_are_not_compiled_for_it(warm, tmp_path):
    copy = shutil.copytree(ROOT / "tvm_attn", tmp_path / "copy/tvm_attn")
    code = f"""
        import sys; sys.path.insert(0, {str(copy.parent)!r}); {CALL}
        open({str(copy / "kernels/new.py")!r}, "w").close()
        check(*operands(D=48))
    """
    assert "restart it" in run_python(code, succeeds=False, TVM_ATTN_CACHE=warm)[1]
    assert len(list((warm / "kernels").iterdir())) == 2
