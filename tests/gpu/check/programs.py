"""The small programs that the steps start, by the names of their functions."""

import sys
from dataclasses import replace


def main_kernels():
    """Launches the forward, backward and decoding kernels once each, for the profiler."""
    import torch

    import tvm_attn

    q, k, v = torch.randn(3, 4, 16, 4096, 128, dtype=torch.float16, device="cuda")
    out = tvm_attn.attention(q.requires_grad_(), k, v)
    out.backward(v)
    tvm_attn.decode(q.detach()[:, :, :1], k, v, torch.full((4,), 4096, device="cuda"))
    tvm_attn.synchronize()


def bench_on_cpu():
    from tvm_attn.cli.main import main

    groups = ["--group", "prefill", "decode", "backward", "--dtype", "bfloat16"]
    return main(["bench", *groups, "--case", "1,32,8,", "--rounds", "2", "--json"])


def bench_on_gpu(group):
    """The command as it is. For the emulator the shapes shrink, and the peers take the CPU."""
    from tests.gpu.machine import emulated_driver
    from tvm_attn.cli.main import main

    if emulated_driver():
        _shrink_the_benchmark()
    return main(["bench", "--cuda", "--json", "--group", group])


def _shrink_the_benchmark():
    import pytest

    from tests.gpu.machine import pretend_torch_has_gpu
    from tvm_attn.bench import gpu, gpu_cases

    def shrunk(case):
        _, heads, kv_heads, queries, _, width = case.shape
        return replace(case, shape=(1, heads // kv_heads, 1, min(queries, 80), 80, width))

    patch, cases, race = pytest.MonkeyPatch(), gpu_cases.cases, gpu.Race
    pretend_torch_has_gpu(patch)
    patch.setattr(gpu_cases, "cases", lambda *which: [*dict.fromkeys(map(shrunk, cases(*which)))])
    patch.setattr(gpu, "Race", lambda rounds: race(1, "cpu"))


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]))
