"""What runs inside a worker of `workers.py`. Its standard input is a socket to the caller."""

from __future__ import annotations

import faulthandler
import gc
import os
import pickle
import select
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from tvm_attn.compiler.link import NoCompiler

POLL_SECONDS = 0.25
# Any other error becomes a RuntimeError, because unpickling one of TVM's would import TVM.
_KEPT_ERRORS = (NoCompiler, NotImplementedError, MemoryError, OSError, TypeError, ValueError)

_scratch: Path | None = None


@dataclass(frozen=True)
class Request:
    """A job, with the settings (such as CC) that the caller has at the time of asking."""

    job: bytes
    output: Path  # in a temporary folder of its own
    environment: dict[str, str]
    working_folder: str

    @classmethod
    def of(cls, job: Callable[[Path], None], output: Path) -> Request:
        try:
            working_folder = os.getcwd()
        except FileNotFoundError:
            working_folder = os.sep
        return cls(pickle.dumps(job), output, dict(os.environ), working_folder)


def serve() -> None:
    """Answers requests for as long as the caller lives."""
    # TVM imports PyTorch if it can, which would double the time and the memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    faulthandler.enable()
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_watch_caller, args=[connection.fileno()], daemon=True).start()
    gc.disable()  # TVM loads a third faster
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_answer(connection.recv()))
            gc.enable()
    _end()


def _answer(request: Request) -> bytes | Exception:
    global _scratch
    _scratch = request.output.parent
    os.environ.clear()
    os.environ.update(request.environment, TMPDIR=str(_scratch))
    with suppress(OSError):  # a caller may sit in a folder that it may not enter
        os.chdir(request.working_folder)
    try:
        pickle.loads(request.job)(request.output)
        return request.output.read_bytes()
    except Exception as error:
        return _portable(error, request.output.name)


def _portable(error: Exception, name: str) -> Exception:
    """Returns a copy of an error that the caller can unpickle without importing TVM."""
    kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), None)
    copy: Exception
    if kind:
        copy = kind(str(error))
    else:
        copy = RuntimeError(f"compiling {name} failed: {type(error).__name__}: {error}")
    frames = "".join(traceback.format_tb(error.__traceback__))
    copy.add_note(f"In the compiler's process:\n{frames}")
    return copy


def _watch_caller(socket: int) -> None:
    """Ends this process when the caller ends.

    The socket then hangs up, unless a child of the caller still holds it, so the parent's id is
    watched too. PR_SET_PDEATHSIG would fire too early, when the thread that started the worker
    ends.
    """
    parent = os.getppid()
    hang_up = select.poll()
    hang_up.register(socket, select.POLLHUP)
    while not hang_up.poll(1000 * POLL_SECONDS) and os.getppid() == parent:
        pass
    _end()


def _end() -> None:
    if _scratch:
        shutil.rmtree(_scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # This process group holds the C compilers too.
