"""The plugin is installed with the package, so it must not disturb a vLLM that has not asked."""

import importlib.metadata
import sys
import tomllib
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from tvm_attn.vllm import register


def test_vllm_finds_the_plugin():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ((name, value),) = project["entry-points"]["vllm.general_plugins"].items()
    assert importlib.metadata.EntryPoint(name, value, "").load() is register


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_it_does_nothing_unless_asked(monkeypatch, caplog, setting):
    monkeypatch.setitem(sys.modules, "vllm", None)  # Importing it would raise.
    monkeypatch.delenv("TVM_ATTN_VLLM", raising=False)
    if setting is not None:
        monkeypatch.setenv("TVM_ATTN_VLLM", setting)
    register()
    assert not caplog.records


@pytest.mark.parametrize(
    ("version", "is_cpu", "architecture", "reason"),
    [
        ("0.33.0", True, "x86", "this is vLLM 0.33.0"),
        ("0.3.2", True, "x86", "needs 0.32"),
        ("dev", True, "x86", "needs 0.32"),
        ("0.32.1+cu130", False, "x86", "x86 CPUs only"),
        ("0.32.0+cpu", True, "arm", "x86 CPUs only"),
    ],
)
def test_an_unknown_vllm_is_left_alone(monkeypatch, version, is_cpu, architecture, reason):
    platform = SimpleNamespace(is_cpu=lambda: is_cpu, get_cpu_architecture=lambda: architecture)
    platforms = SimpleNamespace(current_platform=platform, CpuArchEnum=SimpleNamespace(X86="x86"))
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    monkeypatch.setenv("TVM_ATTN_VLLM", "1")
    warnings = []
    monkeypatch.setattr("tvm_attn.vllm.logger.warning", lambda text, x: warnings.append(text % x))
    register()
    assert len(warnings) == 1 and reason in warnings[0]
