"""Two gloo processes on loopback."""

import datetime

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tvm_attn.distributed
from tests.support import assert_right, finish, normal, operands, start_python
from tvm_attn import reference
from tvm_attn.runtime.tensors import describe, numpy_dtype

TOTALS = np.array([700, 300, 40, 0])


def check_shards(rank, name, first_lengths, L, **options):
    q, k, v = operands(numpy_dtype(name), B=4, L=L, S=700)
    starts = first_lengths * rank
    lengths = TOTALS - first_lengths if rank else first_lengths
    shards = [
        np.stack([np.roll(x[b], -starts[b], 1) for b in range(4)])[:, :, : max(lengths)]
        for x in (k, v)
    ]
    tensors = [torch.from_numpy(x.astype("f8")).to(getattr(torch, name)) for x in (q, *shards)]
    placed = {"later_keys": torch.from_numpy(TOTALS - starts - lengths)} if L > 1 else {}
    results = tvm_attn.distributed.decode(
        *tensors, torch.from_numpy(lengths), **placed, **options, return_lse=True
    )
    views = [describe("result", x) for x in results]
    assert_right(*(view.numpy() for view in views), reference.decode, q, k, v, TOTALS, **options)


def run_rank(rank, store):
    wait = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{store}", wait, world_size=2, rank=rank)
    for name in ("float32", "bfloat16"):
        for first_lengths in (np.array([350, 299, 0, 0]), TOTALS, 0 * TOTALS):
            check_shards(rank, name, first_lengths, 1, sinks=normal((4,)))
            check_shards(rank, name, first_lengths, 3, window=(400, 0))
    check_shards(rank, "float32", TOTALS // 2, 2, sinks=normal((4,)), mask=np.zeros(1, bool))

    q, k, v = map(torch.from_numpy, operands(L=1))
    huge, lengths = torch.full((1,), -1e30), torch.tensor([100, 100] if rank else [50, 50])
    shards = (x[:, :, 50 * rank :] for x in (k, v))
    out = tvm_attn.distributed.decode(q, *shards, lengths, mask=huge)
    torch.testing.assert_close(out[:, ::2, 0], v.mean(2))

    with pytest.raises(ValueError, match="lengths: got 999" if rank else "rank 1 refused"):
        tvm_attn.distributed.decode(q, k, v, torch.tensor([1, 999 * rank]))
    with pytest.raises((TypeError, ValueError), match="v_cache" if rank else "rank 1 refused"):
        tvm_attn.distributed.decode(q, k, None if rank else v, torch.tensor([1, 1]))
    with pytest.raises(ValueError, match="q, v_cache: got B, H"):
        tvm_attn.distributed.decode(q[:, : 2 + 2 * rank], k, v, torch.tensor([1, 1]))
    with pytest.raises(ValueError, match="later_keys: got None"):
        tvm_attn.distributed.decode(q, k, v, torch.tensor([1, 1]), window=(5, 0))
    dist.destroy_process_group()


def test_two_ranks_with_uneven_and_empty_shards(tmp_path):
    code = "from tests.test_distributed import run_rank; run_rank({}, {!r}); print('done')"
    ranks = [
        start_python(code.format(rank, str(tmp_path / "store")), GLOO_SOCKET_IFNAME="lo")
        for rank in range(2)
    ]
    assert [finish(rank)[0].split()[-1] for rank in ranks] == ["done", "done"]
