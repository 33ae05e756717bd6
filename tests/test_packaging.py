"""The project as users install it, away from the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, run_python
from tvm_attn.compiler import records
from tvm_attn.runtime.cpu import supported_tiers

USE = """
    import json, os, sys
    os.chdir(os.environ["PYTHONPATH"])
    import numpy as np, tvm_attn
    from tvm_attn import reference
    from tvm_attn.cli.main import main
    assert tvm_attn.__file__.startswith(os.getcwd())
    q = np.random.default_rng(0).standard_normal((1, 2, 99, 64), "float32")
    assert np.allclose(tvm_attn.attention(q, q, q), reference.attention(q, q, q)[0], atol=1e-5)
    main(["info", "--json"])
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for name in ("tvm_attn", "schedules", "tuning_logs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run("git", *identity, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_runs_with_the_shipped_records(source, tmp_path, package):
    site = tmp_path / "site"
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--target", site
    run(sys.executable, "-m", "pip", "install", *flags, package(source), cwd=tmp_path)
    shutil.rmtree(source)
    tier = supported_tiers()[:2][-1]
    settings = {"TVM_ATTN_CACHE": tmp_path / "cache", "TVM_ATTN_TARGET": tier}
    report = json.loads(run_python(USE, PYTHONPATH=site, **settings)[0])
    assert report["kernels"] == [f"attention-float32-d64-{tier}"]
    shipped = {one["kernel"] for one in report["records"] if one["source"] == "shipped"}
    assert shipped == set(records.in_use(tier))
    assert (site / "bin/tvm-attn").exists()


def test_an_installed_copy_has_the_c_files_for_whole_models(source):
    packed = set(zipfile.ZipFile(wheel(source)).namelist())
    files = (x for x in ROOT.glob("tvm_attn/**/*.[ch]*") if x.is_file() and x.suffix != ".pyc")
    needed = {str(x.relative_to(ROOT)) for x in files}
    assert {"tvm_attn/relax/backend/driver.c", "tvm_attn/native/attend.c"} <= needed <= packed
