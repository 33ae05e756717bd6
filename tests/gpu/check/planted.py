"""Tests that go wrong on purpose, in every way that a run has to survive."""

import ctypes
import os
import threading

import pytest

pytestmark = pytest.mark.gpu
EXPECTED = {
    "test_first": "passed",
    "test_hang": "did not end",
    "test_failure": "failed",
    "test_crash": "did not end",
    "test_last": "passed",
}


def test_first():
    assert os.getpid()


def test_hang():
    threading.Event().wait()


def test_failure():
    pytest.fail("planted")


def test_crash():
    ctypes.string_at(0)


def test_last():
    assert os.getpid()
