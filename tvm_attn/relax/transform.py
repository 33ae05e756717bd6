"""The pass that sends attention to the kernels, for any Relax pipeline."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tvm
from tvm import relax

from tvm_attn.native import FOLDER, header
from tvm_attn.relax import native, targets
from tvm_attn.relax.fusion import Fusion
from tvm_attn.relax.graph import Unfusable
from tvm_attn.relax.site import Site
from tvm_attn.runtime.cpu import Target
from tvm_attn.runtime.report import Report

_LINKED = "tvm_attn.linked"  # the module's attribute that names the functions it has been given


@tvm.transform.module_pass(opt_level=0, name="FuseAttention")
class FuseAttention:
    """Replace attention by calls of compiled kernels, which become part of the module.

    Run it before `LegalizeOps`. Afterwards, `report` says what it fused, what it left and why.

    Args:
        target: a TVM target, a CPU tier, "cuda-sm80" or "cuda-sm90". By default the current TVM
            target, else that of the module's virtual device, else this CPU.
    """

    def __init__(self, target: str | tvm.target.Target | None = None) -> None:
        self.target = None if target is None else targets.resolve(target)
        self.report = Report()

    def transform_module(
        self, module: tvm.IRModule, _context: tvm.transform.PassContext
    ) -> tvm.IRModule:
        target = self.target or targets.implied_by(module)

        def accept(_anchor: object, site: Site, _bindings: object) -> None:
            if site.dtype == "float64" and site.spec(target).is_cuda:
                raise Unfusable("there is no float64 kernel for CUDA")

        module = module.clone()
        fusion = Fusion(accept=accept)
        for name, function in list(module.functions.items()):
            if isinstance(function, relax.Function) and "Codegen" not in (function.attrs or {}):
                before = len(fusion.report.fused)
                rewritten = fusion.rewrite(function)
                if len(fusion.report.fused) > before:
                    module[name] = relax.BlockBuilder(module).normalize(rewritten)
        self.report = fusion.report
        attrs = dict(module.attrs or {})
        linked = list(attrs.get(_LINKED, ()))
        new = {name: site for name, site in fusion.sites.items() if name not in linked}
        if not new:
            return module
        libraries = [*attrs.get("external_mods", ()), *(_library(x, target) for x in new.values())]
        return module.with_attr("external_mods", libraries).with_attr(_LINKED, [*linked, *new])


def _library(site: Site, target: Target) -> tvm.runtime.Module:
    spec = site.spec(target)
    definitions = {
        "FUNCTION": f"__tvm_ffi_{site.name}",
        "SITE_WORDS": ", ".join(f"{word % 2**64}u" for word in site.words()),
        "INPUTS": 3 + len(site.extras),
        "ON_CUDA": int(spec.is_cuda),
        # Each object has its own launcher, and several are linked together.
        **{f"tvm_attn_{x}": f"{site.name}_{x}" for x in ("call", "parallel_launch")},
    }
    files = {"site.h": header.defines(definitions).encode(), "kernel_builds": native.builds(spec)}
    with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
        path = Path(folder, f"{site.name}.o")
        path.write_bytes(native.build(FOLDER / "vm.c", "-c", files=files))
        return tvm.runtime.load_static_library(str(path), [site.name])
