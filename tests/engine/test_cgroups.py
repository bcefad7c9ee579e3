"""Limits of control groups, in trees laid out as Slurm and Docker leave them."""

import math

import pytest

from engine.base import cgroups

GIB = 2**30
V2 = "30 1 0:1 / {top} rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "30 1 0:1 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "31 1 0:2 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
)


def lay_out(folder, groups, mounts, files, root="/"):
    top = folder / "control groups"
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{content}\n")
    (folder / "cgroup").write_text(groups)
    (folder / "mountinfo").write_text(mounts.format(top=str(top).replace(" ", "\\040"), root=root))
    return folder


def test_a_limit_above_the_own_group_is_seen(tmp_path):
    files = {
        "job/memory.max": 4 * GIB,
        "job/memory.stat": f"anon {GIB}\nfile {2 * GIB}",
        "job/cpu.max": "400000 100000",
        "job/step/cpu.max": "150000 100000",
        "job/step/task/cpu.max": "max 100000",
        "job/step/task/memory.max": "max",
        "other/memory.max": GIB,
    }
    process = lay_out(tmp_path, "0::/job/step/task\n", V2, files)
    assert cgroups.cores(process) == 1.5
    assert cgroups.memory(process) == [(3 * GIB, 4 * GIB)]


@pytest.mark.parametrize(("root", "group"), [("/", "slurm/job"), ("/slurm/job", ".")])
def test_version_1_on_a_host_and_in_a_container(tmp_path, root, group):
    files = {
        f"memory/{group}/memory.limit_in_bytes": 2 * GIB,
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": 300000,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000,
        f"cpu,cpuacct/{group}/step/cpu.cfs_quota_us": -1,
        f"cpu,cpuacct/{group}/step/cpu.cfs_period_us": 100000,
    }
    groups = "4:memory:/slurm/job/step\n3:cpuset:/\n2:cpu,cpuacct:/slurm/job/step\n0::/\n"
    process = lay_out(tmp_path, groups, V1, files, root)
    assert cgroups.cores(process) == 3
    assert cgroups.memory(process) == [(2 * GIB, 2 * GIB)]


def test_another_system_has_no_limits(tmp_path):
    assert (cgroups.cores(tmp_path), cgroups.memory(tmp_path)) == (math.inf, [])
