"""The kit that travels to the GPU. It holds CUDA source, since TVM is too large to take along."""

import gzip
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tvm_attn import __version__
from tvm_attn.compiler import bundling, link_cuda
from tvm_attn.compiler.folders import write_whole
from tvm_attn.parameters import REVISION
from tvm_attn.runtime.bundle import MANIFEST, Entry
from tvm_attn.runtime.recording import Shape
from tvm_attn.spec import KernelSpec
from tvm_attn.tuning.measure import CANDIDATES, Exported, listing_of

INDEX = "index.json"


@dataclass
class Source:
    """One kernel of the kit, and the steps that need it."""

    spec: dict
    decisions: dict
    names: list
    file: str
    steps: list

    @property
    def kernel(self):
        return KernelSpec.from_json(self.spec)


class Kit:
    def __init__(self, folder):
        self.folder = folder
        self.sources = folder / "sources"
        self.cpu_kernels = folder / "cpu"
        self.packages = folder / "packages"

    def read(self):
        if not (self.folder / INDEX).exists():
            raise SystemExit(f"{self.folder} is not prepared; run scripts/gpu-check prepare")
        return json.loads((self.folder / INDEX).read_text())

    def build(self, steps, work):
        """Links what these steps need into `work`, on all cores. Returns the errors."""
        index = self.read()
        wanted = [x for x in (Source(**x) for x in index["sources"]) if {*x.steps} & {*steps}]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            files = {x.file: x for x in wanted}
            errors = [x for x in pool.map(lambda x: self._link(x, work), files.values()) if x]
        linked = [x for x in wanted if (work / x.file).exists()]
        in_use = {x.kernel: (work / x.file).read_bytes() for x in linked if x.steps != ["tune"]}
        bundling.add(work, in_use, __version__)
        shapes = [Shape(*x) for x in index["shapes"]]
        for spec in {x.kernel for x in linked if x.steps == ["tune"]}:
            own = [x for x in linked if x.steps == ["tune"] and x.kernel == spec]
            _export(work / "candidates" / spec.name, spec, shapes, own, work)
        return errors

    def bundles(self, work):
        return [x for x in (work, self.cpu_kernels) if (x / MANIFEST).exists()]

    def _link(self, source, work):
        library = work / source.file
        for suffix in (link_cuda.SOURCE, link_cuda.PLAN):
            part = library.with_suffix(suffix)
            part.write_bytes(gzip.decompress((self.sources / f"{part.name}.gz").read_bytes()))
        try:
            link_cuda.link_parts(source.kernel, source.names, library)
        except RuntimeError as error:
            return f"{source.kernel.name} with {source.decisions}: {error}"
        return None


def _export(folder, spec, shapes, sources, work):
    """Lays out one kernel's candidates as `tvm-attn tune --export` does."""
    folder.mkdir(parents=True)
    for source in sources:
        (folder / source.file).symlink_to(work / source.file)
    files = [Entry.of(x.file, (work / x.file).read_bytes()) for x in sources]
    exported = Exported(spec, shapes, [x.decisions for x in sources], files, REVISION)
    (folder / CANDIDATES).write_bytes(listing_of([exported]))


def store(parts, folder):
    """Packs a kernel's parts into the folder, and returns the name of its library.

    Kernels with the same code get the same name, and so are compiled once.
    """
    contents = {x: parts.with_suffix(x).read_bytes() for x in (link_cuda.SOURCE, link_cuda.PLAN)}
    name = hashlib.sha256(b"".join(contents.values())).hexdigest()[:16]
    for suffix, content in contents.items():
        write_whole(folder / f"{name}{suffix}.gz", gzip.compress(content))
    return f"{name}.so"
