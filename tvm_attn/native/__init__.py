"""The C code around the kernels, and the headers that Python writes for it.

`launcher.c` runs a CPU kernel on threads, and `cuda_entry.c` launches a CUDA kernel. `guard.c`
checks the types of a kernel's arguments. `entry/` is the one checked entry on tensors. A bundle
reaches it through `module/`. The Relax VM (`vm.c`), compiled models and ONNX Runtime reach it
through `attend.c`, whose calls `record.c` notes. `builds.c` picks among a kernel's tiers for the
first two. `remote.c` times kernels on another machine.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
LAUNCHER_SOURCE = FOLDER / "launcher.c"
LAUNCHER_OPTIONS = ("-std=gnu11", "-pthread")
