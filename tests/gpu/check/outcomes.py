"""Runs tests so that a hang or a crash costs one test. This is also the pytest plugin for that."""

import json
import os
import sys
from pathlib import Path

import pytest

_LOG = "GPU_CHECK_OUTCOMES"
_STARTED = "did not end"


def run_tests(python, arguments, log, seconds):
    """Runs these tests, and starts a new process for the rest whenever one has died.

    `python` runs the interpreter on some arguments. Returns the outcome of each test.
    """
    options = ["-q", "--full-grid", "-p", "no:cacheprovider", "-p", __name__]
    options += ["-o", f"faulthandler_timeout={seconds}", "-o", "faulthandler_exit_on_timeout=true"]
    log.write_text("")
    while True:
        before = read(log)
        code = python("-m", "pytest", *options, *arguments, environment={_LOG: str(log)})
        found = read(log)
        if any(before.get(name) is None and x == _STARTED for name, x in found.items()):
            continue
        has_failed = "failed" in found.values()
        is_explained = code in (0, pytest.ExitCode.NO_TESTS_COLLECTED) or (code == 1 and has_failed)
        return found if is_explained else found | {" ".join(arguments): f"exit: {code}"}


def read(log):
    return dict(map(json.loads, log.read_text().splitlines()))


def _note(name, outcome):
    with open(os.environ[_LOG], "a") as file:
        print(json.dumps([name, outcome]), file=file)


def pytest_configure():
    sys.modules["tvm"] = None  # A rehearsal has to do without it too.


def pytest_collection_modifyitems(items):
    done = read(Path(os.environ[_LOG]))
    items[:] = [item for item in items if item.nodeid not in done]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    _note(item.nodeid, _STARTED)
    _reports.clear()
    result = yield
    _leave_a_broken_context()
    outcomes = {report.outcome for report in _reports}
    _note(item.nodeid, next(x for x in ("failed", "skipped", "passed") if x in outcomes))
    return result


_reports = []


def pytest_runtest_logreport(report):
    _reports.append(report)
    if report.failed:  # The summary at the end may never come.
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


def _leave_a_broken_context():
    """After an illegal access, every later call of the process would fail too."""
    from tvm_attn.runtime import driver

    for gpu in driver.opened.values():
        try:
            gpu.call("cuCtxSynchronize")
        except RuntimeError as error:
            print(error, flush=True)
            os._exit(1)
