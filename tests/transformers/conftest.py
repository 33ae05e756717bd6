import pytest
import torch

import tvm_attn.transformers

tvm_attn.transformers.register()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield
