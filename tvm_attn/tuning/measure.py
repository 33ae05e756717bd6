"""Times the candidates of `tvm-attn tune --export DIR` on this GPU, and writes DIR/times.json."""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_attn.parameters import REVISION
from tvm_attn.runtime.bundle import Entry
from tvm_attn.runtime.recording import Shape
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.trials import Candidate, GpuMachine, Problems, WrongResult

FORMAT = 1
CANDIDATES = "candidates.json"
TIMES = "times.json"
DAMAGE = (ValueError, TypeError, LookupError, AttributeError)


@dataclass(frozen=True)
class Exported:
    """The exported candidates of one kernel, of which the first is the one in use."""

    spec: KernelSpec
    shapes: list[Shape]
    decisions: list[dict[str, int]]
    files: list[Entry]
    revision: int  # This is the revision of the files' calling convention.


def listing_of(kernels: list[Exported]) -> bytes:
    """Returns the content of candidates.json."""
    listed = [
        {
            "spec": one.spec.as_json(),
            "shapes": one.shapes,
            "candidates": [
                {"decisions": decisions, "library": vars(entry)}
                for decisions, entry in zip(one.decisions, one.files, strict=True)
            ],
        }
        for one in kernels
    ]
    listing = {"format": FORMAT, "revision": REVISION, "kernels": listed}
    return json.dumps(listing, indent=1).encode()


def read_json(path: Path) -> tuple[Any, str]:
    """Returns the content of candidates.json or times.json, and its digest."""
    content = path.read_bytes()
    try:
        found = json.loads(content)
        version = found["format"]
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version!r}, but this release reads {FORMAT}")
    return found, hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()


def read_exported(folder: Path) -> tuple[list[Exported], str]:
    found, digest = read_json(folder / CANDIDATES)
    if (revision := found.get("revision", 1)) not in range(1, REVISION + 1):
        raise ValueError(f"{folder / CANDIDATES} lists kernels of a later release")
    try:
        exported = [
            Exported(
                KernelSpec.from_json(one["spec"]),
                [*map(_shape, one["shapes"])],
                [dict(x["decisions"]) for x in one["candidates"]],
                [Entry(**x["library"]) for x in one["candidates"]],
                revision,
            )
            for one in found["kernels"]
        ]
        if not exported or not all(one.spec.is_cuda and one.files for one in exported):
            raise ValueError("a kernel with no candidate for a GPU")
    except DAMAGE as error:
        raise ValueError(
            f"{folder / CANDIDATES} is damaged ({type(error).__name__}: {error})"
        ) from None
    return exported, digest


def _shape(values: list[Any]) -> Shape:
    shape = Shape(*values)
    if (
        not all(type(size) is int and size > 0 for size in shape.sizes)
        or shape.heads % shape.kv_heads
    ):
        raise ValueError(f"no call has the shape {values}")
    return shape


def measure(folder: Path, rounds: int, output: Path) -> None:
    exported, digest = read_exported(folder)
    seconds = []
    for entry in (entry for kernel in exported for entry in kernel.files):
        if Entry.of(entry.file, (folder / Path(entry.file).name).read_bytes()) != entry:
            raise ValueError(f"{folder / entry.file} does not match its checksum")
    for kernel in exported:
        print(kernel.spec.name, file=sys.stderr, flush=True)
        problems = Problems(
            kernel.spec, GpuMachine(kernel.spec.target, kernel.revision), kernel.shapes
        )
        candidates = [_admit(problems, folder / Path(entry.file).name) for entry in kernel.files]
        right = [x for x in candidates if x]
        times = iter(problems.race(right, range(rounds)).sum(axis=2).T.tolist() if right else ())
        seconds.append([next(times) if x else None for x in candidates])
    report = {
        "format": FORMAT,
        "candidates": digest,
        "gpu": problems.machine.cpu,
        "seconds": seconds,
    }
    output.write_text(json.dumps(report))


def _admit(problems: Problems, library: Path) -> Candidate | None:
    try:
        return problems.admit(library.absolute(), library.name)
    except WrongResult as error:
        print(f"dropped a candidate: {error}", file=sys.stderr)
        return None


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tvm_attn.measure", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--rounds", type=int, default=21, choices=range(1, 1000), metavar="N")
    parser.add_argument("-o", "--output", type=Path, help="another place for the times")
    options = parser.parse_args(arguments)
    try:
        measure(options.folder, options.rounds, options.output or options.folder / TIMES)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"tvm_attn.measure: {error}", file=sys.stderr)
        return 1
    return 0
