"""Thread counts, whose threads they are, the GIL and forks."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tvm_attn
from tests.support import assert_same_bits, check, operands, run_python

COUNT = "import tvm_attn; print(tvm_attn.get_num_threads())"
PRELUDE = """
import os, numpy as np, tvm_attn
from tests.support import check, operands
inputs = operands(L=300, S=300)
def threads():
    return len(os.listdir("/proc/self/task"))
"""


def test_the_default_is_the_usable_cores():
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); "
    assert run_python(pin + COUNT, OMP_NUM_THREADS=None)[0] == "1\n"


def test_omp_num_threads():
    assert run_python(COUNT, OMP_NUM_THREADS="3,1")[0] == "3\n"
    _, errors = run_python(COUNT, succeeds=False, OMP_NUM_THREADS="many")
    assert "OMP_NUM_THREADS: got 'many'" in errors


@pytest.mark.parametrize("bad", [0, -1, 10**6, 2.0, None, True])
def test_a_bad_count_is_refused(set_threads, bad):
    with pytest.raises((ValueError, TypeError), match=r"^n: got"):
        set_threads(bad)


def test_its_own_pool_has_the_threads_asked_for():
    check(*operands())  # compiling would import torch
    code = """
before = threads()
tvm_attn.set_num_threads(5)
tvm_attn.attention(*inputs)
print(threads() - before)
"""
    assert run_python(PRELUDE + code)[0] == "4\n"


def test_pytorchs_threads_are_shared():
    code = """
import torch
tvm_attn.attention(*operands(L=1, S=1))
torch.set_num_threads(3)
torch.ones(2**22).exp()
before = threads()
tvm_attn.attention(*inputs)
print(tvm_attn.get_num_threads(), threads() - before)
"""
    assert run_python(PRELUDE + code)[0] == "3 0\n"


@pytest.mark.parametrize("first", ["", "import torch; torch.ones(2**22).exp()"])
def test_a_forked_child_and_its_parent_both_work(first):
    code = f"""
{first}
import signal
tvm_attn.set_num_threads(2)
expected = tvm_attn.attention(*inputs)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((tvm_attn.attention(*inputs) != expected).any()))
assert os.wait()[1] == 0
check(*inputs)
"""
    check(*operands())
    run_python(PRELUDE + code)


def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
import signal, sys, threading, time
import numpy.testing  # the child would wait forever for a module that the thread is importing
threading.Thread(target=tvm_attn.attention, args=inputs).start()
while "tvm" not in sys.modules:
    time.sleep(0.01)
if (child := os.fork()) == 0:
    signal.alarm(200)
    check(*inputs)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    run_python(PRELUDE + code, TVM_ATTN_CACHE=tmp_path)


def test_many_python_threads(set_threads):
    set_threads(2)
    problems = [operands(L=1 + 20 * n, S=700, seed=n) for n in range(8)]
    expected = [check(*inputs)[0] for inputs in problems]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda inputs: tvm_attn.attention(*inputs), problems * 10))
    for result, alone in zip(results, expected * 10, strict=True):
        assert_same_bits(result, alone)


def test_the_gil_is_released():
    """With switching all but off, this thread runs again only once the caller lets go."""
    inputs = operands(L=2000, S=2000)
    tvm_attn.attention(*inputs)
    caller = threading.Thread(target=tvm_attn.attention, args=inputs)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        caller.start()
        frame = sys._current_frames().get(caller.ident)
        where = frame and frame.f_code.co_qualname
    finally:
        sys.setswitchinterval(interval)
        caller.join()
    assert where == "Kernel.__call__"
