"""The cache's key covers every source that shapes a kernel."""

import shutil

import grimp
import pytest

from tvm_attn.compiler import sources
from tvm_attn.compiler.folders import PACKAGE


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package, which the digest reads in place of the real one."""
    copy = shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "PACKAGE", copy)
    return copy


def digests():
    return list(sources._digests.__wrapped__().values())


def test_every_module_that_the_compiler_imports_is_covered():
    graph = grimp.build_graph("tvm_attn", cache_dir=None)
    imported = graph.find_upstream_modules("tvm_attn.compiler.build")
    covered = set()
    for path in sources.files():
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        covered.add(name.removesuffix(".__init__"))
    # The runtime only tells the compiler this CPU's tier, which the key holds by name.
    assert len(imported) > 20
    assert {x for x in imported - covered if not x.startswith("tvm_attn.runtime")} == set()


@pytest.mark.parametrize(
    "name",
    [
        "spec.py",
        "kernels/new/deeper/part.py",
        "schedules/decisions.py",
        "schedules/x86/new/part.ll",
        "native/new.h",
        "compiler/link.py",
    ],
)
def test_a_change_at_any_depth_is_a_new_key(package, name):
    before = digests()
    (package / name).parent.mkdir(parents=True, exist_ok=True)
    (package / name).write_text("changed")
    assert not set(before) & set(digests())


def test_a_moved_file_is_a_new_key(package):
    before = digests()
    (package / "kernels/__init__.py").rename(package / "kernels/__init__.pyi")
    assert not set(before) & set(digests())


def test_a_cuda_schedule_shapes_only_cuda_kernels(package):
    cpu, cuda = digests()
    (package / "schedules/cuda/new.py").touch()
    assert digests()[0] == cpu
    assert digests()[1] != cuda


def test_bytecode_and_the_package_s_place_do_not_count(package):
    (package / "kernels/__pycache__").mkdir()
    (package / "kernels/__pycache__/part.pyc").touch()
    copied = digests()
    sources.PACKAGE = PACKAGE
    assert digests() == copied
