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
from tvm_attn.parameters import PARAMETERS
from tvm_attn.runtime.device import DeviceKernel
from tvm_attn.runtime.library import Kernel, Launcher
from tvm_attn.spec import CUDA_TARGETS, TARGETS, TIERS, KernelSpec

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


def calling_convention() -> dict[str, Any]:
    """As the manifest holds it. A release that changes it has to go on calling the older ones."""
    lists = {
        "common": parameters.COMMON_PARAMETERS,
        "cuda": parameters.CUDA_PARAMETERS,
        **PARAMETERS,
    }
    return {
        "revision": parameters.REVISION,
        "entry": parameters.ENTRY_SYMBOL,
        "type_codes": parameters.TYPE_CODES,
        "parameters": {op: [f"{kind} {name}" for name, kind in x] for op, x in lists.items()},
    }


class Bundle:
    """A file's digest is checked just before its code is loaded."""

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
        ours, theirs = calling_convention(), manifest["calling_convention"]
        if theirs["revision"] != ours["revision"]:
            raise self._error(f"its kernels are called in another way: {made_by}")
        self.entries: dict[KernelSpec, Entry] = {}
        for one in manifest["kernels"]:
            try:
                spec = KernelSpec.from_json(one["spec"])
            except (TypeError, ValueError):
                raise self._error(f"it has the unknown kernel {one['file']}: {made_by}") from None
            self.entries[spec] = Entry(one["file"], one["size"], one["sha256"])
        for op in {
            "common",
            *(x for spec in self.entries for x in (spec.op, *["cuda"] * spec.is_cuda)),
        }:
            if ours["parameters"].get(op) != theirs["parameters"][op]:
                raise self._error(f"its kernels take other parameters ({op}) than this release's")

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
        path = self.path(entry)
        if not path.is_file() or Entry.of(entry.file, path.read_bytes()) != entry:
            raise self._error(f"{entry.file} does not match its checksum")
        return path

    def tiers(self) -> list[str]:
        return [tier for tier in TARGETS if any(spec.target == tier for spec in self.entries)]

    def require_tier(self, best: str) -> None:
        if self.entries and not set(self.tiers()) & {*_up_to(best), *CUDA_TARGETS}:
            needs = f"its kernels need {' or '.join(self.tiers())}, and this CPU's tier is {best}"
            raise self._error(f"{needs}; build it with --target {best} or --target x86")

    def best_for(self, spec: KernelSpec, best: str) -> KernelSpec | None:
        """The same kernel on the highest tier that the bundle has, up to `best`."""
        candidates = (replace(spec, target=x).on_lowest_tier() for x in reversed(_up_to(best)))
        return next(filter(self.entries.__contains__, candidates), None)

    def kernel(self, spec: KernelSpec) -> Kernel | DeviceKernel:
        try:
            if spec.is_cuda:
                return DeviceKernel(self.verified(self.entries[spec]), spec.op)
            return Kernel(self.verified(self.entries[spec]), PARAMETERS[spec.op], self._launcher)
        except OSError as error:
            raise self._error(f"{error}; build it on a system no newer than this one") from None

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.verified(self.launcher_entry))

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"the bundle {self.folder}: {problem}")


def _up_to(best: str) -> list[str]:
    targets = list(TIERS if best in TIERS else CUDA_TARGETS)
    return targets[: targets.index(best) + 1]
