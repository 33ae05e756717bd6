"""An emulator of a GPU on x86: a stand-in for nvcc, and one for the driver."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.gpu.emulator import nvcc
from tvm_attn.compiler.folders import cache_folder

HERE = Path(__file__).parent
NVCC = shlex.join([sys.executable, "-IS", str(HERE / "nvcc.py")])


def why_not():
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        return "there is no GPU, and its emulator needs g++ on x86"
    return None


def start():
    """From now on, this process and its children take the emulator for the GPU."""
    digest = hashlib.sha256(b"".join(x.read_bytes() for x in sorted(HERE.glob("*.[ch]*"))))
    library = cache_folder() / f"emulator-{digest.hexdigest()[:12]}" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        fresh = library.with_suffix(f".{os.getpid()}")
        options = [*nvcc.FLAGS, "-O3", "-Wl,-soname,libcuda.so.1", "-fno-semantic-interposition"]
        subprocess.run(["g++", *options, HERE / "driver.cc", "-o", fresh], check=True)
        fresh.rename(library)
    folders = [str(library.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ.update(NVCC=NVCC, LD_LIBRARY_PATH=os.pathsep.join(folders))
    return ctypes.CDLL(str(library))
