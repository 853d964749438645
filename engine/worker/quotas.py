"""The cores and the memory that this process may use, which in a container are not the host's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def cpu_quota(root: Path = _ROOT) -> int | None:
    """In whole cores. More threads would stall at barriers."""
    limits = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((max(quota // period, 1) for quota, period in limits), default=None)


def memory_quota(root: Path = _ROOT) -> int:
    limits = _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().total, *(size for (size,) in limits)])


def _limits(root: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each of our control groups that sets a limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        # A container may see its own group as the root, so every level is tried.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / level
            with suppress(OSError, ValueError):  # `max` means no limit, and so does -1.
                text = " ".join((folder / name).read_text() for name in (v1 if controllers else v2))
                if (numbers := list(map(int, text.split()))) and numbers[0] > 0:
                    yield numbers
