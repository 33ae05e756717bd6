"""Writes a rewritten model, its weights and its library into a folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort import library, wire
from tvm_attn.onnx.ort.draft import Draft
from tvm_attn.onnx.ort.given import digest_of, path_or_bytes
from tvm_attn.relax.backend.output import targets_named
from tvm_attn.runtime.report import Report

MODEL = "model.onnx"


def write_folder(model: files.ModelLike, output: str | os.PathLike[str], target: str) -> Report:
    targets = targets_named(target)
    folder = Path(output)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"folder: got {str(folder)!r}, which is a file")
    given = path_or_bytes(model)
    with wire.opened(given) as content:
        draft = Draft(given, content)
        copies = _rename_external(draft)
        names = [*copies.values(), library.FILE, MODEL]
        for path in (folder / x for x in names):
            if path.exists() and any(x.exists() and path.samefile(x) for x in draft.files):
                raise ValueError(f"folder: {str(path)!r} is the model itself or its weights")
        # With the model's digest in the domain, one set of options takes any two models' libraries.
        code = draft.bind(targets, 0, digest_of(content)).build()
        folder.mkdir(parents=True, exist_ok=True)
        # No file is replaced before all are whole, and a running program keeps the old ones.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
            for source, name in copies.items():
                shutil.copyfile(source, Path(partial, name))
            Path(partial, library.FILE).write_bytes(code)
            with Path(partial, MODEL).open("wb") as file:
                graph = draft.source.model.SerializeToString()
                wire.write_model(file, graph, content, draft.weights)
            for name in names:
                Path(partial, name).replace(folder / name)
    return draft.report


def _rename_external(draft: Draft) -> dict[Path, str]:
    """Points the external weights at files beside the new model, and returns what those copy."""
    copies = dict[Path, str]()
    for tensor in draft.external:
        folder = draft.source.follow_links(tensor)
        entries = {x.key: x for x in tensor.external_data}
        path = folder / entries["location"].value
        end = sum(int(entries[x].value) for x in ("offset", "length") if x in entries)
        if not path.is_file() or path.stat().st_size < end:
            raise ValueError(f"the weight {tensor.name!r}: {path} is missing or cut off")
        entries["location"].value = copies.setdefault(path, f"{MODEL}.data{len(copies) or ''}")
    return copies
