"""The limits that Linux's control groups put on this process, as containers and Slurm set them.

A limit may stand on the process's own group or on any above it, in cgroup v2 or v1.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cores(process: Path = _PROCESS) -> float:
    """The least CPU quota, in cores. Infinite if there is none."""
    least = math.inf
    for group in _groups("cpu", process):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            least = min(least, quota[0] / quota[1])
    return least


def memory(process: Path = _PROCESS) -> list[tuple[int, int]]:
    """The free and the total bytes of each group that has a limit. Cached files count as free."""
    found = []
    for group in _groups("memory", process):
        for limit in _numbers(group, "memory.max", "memory.limit_in_bytes"):
            held = re.search(r"^(?:anon|total_rss) (\d+)", _read(group / "memory.stat"), re.M)
            found.append((max(limit - int(held[1] if held else 0), 0), limit))
    return found


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's group and of those above it, as far as they are mounted."""
    own = {}  # by the kind of file system
    for names, path in re.findall(r"^\d+:([^:]*):(.*)$", _read(process / "cgroup"), re.M):
        if not names or controller in names.split(","):
            own["cgroup" if names else "cgroup2"] = PurePosixPath(path)
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, place, kind, options in re.findall(mount, _read(process / "mountinfo"), re.M):
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # In a container the mount's root is the container's group, which the path may not name.
            root, top = _unescaped(root), Path(_unescaped(place))
            parts = own[kind].relative_to(root).parts if own[kind].is_relative_to(root) else ()
            yield from (top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _numbers(group: Path, *names: str) -> list[int]:
    """Those in the files that exist. No limit is spelt "max" or -1, and is left out."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
