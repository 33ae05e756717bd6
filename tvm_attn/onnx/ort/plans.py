"""The cache of rewritten models. An entry refers to the model's weights, and holds no large one.

With a warm cache, nothing here imports ONNX or TVM.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tvm_attn.compiler import cache
from tvm_attn.compiler.folders import PACKAGE
from tvm_attn.onnx.ort.given import digest_of
from tvm_attn.onnx.ort.library import Library
from tvm_attn.onnx.ort.wire import Content, Span
from tvm_attn.runtime.cpu import current_target
from tvm_attn.runtime.report import Report
from tvm_attn.spec import KernelSpec

_KNOWN_DOMAINS = {"", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"}


@dataclass(frozen=True)
class Origin:
    """Where a model comes from."""

    model: Path | bytes
    weights_folder: Path | None  # which the caller's options name


@dataclass(frozen=True)
class Plan:
    """All that a session needs beside the model's own files."""

    graph: bytes  # the rewritten model, without its large weights
    library: Library
    report: Report
    digest: str  # of the original model
    weights: dict[str, Span]  # in the original model
    folder: str | None  # of the external weights, unless the caller's options name it
    has_foreign_operators: bool
    # The plan holds while these files are where they were, and these weights have their values.
    locations: list[str]
    read_externally: list[dict[str, str]]
    surroundings: str


def plan_for(origin: Origin, content: Content, threads: int) -> Plan:
    digest = digest_of(content)
    identity = digest, bool(origin.weights_folder), current_target(), threads, _own_sources()

    def stored(*more: str) -> Plan:
        def write(path: Path) -> None:
            path.write_bytes(_encoded(_make(origin, content, digest, threads)))

        return _decoded(cache.built("session", (identity, more), write))

    plan = stored()
    surroundings = _surroundings(origin, plan.locations, plan.read_externally)
    return plan if surroundings == plan.surroundings else stored(surroundings)


def _make(origin: Origin, content: Content, digest: str, threads: int) -> Plan:
    from tvm_attn.onnx.frontend import files
    from tvm_attn.onnx.ort.draft import Draft

    draft = Draft(origin.model, content, origin.weights_folder)
    library = draft.bind([current_target()], threads)
    entries = (x for tensor in draft.external for x in tensor.external_data)
    locations = sorted({x.value for x in entries if x.key == "location"})
    folders = (
        set() if origin.weights_folder else set(map(draft.source.follow_links, draft.external))
    )
    if len(folders) > 1:
        raise ValueError(f"{draft.source.path}: its weights are links into several folders")
    model = draft.source.model
    domains = set(map(files.domain_of, files.nodes_of(model.graph)))
    return Plan(
        graph=model.SerializeToString(),
        library=library,
        report=draft.report,
        digest=digest,
        weights=draft.weights,
        folder=str(folders.pop()) if folders else None,
        has_foreign_operators=not domains <= {*_KNOWN_DOMAINS, library.domain},
        locations=locations,
        read_externally=draft.read_externally,
        surroundings=_surroundings(origin, locations, draft.read_externally),
    )


def _surroundings(origin: Origin, locations: list[str], tensors: list[dict[str, str]]) -> str:
    """Returns a digest of where the external files are, and of the given tensors in them."""
    path = origin.model if isinstance(origin.model, Path) else None
    folder = origin.weights_folder or (path.parent if path else None)
    if not folder or not (locations or tensors):
        return ""
    places = [folder, path or folder, *(folder / x for x in locations)]
    digest = hashlib.sha256(repr([x.resolve() for x in places]).encode())
    for tensor in tensors:
        # The rewrite or ONNX Runtime will say what is wrong with a weight.
        with suppress(OSError, LookupError, ValueError):
            digest.update(_bytes_of(tensor, folder))
    return digest.hexdigest()


def _bytes_of(tensor: dict[str, str], folder: Path) -> bytes:
    with (folder / tensor["location"]).open("rb") as file:
        file.seek(int(tensor.get("offset", 0)))
        return file.read(int(tensor.get("length", -1)))


@functools.cache
def _own_sources() -> str:
    """The cache's key has the sources of the kernels, but not those of the rewrite."""
    paths = sorted(x for name in ("onnx", "relax") for x in (PACKAGE / name).rglob("*.py"))
    return hashlib.sha256(b"".join(x.read_bytes() for x in paths)).hexdigest()


def _encoded(plan: Plan) -> bytes:
    values = dataclasses.asdict(plan)
    values["graph"] = None
    values["library"] = plan.library.domain, [(x.as_json(), x.modelled) for x in plan.library.specs]
    return json.dumps(values).encode() + b"\n" + plan.graph


def _decoded(stored: bytes) -> Plan:
    line, _, graph = stored.partition(b"\n")
    values = json.loads(line)
    domain, kernels = values["library"]
    specs = [replace(KernelSpec.from_json(x), modelled=modelled) for x, modelled in kernels]
    report = Report.from_json(values["report"])
    return Plan(**values | {"graph": graph, "library": Library(domain, specs), "report": report})
