"""Writes a rewritten model, its weights and its library into a folder."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tvm_attn.onnx.frontend import files
from tvm_attn.onnx.ort import library, wire
from tvm_attn.onnx.ort.draft import Draft
from tvm_attn.onnx.ort.given import digest_of, path_or_bytes
from tvm_attn.relax.backend.output import targets_named
from tvm_attn.runtime.report import Report

MODEL = "model.onnx"
# The library ends in this and the digests of the other files, by which a later rewrite knows them.
_LISTING = b"\ntvm-attn rewrite wrote "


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
        earlier = _check_replaceable(folder, names, draft.files)
        digests = {name: _digest(source) for source, name in copies.items()}
        # With the model's digests in the domain, one set of options takes any models' libraries.
        code = draft.bind(targets, 0, digest_of(content) + "".join(digests.values())).build()
        folder.mkdir(parents=True, exist_ok=True)
        # No file is replaced before all are whole, and a running program keeps the old ones.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
            for source, name in copies.items():
                shutil.copyfile(source, Path(partial, name))
            with Path(partial, MODEL).open("wb") as file:
                graph = draft.source.model.SerializeToString()
                wire.write_model(file, graph, content, draft.weights)
            digests[MODEL] = _digest(Path(partial, MODEL))
            listing = _LISTING + json.dumps(earlier | digests).encode()
            Path(partial, library.FILE).write_bytes(code + listing)
            for name in names:
                Path(partial, name).replace(folder / name)
    return draft.report


def _check_replaceable(folder: Path, names: list[str], sources: set[Path]) -> dict[str, str]:
    """Refuses any file that is not as a rewrite left it, and returns that rewrite's digests."""
    earlier = _listed_in(folder / library.FILE)
    for path in filter(os.path.lexists, (folder / x for x in names)):
        if path.exists() and any(x.exists() and path.samefile(x) for x in sources):
            raise ValueError(f"folder: {str(path)!r} is the model itself or its weights")
        is_listed = path.is_file() and path.name in earlier and earlier[path.name] == _digest(path)
        if not is_listed and not (earlier and path.name == library.FILE):
            raise ValueError(
                f"folder: {str(path)!r} exists, and is not as an earlier rewrite left it; "
                "choose another folder, or remove the file"
            )
    return earlier


def _listed_in(path: Path) -> dict[str, str]:
    _, found, listing = (path.read_bytes() if path.is_file() else b"").rpartition(_LISTING)
    with suppress(ValueError, TypeError):
        return dict(json.loads(listing)) if found else {}
    return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
