"""Jobs for the compiler's workers, which import them by name."""

import ctypes
import os
import subprocess
import time
from pathlib import Path


class ForeignError(Exception):
    pass


def name_process(path):
    path.write_text(str(os.getpid()))


def echo(text, path):
    time.sleep(0.05)
    path.write_text(text)


def read_settings(path):
    path.write_text(f"{os.environ.get('CC')} {os.getcwd()}")


def fail(kind, path):
    raise kind("the cause")


def crash(path):
    print("last words")
    ctypes.string_at(0)


def stall(note, path):
    """It waits for a program of its own, as for a C compiler, and notes both processes."""
    child = subprocess.Popen(["sleep", "200"])
    Path(f"{note}.partial").write_text(f"{os.getpid()} {child.pid}")
    os.rename(f"{note}.partial", note)
    child.wait()
