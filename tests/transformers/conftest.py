import gc

import pytest
import torch

import tvm_attn.transformers

tvm_attn.transformers.register()


@pytest.fixture(autouse=True)
def _few_garbage_collections(monkeypatch):
    """One takes longer than a tiny model's whole run, and `generate_batch` always ends with one."""
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    yield
    gc.set_threshold(*thresholds)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield
