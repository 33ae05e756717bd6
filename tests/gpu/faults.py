"""Plants a fault in the kernel of a call, to show that the emulator would catch it."""

import re

import pytest

from tests.gpu.machine import emulated_driver
from tvm_attn.ops import call
from tvm_attn.ops.lookup import find_kernel
from tvm_attn.runtime.calling import NamedKernel
from tvm_attn.runtime.device import DeviceKernel
from tvm_attn.spec import KernelSpec


def require_planting():
    if not emulated_driver():
        pytest.skip("a real GPU may hang on these")
    pytest.importorskip("tvm")


def planted(spec, removed, folder):
    """Returns the spec's kernel without the statements that match."""
    require_planting()
    from tvm_attn.compiler import build_cuda, records

    generated = build_cuda.build_module(spec, records.decisions_for(spec))
    source, count = re.subn(removed, "", generated.source)
    if not count:
        raise LookupError(f"the kernel has no {removed}")
    build_cuda.export(spec, generated._replace(source=source), folder / "broken.so")
    return NamedKernel(spec.op, DeviceKernel(folder / "broken.so", spec.op))


def assert_caught(check, removed, folder, only=None):
    """`check` has to pass, and to fail once the pattern `removed` is cut out of its kernel.

    If it calls several operators, `only` names the one to break.
    """
    require_planting()

    def broken(op, dtype, dims, mask, softcap, target):
        if only and op != only:
            return find_kernel(op, dtype, dims, mask, softcap, target)
        return planted(KernelSpec(op, dtype, *dims, target.tier, mask, softcap), removed, folder)

    check()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception) as caught:
        patch.setattr(call, "find_kernel", broken)
        check()
    assert caught.type is AssertionError or "the emulator found" in str(caught.value)
