"""The memory that the helper puts back itself, on several cores."""

import ctypes
import mmap
import os
import re
import resource
from pathlib import Path

import pytest

from tests.support.images import docker
from tests.support.snapshots import READY, ask, logs
from warmcontainer.helper import images, memory, protocol, read_ahead

MIB = 1 << 20
# Each kind of memory has its own size, so the size of our file shows which were taken over.
SETUP = """
import hashlib, threading
def filled(mib):
    memory = mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE)
    memory.write(random.Random(mib).randbytes(mib << 20))
    return memory
forked = filled(100)
forked.madvise(mmap.MADV_DONTDUMP)
if not os.fork():
    time.sleep(999)
own, holed, zeros = filled(200), filled(20), filled(90)
zeros[:] = bytes(len(zeros))
holed.madvise(mmap.MADV_NOHUGEPAGE)
for start in range(0, len(holed), 1 << 20):
    holed.madvise(mmap.MADV_DONTNEED, start, 4096)
ticks = [0] * 8
def tick(n):
    while not time.sleep(0.01):
        ticks[n] += 1
for n in range(8):
    threading.Thread(target=tick, args=[n], daemon=True).start()
def threads_run():
    before = list(ticks)
    time.sleep(1)
    return all(now > then for now, then in zip(ticks, before))
"""
ANSWER = "[threads_run(), *(hashlib.md5(m).hexdigest() for m in (forked, own, holed, zeros))]"


def memory_of(container):
    """The bytes that the container is charged for."""
    pid = docker("inspect", "-f", "{{.State.Pid}}", container)
    cgroups = Path(f"/proc/{pid}/cgroup").read_text()
    version_1 = re.search(r":memory:(.*)", cgroups)
    folder = f"memory{version_1[1]}" if version_1 else re.search(r"0::(.*)", cgroups)[1]
    stat = Path(f"/sys/fs/cgroup/{folder}/memory.stat").read_text()
    return int(re.search(r"(?m)^(?:rss|anon) (\d+)", stat)[1])


@pytest.mark.docker_cli
def test_it_comes_back_whole_and_costs_the_container_what_it_did(wc, server, start, store_path):
    line = ["--network=none", f"-eSETUP={SETUP}", f"-eANSWER={ANSWER}", server]
    wc("snapshot", *READY, *line)
    taken_bytes = sum(path.stat().st_size for path in store_path.glob("snapshots/*/memory-*"))
    assert 210 * MIB < taken_bytes < 260 * MIB

    restored, _ = start(*line)
    plain = docker("run", "-d", "-eTRITON_CACHE_DIR=/tmp", *line)
    assert ask(restored)["extra"] == ask(plain)["extra"]
    assert ask(restored)["extra"][0] and "starting" not in logs(restored)
    assert abs(memory_of(restored) + 90 * MIB - memory_of(plain)) < 60 * MIB
    if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        smaps = docker("exec", restored, "sh", "-c", "cat /proc/[0-9]*/smaps || true")
        advised = re.findall(r"(?m)^Size: +(\d+) kB\n(?:[^V].*\n)*VmFlags:.* hg", smaps)
        assert 270 * MIB < sum(map(int, advised)) << 10 < 340 * MIB


def test_a_block_that_was_used_too_soon_fails_the_restore(tmp_path):
    area = mmap.mmap(-1, 3 * memory.BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(area))
    offset = -start % memory.BLOCK_BYTES
    content = os.urandom(memory.BLOCK_BYTES)
    (tmp_path / "memory-7").write_bytes(content[:4096] + content[8192:])
    block = [[start + offset, 4096], [start + offset + 8192, len(content) - 8192]]
    arguments = (tmp_path, {"7": [block]}, {7: os.getpid()})
    memory.fill(*arguments)
    assert area[offset : offset + len(content)] == content[:4096] + bytes(4096) + content[8192:]
    with pytest.raises(protocol.Failure, match="used before"):
        memory.fill(*arguments)


def test_a_block_is_taken_only_if_all_its_dumped_pages_are_ordinary():
    ordinary = [range(1 * MIB, 3 * MIB), range(3 * MIB, 5 * MIB), range(7 * MIB, 8 * MIB)]
    runs = [images.Run(1 * MIB, 5 * MIB, 0), images.Run(7 * MIB, 4096, 0)]
    assert memory._blocks_within(runs, ordinary) == {0: MIB, 2 * MIB: 2 * MIB, 6 * MIB: 4096}


def test_reading_ahead_skips_no_piece_that_the_kernel_has_only_begun(tmp_path):
    with open(tmp_path / "gpu-7", "w+b", 0) as file:
        file.write(bytes(100 * MIB))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        read_ahead._read(file.name, 100 * MIB)
    blocks_from_disk = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    Path(file.name).read_bytes()
    missed_bytes = 512 * (resource.getrusage(resource.RUSAGE_THREAD).ru_inblock - blocks_from_disk)
    assert missed_bytes < MIB  # A busy host takes a few pages back, and a piece has 32 MiB.


def test_an_image_of_another_form_is_left_to_criu(tmp_path):
    path = tmp_path / "pagemap-7.img"
    written = images.Pagemap(path, b"8 bytes!", 3, [images.Run(1 << 46, 8192, 6)])
    written.write()
    written.pages_path.write_bytes(bytes(8192))
    assert images.read_pagemap(path) == written
    written.pages_path.write_bytes(bytes(100))  # As if compressed.
    assert images.read_pagemap(path) is None
    written.pages_path.write_bytes(bytes(8192))
    written._replace(runs=[images.Run(1 << 46, 8192, 1)]).write()  # In an earlier dump.
    assert images.read_pagemap(path) is None
