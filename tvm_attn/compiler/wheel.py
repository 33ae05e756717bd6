"""Packs the runtime and a bundle as a wheel that needs no compiler."""

from __future__ import annotations

import base64
import hashlib
import io
import platform
import zipfile
from pathlib import Path

from tvm_attn.compiler.entry import module_file_names
from tvm_attn.compiler.folders import PACKAGE, write_whole
from tvm_attn.runtime.bundle import MANIFEST, Bundle

_NAME = "tvm_attn_runtime"
_SOURCES = (
    "*.py",
    "py.typed",
    "native/__init__.py",
    "native/cuda_api.py",
    "onnx/__init__.py",
    "ops/**/*.py",
    "runtime/**/*.py",
    "torch/**/*.py",
    "tracing/*.py",
    "transformers/*.py",
    "tuning/*.py",
)
_NEEDS = ("numpy>=2.2.5",)


def write(bundle: Bundle, version: str) -> Path:
    """Writes the wheel into the bundle's folder, and deletes older ones there."""
    sources = (x for pattern in _SOURCES for x in PACKAGE.glob(pattern) if x.stem != "__main__")
    files = {f"tvm_attn/{x.relative_to(PACKAGE)}": x.read_bytes() for x in sorted(sources)}
    code = map(bundle.verified, (bundle.launcher_entry, *bundle.entries.values()))
    for path in (*(bundle.folder / name for name in (MANIFEST, *module_file_names())), *code):
        files[f"tvm_attn/bundle/{path.relative_to(bundle.folder)}"] = path.read_bytes()

    # With the same version, pip would not install a rebuilt wheel.
    version += "+" + hashlib.sha256(b"".join(files.values())).hexdigest()[:8]
    tag = f"py3-none-linux_{platform.machine()}"
    about = f"{_NAME}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {_NAME}", f"Version: {version}"]
    metadata += ["Summary: tvm-attn's runtime, with precompiled kernels", "License: Apache-2.0"]
    metadata += ["Requires-Python: >=3.11", *(f"Requires-Dist: {x}" for x in _NEEDS)]
    wheel = ["Wheel-Version: 1.0", "Generator: tvm-attn", "Root-Is-Purelib: false", f"Tag: {tag}"]
    files |= {f"{about}/METADATA": _lines(metadata), f"{about}/WHEEL": _lines(wheel)}
    record = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[f"{about}/RECORD"] = _lines([*record, f"{about}/RECORD,,"])

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    path = bundle.folder / f"{_NAME}-{version}-{tag}.whl"
    write_whole(path, packed.getvalue())
    for older in set(bundle.folder.glob(f"{_NAME}-*.whl")) - {path}:
        older.unlink()
    return path


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
