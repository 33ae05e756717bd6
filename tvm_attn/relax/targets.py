"""Which kernels suit a TVM target."""

from __future__ import annotations

import tvm

from tvm_attn.runtime.cpu import Target, current_target
from tvm_attn.spec import TARGETS, on_x86
from tvm_attn.tiers import TIERS

_CUDA = {"cuda-sm90": range(90, 91), "cuda-sm80": range(80, 1000)}


def resolve(target: str | tvm.target.Target) -> Target:
    """Returns the kernels' target for a name or a TVM target."""
    if isinstance(target, str) and target in TARGETS:
        return Target(target)
    if target == "host":
        return current_target()
    expected = f"expected an llvm or cuda target, or one of {', '.join(TARGETS)}"
    try:
        target = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError):
        raise ValueError(f"target: got {target!r}, {expected}") from None
    if target.kind.name == "cuda":
        arch = str(target.attrs.get("arch", ""))
        number = int("".join(filter(str.isdigit, arch)) or 0)
        if found := next((name for name, numbers in _CUDA.items() if number in numbers), None):
            return Target(found)
        raise ValueError(f"target: got the arch {arch!r}, expected sm_80 or later")
    if target.kind.name != "llvm":
        raise ValueError(f"target: got {target.kind.name!r}, {expected}")
    if not on_x86() or target.attrs.get("mcpu", "generic") in ("", "generic"):
        return current_target()
    has = tvm.target.codegen.target_has_features
    return Target([x for x in TIERS if all(has(one, target) for one in _features(x))][-1])


def implied_by(module: tvm.IRModule) -> Target:
    """Returns the current TVM target, else that of the module's device, else this CPU."""
    devices = dict(module.global_infos).get("vdevice", ())
    target = tvm.target.Target.current() or next((x.target for x in devices), None)
    return resolve(target or "host")


def _features(name: str) -> list[str]:
    """Returns the features of a tier, as LLVM names them."""
    tier = TIERS[name]
    needs = {"avx2": tier.vector_bytes >= 32, "avx512bw": tier.vector_bytes >= 64}
    vnni = "avx512vnni" if tier.vector_bytes >= 64 else "avxvnni"
    needs |= {vnni: tier.byte_dot, "avx512bf16": tier.bf16_dot, "amx-tile": tier.tiles}
    return [feature for feature, is_needed in needs.items() if is_needed]
