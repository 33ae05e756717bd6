"""Builds the library of custom operators, which holds the kernels of one model."""

from __future__ import annotations

import hashlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from tvm_attn.compiler import cache, entry
from tvm_attn.compiler.link import link
from tvm_attn.native import header
from tvm_attn.parameters import PARAMETERS, TYPE_CODES
from tvm_attn.spec import TARGETS, KernelSpec

FILE = "tvm_attn_ort.so"
_SOURCES = Path(__file__).with_name("operators")
_ABSENT = -1


class Library(NamedTuple):
    domain: str  # under which it registers the operators
    specs: list[KernelSpec]

    def build(self) -> bytes:
        kernels = {}
        for spec in sorted(self.specs, key=lambda x: (-TARGETS.index(x.target), x.name)):
            with cache.kernel_file(spec) as path:
                kernels[spec] = path.read_bytes()
        sources = {x.name: x.read_bytes() for x in sorted(_SOURCES.iterdir())}
        table = _table(self.domain, list(kernels))
        digests = [hashlib.sha256(x).digest() for x in (*sources.values(), *kernels.values())]

        def make(output: Path) -> None:
            files = {f"kernel{n}": code for n, code in enumerate(kernels.values())}
            files |= {"table.c": table.encode(), "operators.o": _operators(sources)}
            with tempfile.TemporaryDirectory(prefix="tvm-attn-") as folder:
                for name, content in files.items():
                    Path(folder, name).write_bytes(content)
                # The library is never unloaded, since the session's threads keep its workspaces.
                options = ["-fvisibility=hidden", "-Wl,-z,nodelete", "-pthread", "-ldl", "-lm"]
                options += [f"-I{_SOURCES}", f"-Wa,-I{folder}"]
                link(Path(folder, "table.c"), output, f"{folder}/operators.o", *options)

        return cache.built("tvm_attn_ort", (table, digests), make)


def _operators(sources: dict[str, bytes]) -> bytes:
    """Returns the object that all models share, which takes far longer to compile than to link."""

    def make(output: Path) -> None:
        files = {"targets.h": header.targets().encode()}
        entry.compile_source(_SOURCES / "operators.c", output, files, "-fvisibility=hidden", "-c")

    return cache.built("operators", sources, make)


def _table(domain: str, specs: list[KernelSpec]) -> str:
    """Returns the C source that defines what `embedded.h` declares."""
    lines = ['#include "embedded.h"', f"const char DOMAIN_NAME[] = {json.dumps(domain)};"]
    rows = []
    for n, spec in enumerate(specs):
        assembly = f'.pushsection .rodata\ncode{n}: .incbin "kernel{n}"\nend{n}:\n.popsection'
        lines.append(f"__asm__({json.dumps(assembly)});")
        lines.append(f"HIDDEN extern const char code{n}[], end{n}[];")
        mask = TYPE_CODES[spec.mask] if spec.mask else _ABSENT
        tier = 0 if spec.modelled else TARGETS.index(spec.target)  # This CPU runs a modelled one.
        row = [list(PARAMETERS).index(spec.op), TYPE_CODES[spec.dtype], spec.head_dim]
        row += [spec.value_dim, mask, int(spec.softcap), tier]
        rows.append(f"{{{', '.join(map(str, row))}, code{n}, end{n}}},")
    lines += ["const Embedded EMBEDDED[] = {", *rows, "{0}};", f"void *LOADED[{len(specs) + 1}];"]
    return "\n".join(lines) + "\n"
