"""Finds how many cores the process may use, which in a container can be far fewer than it sees."""

import math
import pathlib
from collections.abc import Iterator

ROOT = pathlib.Path("/")  # Tests and the benchmark put a mock of the system's files here.


def cpu_quota() -> int | None:
    """Returns the tightest CPU quota of the process's control groups, in whole cores, or None."""
    quotas = []
    for group in _control_groups():
        # Version 2 keeps the quota and its period in one file, and version 1 in two.
        words = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and all(map(str.isdigit, words)):  # "max" and "-1" mean no quota.
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def _control_groups() -> Iterator[pathlib.Path]:
    """Yields the folder of each group that can limit the process, from its own up to the root.

    A container may see its own group as the root, under the host's name for it. The folders below
    the root then do not exist.
    """
    for line in _read(ROOT / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if path and (not controllers or "cpu" in controllers.split(",")):
            own = pathlib.PurePosixPath(path.lstrip("/"))
            yield from (ROOT / "sys/fs/cgroup" / controllers / x for x in (own, *own.parents))


def _read(path: pathlib.Path, *siblings: str) -> list[str]:
    """Returns the words of a file and of others in its folder, or none if one cannot be read."""
    try:
        return [
            word for x in (path, *map(path.with_name, siblings)) for word in x.read_text().split()
        ]
    except OSError:
        return []
