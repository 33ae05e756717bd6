"""Opens a folder of precompiled kernels."""

from __future__ import annotations

import functools
import hashlib
import json
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm_attn import parameters
from tvm_attn.parameters import ARGUMENTS, FIXES, REVISION, parameters_of
from tvm_attn.runtime import cpu
from tvm_attn.runtime.device import DeviceKernel
from tvm_attn.runtime.library import Kernel, Launcher
from tvm_attn.spec import CUDA_TARGETS, TARGETS, KernelSpec
from tvm_attn.tiers import TIERS, with_fallbacks

FORMAT = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Entry:
    """A file of the bundle."""

    file: str
    size: int
    sha256: str

    @classmethod
    def of(cls, name: str, content: bytes) -> Entry:
        return cls(name, len(content), hashlib.sha256(content).hexdigest())


def file_name(name: str, sha256: str) -> str:
    """The digest in the name keeps a running process from mistaking a new file for the old."""
    return f"{name}-{sha256[:12]}.so"


def calling_convention(revision: int = REVISION) -> dict[str, Any]:
    """Describes the calling convention in the form that a manifest holds."""
    lists = {
        "common": parameters.COMMON_PARAMETERS,
        "cuda": parameters.CUDA_PARAMETERS,
        **{op: parameters_of(op, revision) for op in ARGUMENTS},
    }
    return {
        "revision": revision,
        "entry": parameters.ENTRY_SYMBOL,
        "type_codes": parameters.TYPE_CODES,
        "parameters": {op: [f"{kind} {name}" for name, kind in x] for op, x in lists.items()},
    }


class Bundle:
    """A folder that `tvm-attn build` wrote. Each file's digest is checked before it is loaded."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.resolve()
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            self._read(manifest)
        except OSError as error:
            raise self._error(f"cannot read {MANIFEST}: {error.strerror}") from None
        except (
            json.JSONDecodeError,
            UnicodeError,
            LookupError,
            TypeError,
            AttributeError,
        ) as error:
            raise self._error(f"{MANIFEST} is damaged ({type(error).__name__}: {error})") from None

    def _read(self, manifest: dict[str, Any]) -> None:
        made_by = f"tvm-attn {manifest.get('version', 'of a later release')} made it"
        if manifest["format"] != FORMAT:
            raise self._error(f"it has format {manifest['format']}, not {FORMAT}: {made_by}")
        if manifest["machine"] != platform.machine():
            raise self._error(f"it is for {manifest['machine']}, and this is {platform.machine()}")
        self.launcher_entry = Entry(**manifest["launcher"])
        self.revision: int = manifest["calling_convention"]["revision"]
        if self.revision not in range(1, REVISION + 1):
            raise self._error(f"its kernels are called in another way: {made_by}")
        self.entries = dict(self._read_kernel(one, made_by) for one in manifest["kernels"])
        expected = calling_convention(self.revision)["parameters"]
        used = {"common", *(spec.op for spec in self.entries)}
        used |= {"cuda" for spec in self.entries if spec.is_cuda}
        for op in used:
            if expected.get(op) != manifest["calling_convention"]["parameters"][op]:
                raise self._error(f"{MANIFEST} lists other parameters ({op}) than its kernels take")

    def _read_kernel(self, listed: dict[str, Any], made_by: str) -> tuple[KernelSpec, Entry]:
        entry = Entry(listed["file"], listed["size"], listed["sha256"])
        try:
            spec = KernelSpec.from_json(listed["spec"])
        except (TypeError, ValueError):
            raise self._error(f"it has the unknown kernel {entry.file}: {made_by}") from None
        self.path(entry)
        # A file's name spells all of its spec, and so shows whether either has been edited.
        if entry.file != file_name(spec.name, entry.sha256):
            raise self._error(f"{MANIFEST} is damaged: it lists {entry.file} as {spec.name}")
        return spec, entry

    def missed_fixes(self) -> list[str]:
        """Returns the faults of these kernels that later revisions have mended."""
        return [
            fix.text
            for fix in FIXES
            if fix.revision > self.revision
            and any(x.op in fix.ops and (x.is_cuda or not fix.is_gpu_only) for x in self.entries)
        ]

    def check_files(self) -> None:
        for entry in (self.launcher_entry, *self.entries.values()):
            path = self.path(entry)
            if not path.is_file():
                raise self._error(f"{entry.file} is missing")
            if (size := path.stat().st_size) != entry.size:
                raise self._error(f"{entry.file} has {size} bytes, not {entry.size}: it is cut off")

    def path(self, entry: Entry) -> Path:
        path = (self.folder / str(entry.file)).resolve()
        if not path.is_relative_to(self.folder):
            raise self._error(f"the path {entry.file!r} leaves the folder")
        return path

    def verified(self, entry: Entry) -> Path:
        """Returns the file's path, after checking its digest."""
        path = self.path(entry)
        if not path.is_file() or Entry.of(entry.file, path.read_bytes()) != entry:
            raise self._error(f"{entry.file} does not match its checksum")
        return path

    def tiers(self) -> list[str]:
        return [tier for tier in TARGETS if any(spec.target == tier for spec in self.entries)]

    def require_tier(self, best: str) -> None:
        """Raises if no kernel here runs on a CPU whose best tier is `best`."""
        if self.entries and not set(self.tiers()) & {*_up_to(best), *CUDA_TARGETS}:
            needs = f"its kernels need {' or '.join(self.tiers())}, and this CPU's tier is {best}"
            raise self._error(f"{needs}; build it with --target {best} or --target x86")

    def best_for(self, spec: KernelSpec, best: str) -> KernelSpec | None:
        """Returns the same kernel on the highest tier that the bundle has, up to `best`."""
        candidates = (replace(spec, target=x).on_lowest_tier() for x in reversed(_up_to(best)))
        return next(filter(self.entries.__contains__, candidates), None)

    def kernel(self, spec: KernelSpec) -> Kernel | DeviceKernel:
        """Loads a kernel, which takes the parameters of the bundle's `revision`."""
        try:
            path = self.verified(self.entries[spec])
            if spec.is_cuda:
                return DeviceKernel(path, spec.op, self.revision)
            return Kernel(path, parameters_of(spec.op, self.revision), self._launcher)
        except OSError as error:
            raise self._error(f"{error}; build it on a system no newer than this one") from None

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.verified(self.launcher_entry))

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"the bundle {self.folder}: {problem}")


def _up_to(best: str) -> list[str]:
    """Returns the targets up to `best` that run here, lowest first."""
    targets = list(TIERS if best in TIERS else CUDA_TARGETS)
    lower = targets[: targets.index(best) + 1]
    if best in CUDA_TARGETS:
        return lower
    implied = {tier.name for tier in with_fallbacks(best)}
    return [tier for tier in lower if tier in implied or cpu.runs(tier)]
