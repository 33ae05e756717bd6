"""The compiler's worker processes: their life, their death and their errors."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import psutil
import pytest

from tests.compiler import jobs
from tests.support import finish, run_python, start_python
from tvm_attn.compiler.workers import Workers

PRELUDE = """
import functools, os, signal, sys, threading, time
from tests.compiler import jobs
from tvm_attn.compiler.workers import SHARED
def worker():
    return int(SHARED.make("file", jobs.name_process))
def stall():
    SHARED.make("file", functools.partial(jobs.stall, os.environ["NOTE"]))
"""


@pytest.fixture
def workers():
    with closing(Workers()) as pool:
        yield pool


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(*pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def stalled(code, tmp_path):
    """A caller that waits for a job, and the job's two processes."""
    (tmp_path / "scratch").mkdir()
    caller = start_python(PRELUDE + code, NOTE=tmp_path / "note", TMPDIR=tmp_path / "scratch")
    wait_until((tmp_path / "note").exists)
    return caller, (tmp_path / "note").read_text().split()


def test_first_calls_share_a_worker_and_leave_the_caller_as_it_was(tmp_path):
    code = """
        import os, signal, sys, threading, time, psutil
        from tests.support import *
        def state():
            return tvm_attn.get_num_threads(), dict(os.environ), signal.getsignal(signal.SIGINT)
        before = state()
        os.setpgid(0, 0)
        threading.Timer(0.7, os.killpg, [0, signal.SIGINT]).start()
        try:
            check(*operands())
            time.sleep(9)
        except KeyboardInterrupt:
            print("interrupted")
        check(*operands())
        (worker,) = psutil.Process().children()
        tvm_attn.merge_states(normal((2, 1, 1, 4, 32)), normal((2, 1, 1, 4)))
        assert psutil.Process().children() == [worker]
        assert not any("libtorch" in x.path for x in worker.memory_maps())
        assert state() == before
        print(sorted({"tvm", "tvm_ffi", "torch"} & set(sys.modules)))
    """
    assert run_python(code, TVM_ATTN_CACHE=tmp_path)[0] == "interrupted\n[]\n"


def test_a_worker_outlives_the_thread_that_started_it(workers):
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(workers.make, "file", jobs.name_process).result()
    time.sleep(0.3)
    assert workers.make("file", jobs.name_process) == first


def test_many_threads_each_get_their_own_file(workers):
    texts = [str(n) for n in range(12)]
    with ThreadPoolExecutor(3) as threads:
        files = threads.map(lambda text: workers.make("file", partial(jobs.echo, text)), texts)
    assert [file.decode() for file in files] == texts


def test_a_job_follows_the_callers_present_settings(workers, monkeypatch, tmp_path):
    workers.make("file", jobs.read_settings)
    monkeypatch.setenv("CC", "./mine")
    monkeypatch.chdir(tmp_path)
    assert workers.make("file", jobs.read_settings).decode() == f"./mine {tmp_path}"


def test_an_error_names_its_cause_and_costs_no_worker(workers):
    first = workers.make("file", jobs.name_process)
    with pytest.raises(ValueError, match=r"^the cause\n(.|\n)*jobs.py"):
        workers.make("file", partial(jobs.fail, ValueError))
    with pytest.raises(RuntimeError, match="compiling file failed: ForeignError: the cause"):
        workers.make("file", partial(jobs.fail, jobs.ForeignError))
    assert workers.make("file", jobs.name_process) == first


def test_a_worker_that_dies_is_reported_and_replaced(workers):
    with pytest.raises(RuntimeError, match=r"compiling file failed: .* signal 11.*\nlast words"):
        workers.make("file", jobs.crash)
    idle = int(workers.make("file", jobs.name_process))
    os.kill(idle, signal.SIGKILL)
    os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
    assert int(workers.make("file", jobs.name_process)) != idle


def test_ctrl_c_ends_the_job_and_the_next_one_works(tmp_path):
    code = """
try:
    stall()
except KeyboardInterrupt:
    print(worker())
"""
    caller, processes = stalled(code, tmp_path)
    caller.send_signal(signal.SIGINT)
    output, errors = finish(caller)
    assert output.strip() not in processes and not errors
    wait_until(lambda: have_ended(*processes, output))
    assert not list((tmp_path / "scratch").iterdir())


def test_a_caller_that_handles_ctrl_c_keeps_its_worker():
    code = """
os.setpgid(0, 0)
signal.signal(signal.SIGINT, lambda *_: None)
first = worker()
threading.Timer(0.02, os.killpg, [0, signal.SIGINT]).start()
assert SHARED.make("file", functools.partial(jobs.echo, "done")) == b"done"
assert worker() == first
"""
    run_python(PRELUDE + code)


@pytest.mark.parametrize("has_child", [False, True])
def test_a_worker_dies_with_its_caller(tmp_path, has_child):
    """A child that C code has forked keeps the socket open, so that it never hangs up."""
    code = f"""
import ctypes
worker()
if {has_child} and not ctypes.PyDLL(None).fork():
    while not os.path.exists(os.environ["NOTE"] + ".done"):
        time.sleep(0.05)
    os._exit(0)
stall()
"""
    caller, processes = stalled(code, tmp_path)
    caller.kill()
    try:
        wait_until(lambda: have_ended(*processes))
    finally:
        (tmp_path / "note.done").touch()
    finish(caller, succeeds=False)
    assert not list((tmp_path / "scratch").iterdir())


def test_a_forked_child_starts_its_own_worker_and_leaves_its_parents(tmp_path):
    code = """
threading.Thread(target=stall, daemon=True).start()
while not os.path.exists(os.environ["NOTE"]):
    time.sleep(0.01)
idle = worker()
if (child := os.fork()) == 0:
    sys.exit(worker() == idle)
assert os.waitpid(child, 0)[1] == 0
assert worker() == idle
with open(os.environ["NOTE"]) as note:
    os.kill(int(note.read().split()[0]), 0)
"""
    settings = {"NOTE": tmp_path / "note", "PYTHONWARNINGS": "error::ResourceWarning"}
    assert run_python(PRELUDE + code, **settings)[1] == ""


def test_forks_all_through_another_threads_first_call():
    code = """
        import os, signal, threading, time
        from tests.support import *
        inputs, children = operands(), []
        first = threading.Thread(target=tvm_attn.attention, args=inputs)
        first.start()
        while first.is_alive() and len(children) < 8:
            children.append(os.fork())
            if not children[-1]:
                signal.alarm(60)
                tvm_attn.attention(*inputs)
                os._exit(0)
            time.sleep(0.01)
        assert not any(os.waitpid(child, 0)[1] for child in children)
    """
    run_python("from tests.support import *; check(*operands())")
    run_python(code)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_build_that_is_stopped_leaves_no_worker(tmp_path, stop):
    arguments = ["build", "--op", "attention", "--jobs", "2", "-o", str(tmp_path / "bundle")]
    code = f"import sys; from tvm_attn.cli.main import main; sys.exit(main({arguments!r}))"
    build = start_python(code, TVM_ATTN_CACHE=tmp_path / "cache")
    wait_until(lambda: len(psutil.Process(build.pid).children()) == 2)
    processes = [child.pid for child in psutil.Process(build.pid).children()]
    build.send_signal(stop)
    assert "Traceback" not in finish(build, succeeds=False)[1]
    wait_until(lambda: have_ended(*processes))
    assert not list(tmp_path.glob("bundle/*"))
