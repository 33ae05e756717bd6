"""Keeps other threads from forking while this one imports a module or starts a process.

A child that is forked while a thread imports a module waits forever when it imports that module.
One that is forked while a thread starts a process keeps that process's pipes open.
"""

import os
import threading

no_fork = threading.RLock()

os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
