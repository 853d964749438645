import pytest

from tokenlane.engine.worker.quotas import cpu_quota, memory_quota


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        (
            "4:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "400\n", "cpu/cpu.cfs_period_us": "100\n"},
            4,
        ),
        (
            "4:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"},
            None,
        ),
    ],
)
def test_the_quota_is_the_tightest_of_our_groups(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": f"5:memory:/\n{membership}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


def test_a_system_without_control_groups_has_none(tmp_path):
    assert cpu_quota(tmp_path) is None


def test_a_memory_limit_wins_over_the_hosts_memory(tmp_path):
    host = memory_quota(tmp_path)
    for name, text in (("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "4096\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert host > memory_quota(tmp_path) == 4096
