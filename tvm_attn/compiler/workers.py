"""Runs the compiler in worker processes, which stay for the next job.

So the caller never imports TVM, which takes seconds, cannot be interrupted safely, and imports
PyTorch wherever that is installed. `multiprocessing` does not serve: it runs the caller's main
module again, and refuses to start a process from one of its own workers.
"""

from __future__ import annotations

import atexit
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

from tvm_attn.compiler.folders import PACKAGE
from tvm_attn.compiler.worker_process import POLL_SECONDS, Request
from tvm_attn.runtime.forks import no_fork

_START = """
import sys
sys.path[:] = sys.argv[1:]
from tvm_attn.compiler.worker_process import serve
serve()
"""


class _Worker:
    """A worker process. It has a session of its own, so Ctrl-C reaches the caller alone."""

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._connection, its_end = Pipe()
        with its_end:
            try:
                self.process = subprocess.Popen(
                    [_interpreter(), "-u", "-c", _START, *_search_path()],
                    stdin=its_end.fileno(),
                    stdout=self._output,
                    stderr=self._output,
                    start_new_session=True,
                )
            except OSError as error:
                self.disconnect()
                raise RuntimeError(f"tvm-attn cannot start its compiler: {error}") from None

    def ask(self, request: Request, name: str, is_late: Callable[[], bool]) -> bytes | Exception:
        """Returns the job's file or its error. Raises only if the worker has died or is late."""
        try:
            self._connection.send(request)
            while not self._connection.poll(POLL_SECONDS):
                if self.process.poll() is not None:
                    raise EOFError
                if is_late():
                    raise TimeoutError(f"compiling {name} took too long")
            reply: bytes | Exception = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"compiling {name} failed: {self._last_words()}") from None
        if printed := self._take_output():
            print(printed, file=sys.stderr)
        return reply

    def _last_words(self) -> str:
        code = self.process.wait()
        if code < 0:
            cause = f"got signal {-code} ({signal.strsignal(-code)})"
        else:
            cause = f"exited with status {code}"
        return f"the compiler's process {cause}\n{self._take_output()}".strip()

    def _take_output(self) -> str:
        self._output.seek(0)
        printed = self._output.read()
        self._output.truncate(0)
        return printed.decode(errors="replace").strip()

    def kill(self) -> None:
        """Kills the worker's process group, and so the C compilers that it has started."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def disconnect(self) -> None:
        self._connection.close()
        self._output.close()


class Workers:
    """A pool of workers. A job takes an idle one, or starts another.

    `no_fork` guards the lists, so a forked child finds every connection that it has to close.
    """

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._is_closed = False
        _pools.add(self)

    def make(
        self, name: str, job: Callable[[Path], None], is_late: Callable[[], bool] = lambda: False
    ) -> bytes:
        """Returns the file that `job` writes to the path it is given. `job` has to pickle.

        Once `is_late` returns True, the job is killed and this raises TimeoutError.
        """
        # A TemporaryDirectory would also be deleted by any forked child that exits meanwhile.
        folder = tempfile.mkdtemp(prefix="tvm-attn-")
        try:
            reply = self._ask(Request.of(job, Path(folder, name)), name, is_late)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _ask(self, request: Request, name: str, is_late: Callable[[], bool]) -> bytes | Exception:
        worker = self._take()
        try:
            reply = worker.ask(request, name, is_late)
        except BaseException:
            # After a Ctrl-C the worker would give this job's reply to the next one.
            worker.kill()
            with no_fork:
                self._busy.remove(worker)
                worker.disconnect()
            raise
        with no_fork:
            self._busy.remove(worker)
            self._idle.append(worker)
        return reply

    def _take(self) -> _Worker:
        with no_fork:
            if self._is_closed:
                raise RuntimeError("the compilation was stopped")
            while self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().disconnect()
            worker = self._idle.pop() if self._idle else _Worker()
            self._busy.add(worker)
            return worker

    def close(self) -> None:
        """Ends every worker now. The jobs that are running fail, and so do later ones."""
        with no_fork:
            self._is_closed = True
            for worker in self._busy:
                worker.kill()
        self.end_idle()

    def end_idle(self) -> None:
        with no_fork:
            while self._idle:
                worker = self._idle.pop()
                worker.kill()
                worker.disconnect()

    def forget_parent(self) -> None:
        """A forked child leaves its parent's workers alone, and starts its own."""
        for worker in (*self._idle, *self._busy):
            worker.disconnect()
            worker.process.returncode = 0  # Popen would otherwise warn of a running child
        self._idle.clear()
        self._busy.clear()


def _interpreter() -> str:
    """Where Python is embedded, as in uWSGI, `sys.executable` names the host program."""
    if Path(sys.executable or "").name.startswith("python"):
        return sys.executable
    return str(Path(sys.exec_prefix, "bin", f"python{sysconfig.get_python_version()}"))


def _search_path() -> list[str]:
    """Returns a path that finds this copy of the package, even if the caller changes folder."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    return entries if str(PACKAGE.parent) in entries else [str(PACKAGE.parent), *entries]


def _forget_parent() -> None:
    for pool in _pools:
        pool.forget_parent()


_pools: weakref.WeakSet[Workers] = weakref.WeakSet()
SHARED = Workers()
atexit.register(SHARED.end_idle)
os.register_at_fork(after_in_child=_forget_parent)
