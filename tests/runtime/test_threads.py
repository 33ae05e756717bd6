"""Thread counts, whose threads they are, the GIL and forks."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tvm_attn
from tests.support import assert_same_bits, check, operands, run_python
from tvm_attn.compiler.link import link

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


def test_a_caller_that_is_bound_to_a_core_starts_no_pool():
    """The pool's threads would all share that core."""
    code = """
import torch
few_tasks = operands(B=1, H=1, Hkv=1, L=1, S=3000)
torch.set_num_threads(16)
torch.ones(2**22).exp()
tvm_attn.attention(*operands(L=1, S=1))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
before = threads()
tvm_attn.attention(*few_tasks)
print(threads() - before)
"""
    assert run_python(PRELUDE + code)[0] == "0\n"


def test_a_preloaded_openmp_runtime_is_the_one_that_is_shared(tmp_path):
    """vLLM has its users preload Intel's, which PyTorch then runs on."""
    source, library = tmp_path / "runtime.c", tmp_path / "runtime.so"
    source.write_text(
        "int teams; void GOMP_parallel(void (*run)(void *), void *data) { teams++; run(data); }"
    )
    link(source, library)
    code = """
import ctypes, torch
teams = ctypes.c_int.in_dll(ctypes.CDLL(None), "teams")
tvm_attn.set_num_threads(2)
before = teams.value
tvm_attn.attention(*inputs)
print(teams.value > before)
"""
    tvm_attn.attention(*operands(L=1, S=1))  # The compiler must not run under the stand-in.
    assert run_python(PRELUDE + code, LD_PRELOAD=str(library))[0] == "True\n"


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


@pytest.mark.parametrize(
    ("parent", "is_shared"),
    [
        ("", True),
        ("import tvm_attn", True),
        ("import torch; torch.set_num_threads(3); torch.ones(2**22).exp()", False),
    ],
)
def test_a_child_shares_the_threads_of_a_torch_that_it_imports_itself(parent, is_shared):
    """The child that inherits torch would hang on its parent's threads."""
    code = f"""
import os, signal
{parent}
if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(200)
import torch
{PRELUDE}
tvm_attn.attention(*operands(L=1, S=1))
tvm_attn.set_num_threads(3)
if {is_shared}:
    torch.set_num_threads(3)
    torch.ones(2**22).exp()
before = threads()
tvm_attn.attention(*inputs)
print(threads() - before)
"""
    assert run_python(code)[0] == ("0\n" if is_shared else "2\n")


def test_a_call_does_not_wait_for_another_threads_call():
    """The long call would take hours, so the short ones end only if they pass it."""
    code = """
import signal, threading, time
tvm_attn.set_num_threads(2)
expected = tvm_attn.attention(*inputs)
q, k = (np.broadcast_to(inputs[0][0, 0, 0], (1, 1, n, 32)) for n in (2**16, 2**30))
long = threading.Thread(target=tvm_attn.attention, args=(q, k, k), daemon=True)
start = time.process_time()
long.start()
while time.process_time() < start + 0.1:
    time.sleep(0.01)
signal.alarm(60)
for _ in range(5):
    assert (tvm_attn.attention(*inputs) == expected).all()
assert long.is_alive()
os._exit(0)
"""
    run_python(PRELUDE + code)


def test_many_python_threads_on_its_own_pool():
    code = """
from concurrent.futures import ThreadPoolExecutor
tvm_attn.set_num_threads(4)
problems = [operands(L=1 + 20 * n, S=700, seed=n) for n in range(8)]
expected = [tvm_attn.attention(*x) for x in problems]
with ThreadPoolExecutor(8) as pool:
    results = pool.map(lambda x: tvm_attn.attention(*x), problems * 30)
assert all((x == y).all() for x, y in zip(results, expected * 30, strict=True))
"""
    run_python(PRELUDE + code)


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
    assert where == "Kernel._run_on_all_threads"
