"""The choice of a tier."""

import pytest

from tests.support import run_python
from tvm_attn.runtime import cpu

HASWELL = {"ssse3", "sse4_1", "sse4_2", "popcnt", "avx", "avx2", "fma", "f16c"}
HASWELL |= {"bmi1", "bmi2", "abm", "movbe"}
SKYLAKE = HASWELL | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
CALL = "from tests.support import *; check(*operands())"


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ({"fp", "asimd"}, "generic"),
        (HASWELL - {"fma"}, "generic"),
        (HASWELL, "avx2"),
        (HASWELL | {"avx512f", "avx512cd"}, "avx2"),
        (HASWELL | {"avx512_bf16"}, "avx2"),
        (HASWELL | {"avx_vnni"}, "avx2_vnni"),
        (SKYLAKE, "avx512"),
        (SKYLAKE | {"avx512_vnni"}, "avx512_vnni"),
        (SKYLAKE | {"avx512_vnni", "avx512_bf16", "amx_bf16"}, "avx512_bf16"),
        (SKYLAKE | {"avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"}, "amx"),
    ],
)
def test_the_tier_follows_the_flags(flags, best):
    assert cpu.tiers_for(flags)[-1] == best


def test_avx512_does_not_imply_avx_vnni():
    assert "avx2_vnni" not in cpu.tiers_for(SKYLAKE | {"avx512_vnni"})
    assert "avx2_vnni" in cpu.tiers_for(SKYLAKE | {"avx512_vnni", "avx_vnni"})


def test_a_lower_tier_can_be_forced(tmp_path):
    _, errors = run_python(CALL, TVM_ATTN_TARGET="generic", TVM_ATTN_CACHE=tmp_path)
    assert "compiling attention-float32-d32-generic" in errors


def test_an_unknown_tier_is_refused():
    _, errors = run_python(CALL, succeeds=False, TVM_ATTN_TARGET="sse9")
    assert "TVM_ATTN_TARGET: 'sse9' is not a tier" in errors


def test_a_tier_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(cpu, "_cpuinfo", lambda: {"flags": " ".join(HASWELL)})
    with pytest.raises(ValueError, match="'avx512' needs instructions that this CPU lacks"):
        cpu.require_tier("avx512", "TVM_ATTN_TARGET")
