"""The CPU quota that a container or a service manager has set for this process."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def quota_in_cores(process: Path = Path("/proc/self")) -> int | None:
    """Returns the tightest quota of the process's cgroup and those above it, or None.

    A part of a core counts as a whole one.
    """
    try:
        quotas = [_quota(folder) for folder in _cpu_groups(process)]
    except (OSError, ValueError):  # no /proc, or not Linux's
        return None
    return min(filter(None, quotas), default=None)


def _cpu_groups(process: Path) -> Iterator[Path]:
    """Yields the folders of the process's cgroups and their ancestors, under v1 and v2."""
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)
    for line in _lines(process / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        if kind not in groups:
            continue
        # A container's mount shows only the groups below `root`. Other controllers have no quota.
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        if groups[kind].is_relative_to(root):
            below = groups[kind].relative_to(root)
            yield from (Path(mount_point, level) for level in (below, *below.parents))
        else:
            yield Path(mount_point)


def _quota(group: Path) -> int | None:
    try:
        if (group / "cpu.max").exists():
            quota, period = (group / "cpu.max").read_text().split()
        else:
            quota = (group / "cpu.cfs_quota_us").read_text()
            period = (group / "cpu.cfs_period_us").read_text()
    except OSError:
        return None
    if quota == "max" or int(quota) < 0:
        return None
    return math.ceil(int(quota) / int(period))


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescape(path: str) -> str:
    """Linux writes a space or a backslash in a mount's path as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
