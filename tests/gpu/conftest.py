import pytest

from tests.gpu.machine import emulated_driver, using_gpu
from tvm_attn.runtime import driver


@pytest.fixture
def best_target():
    emulated_driver()
    return driver.gpu(0).target.tier


@pytest.fixture
def gpu(best_target):
    """Calls do not wait, as in a user's program."""
    with using_gpu(best_target, waits=False):
        yield driver.gpu(0)
