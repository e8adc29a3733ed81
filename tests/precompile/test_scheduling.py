import os
import subprocess
import sys

import pytest

from tests.support.stand_in import wait_for
from warmcontainer.housekeeping.usage import CacheUsage, PartUsage, choose_evictions
from warmcontainer.planner.facts import Gpu, Machine
from warmcontainer.planner.keys import Part
from warmcontainer.precompile import schedule
from warmcontainer.precompile.index_lease import IndexLease
from warmcontainer.store import mounts
from warmcontainer.system import resources, tree


@pytest.mark.parametrize(
    ("driver", "limit", "expected"), [("580", 0, 16), ("580", 3, 3), ("470", 0, 6)]
)
def test_workers_that_need_a_context_leave_most_of_the_gpu_free(driver, limit, expected):
    machine = Machine(driver, (Gpu("T4", 75, memory_bytes=16 << 30),))
    assert schedule.worker_limit(machine, 16, limit) == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/cpu.max": "50000 100000",
                "a/b/cpu.max": "max 100000",
                "a/memory.max": "900",
                "a/memory.stat": "anon 400",
            },
        ),
        (
            "2:cpu,cpuacct:/a\n1:memory:/a",
            {
                "cpu/a/cpu.cfs_quota_us": "100000",
                "cpu/a/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "500",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_cgroup_limits_bound_the_workers(tmp_path, membership, files):
    for name, text in {**files, "self": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    where = (str(tmp_path), str(tmp_path / "self"))
    assert (resources.usable_cores(*where), resources.free_memory_bytes(*where)) == (1, 500)


def test_a_lease_makes_a_look_up_wait_until_it_is_let_go(tmp_path):
    (tmp_path / "index").touch()
    with tree.folder(str(tmp_path)) as fd:
        lease = IndexLease(fd)
        lease.set(True)
        with subprocess.Popen([sys.executable, "-c", "open('index')"]) as look_up:
            with open("/proc/locks") as locks:
                wait_for(lambda: locks.seek(0) or f"BREAKING  READ {os.getpid()} " in locks.read())
            assert look_up.poll() is None
            lease.set(False)
        assert look_up.returncode == 0


def cache(name, size_bytes, last_used, driver="580", in_use=False):
    part = Part("driver", (("driver", driver),), "cuda")
    return CacheUsage(
        name, name, (PartUsage("p", part, last_used, {"cuda": size_bytes}),), in_use=in_use
    )


def evicted(caches, **options):
    return [eviction.cache.name for eviction in choose_evictions(caches, **options)]


def test_a_cache_in_use_survives_even_when_oldest():
    assert evicted([cache("busy", 60, 1, in_use=True), cache("idle", 60, 2)], max_bytes=100) == [
        "idle"
    ]


def test_replaced_drivers_go_first_but_not_while_no_driver_is_loaded():
    caches = [cache("old", 60, 1), cache("replaced", 60, 2, driver="570")]
    assert evicted(caches, driver="580", max_bytes=100) == ["replaced"]
    assert evicted(caches, driver="") == []


def test_network_filesystems_are_told_from_local_ones():
    assert mounts.filesystem_of("/proc/self") == "proc"
    kinds = ["nfs4", "lustre", "fuse.sshfs", "ext4", "fuse.bindfs"]
    assert list(filter(mounts.is_network_filesystem, kinds)) == kinds[:3]
