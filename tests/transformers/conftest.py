import gc

import pytest
import torch

import tvm_attn.transformers

tvm_attn.transformers.register()


@pytest.fixture(autouse=True)
def _no_full_collection(monkeypatch):
    """`generate_batch` ends with one, which takes longer than a tiny model's whole run."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield
