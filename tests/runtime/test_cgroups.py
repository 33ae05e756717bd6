"""CPU quotas, on copies of the files that Linux shows."""

import pytest

from tvm_attn.runtime import cgroups, threads


def v1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


def v2(group, quota):
    return {f"{group}/cpu.max": f"{quota} 100000\n"}


V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"
CASES = {
    "v2 in a container": ("cgroup2", "0::/\n", "/", v2(".", 150000), 2),
    "v2 with no limit": ("cgroup2", "0::/a\n", "/", v2("a", "max"), None),
    "v2 nested": ("cgroup2", "0::/a/b:c\n", "/", v2("a", 800000) | v2("a/b:c", 300000), 3),
    "v2 limited above": ("cgroup2", "0::/a/b/c\n", "/", v2("a", 50000) | v2("a/b", 400000), 1),
    "v2 beside a limit": ("cgroup2", "0::/a\n", "/", v2("b", 100000), None),
    "v1 on the host": ("cgroup", V1, "/", v1(".", -1) | v1("docker/abc", 200000), 2),
    "v1 limited above": ("cgroup", V1, "/", v1("docker", 300000) | v1("docker/abc", -1), 3),
    "v1 in a container": ("cgroup", V1, "/docker/abc", v1(".", 400000), 4),
    "v1 in a namespace": ("cgroup", "4:cpu:/\n", "/docker/abc", v1(".", 400000), 4),
    "v1 with no limit": ("cgroup", V1, "/", v1("docker/abc", -1) | v1("other", 100000), None),
    "an unknown format": ("cgroup2", "0::/\n", "/", v2(".", "plenty"), None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_quota_counts(tmp_path, case):
    kind, membership, root, files, cores = CASES[case]
    for name, content in files.items():
        path = tmp_path / "the groups" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 22 0:26 {root} {tmp_path}/the\\040groups rw shared:4 - {kind} cgroup rw\n"
    )
    assert cgroups.quota_in_cores(tmp_path) == cores


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cgroups.quota_in_cores(tmp_path) is None


def test_a_quota_limits_the_default_threads(monkeypatch):
    monkeypatch.setattr(threads, "quota_in_cores", lambda: 1)
    assert threads._usable_cores() == 1
