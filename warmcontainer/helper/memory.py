"""Restore the bulk of a program's memory on several cores. CRIU would use one for each process.

After a dump, `take_over` moves the pages of ordinary memory from CRIU's images to files of ours,
block by block. CRIU then restores the stopped processes without those blocks, and `fill` copies
them in. A block of zeros is in neither, since new memory reads as zeros.
"""

import bisect
import collections
import ctypes
import itertools
import mmap
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warmcontainer.helper import images, proc
from warmcontainer.helper.images import PAGE_BYTES, Pagemap, Run
from warmcontainer.helper.protocol import Failure

BLOCK_BYTES = 2 << 20
"""A huge page, so that CRIU's writes beside a block never bring a part of it into memory."""
_LEAST_BYTES = 256 << 10
"""CRIU is as quick for a block that holds less."""
_MAX_THREADS = 16
_SPARE_BYTES = 1 << 30
_HUGE_PAGES_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_NEARLY_FULL = 0.9
_SIGNAL_FRAME_BYTES = 64 << 10
# Of /proc/PID/smaps. Any other flag, such as that of locked memory, leaves a mapping to CRIU.
_ORDINARY_FLAGS = {"rd", "wr", "mr", "mw", "me", "ac", "nr", "sd", "hg", "nh", "dc", "dd", "mg"}
_IN_MEMORY_OR_SWAP = 0x40
"""The least value of the last byte of such a page's entry in /proc/PID/pagemap."""

Block = list[list[int]]
"""The address and the size of each run of dumped pages in one block."""


class _Span(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("size", ctypes.c_size_t))


def take_over(folder: Path, pids: Mapping[int, int]) -> dict[str, list[Block]]:
    """Move blocks out of the images of processes that are still stopped from their dump.

    `pids` has the host's PID for each PID in the container. Return the blocks, by the latter.
    """
    if mmap.PAGESIZE != PAGE_BYTES:
        return {}
    mappings = {inner: _ordinary_mappings(pid) for inner, pid in pids.items()}
    users = collections.Counter(mapping for found in mappings.values() for mapping in found)
    kernels_blocks = _blocks_that_the_kernel_may_touch(folder)
    taken = {}
    for inner, pid in pids.items():
        path = folder / f"pagemap-{inner}.img"
        pages = images.read_pagemap(path) if path.exists() else None
        if pages is None or _memory_nodes(pid) != _memory_nodes(os.getpid()):
            continue
        # A mapping that a fork has left in two processes stays CRIU's, which shares its pages.
        own = [mapping for mapping in mappings[inner] if users[mapping] == 1]
        sizes = _blocks_within(pages.runs, own)
        blocks = {block for block in sizes if sizes[block] >= _LEAST_BYTES} - kernels_blocks
        copied_bytes = pages.pages_path.stat().st_size - sum(sizes[block] for block in blocks)
        if blocks and copied_bytes + _SPARE_BYTES < shutil.disk_usage(folder).free:
            taken[str(inner)] = _move(pages, blocks, folder / f"memory-{inner}")
            plain = [mapping for mapping in own if "nh" not in mappings[inner][mapping]]
            full = {block for block in blocks if sizes[block] == BLOCK_BYTES}
            _ask_for_huge_pages(folder / f"mm-{inner}.img", plain, full)
    return taken


def fill(folder: Path, taken: Mapping[str, Sequence[Block]], pids: Mapping[int, int]) -> None:
    """Copy the blocks into processes that CRIU has restored, and that have not run since."""
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        shares = [
            pool.submit(_fill_share, folder / f"memory-{inner}", pids[int(inner)], offset, share)
            for inner, blocks in taken.items()
            for offset, share in _shares(blocks, threads)
        ]
    for done in shares:
        done.result()


def _shares(blocks: Sequence[Block], most: int) -> Iterator[tuple[int, Sequence[Block]]]:
    """Divide a file's blocks into at most so many shares. Yield each with its place in the file."""
    count, offset = max(1, -(-len(blocks) // most)), 0
    for start in range(0, len(blocks), count):
        share = blocks[start : start + count]
        yield offset, share
        offset += sum(map(_size_of, share))


def _size_of(block: Block) -> int:
    return sum(size for _, size in block)


def _fill_share(path: Path, pid: int, offset: int, blocks: Sequence[Block]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.process_vm_writev.restype = ctypes.c_ssize_t
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    with open(path, "rb") as file, open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table:
        # ctypes gives the address only of a writable mapping. Nothing is written to it.
        length = sum(map(_size_of, blocks))
        content = mmap.mmap(file.fileno(), length, offset=offset, access=mmap.ACCESS_COPY)
        position = ctypes.addressof(ctypes.c_char.from_buffer(content))
        for block in blocks:
            _check_untouched(table.fileno(), block)
            size, count = _size_of(block), ctypes.c_ulong(len(block))
            source = ctypes.byref(_Span(position, size))
            targets = (_Span * len(block))(*(_Span(*run) for run in block))
            if libc.process_vm_writev(pid, source, one, targets, count, no_flags) != size:
                raise Failure("the program's memory could not be put back; is there enough?")
            position += size


def _check_untouched(table_fd: int, block: Block) -> None:
    """Fail if one of the block's pages has been used, since whoever used it has found zeros."""
    start = _block_of(block[0][0])
    entries = os.pread(table_fd, 8 * BLOCK_BYTES // PAGE_BYTES, 8 * start // PAGE_BYTES)
    last_bytes = entries[7::8]
    for address, size in block:
        first = (address - start) // PAGE_BYTES
        if max(last_bytes[first : first + size // PAGE_BYTES], default=0) >= _IN_MEMORY_OR_SWAP:
            raise Failure("the program's memory was used before it had been put back")


def _ask_for_huge_pages(image: Path, mappings: Sequence[range], blocks: set[int]) -> None:
    """Have nearly full mappings, such as the GPU's saved memory, restored in huge pages.

    Those are quicker to fill and to free. In an emptier mapping they would waste memory.
    """
    if _HUGE_PAGES_SETTING.exists() and "[madvise]" in _HUGE_PAGES_SETTING.read_text():
        full_bytes = {m: len(blocks.intersection(_blocks_of(m))) * BLOCK_BYTES for m in mappings}
        starts = {m.start for m in mappings if full_bytes[m] >= _NEARLY_FULL * len(m)}
        images.add_advice(image, starts, mmap.MADV_HUGEPAGE)


def _ordinary_mappings(pid: int) -> dict[range, list[str]]:
    """Return the flags of each private, anonymous, writable mapping, by its addresses."""
    return {
        addresses: flags
        for addresses, permissions, name, flags in proc.mappings(pid)
        if permissions == "rw-p" and re.fullmatch(r"|\[heap\]|\[anon:.*", name)
        if set(flags) <= _ORDINARY_FLAGS
    }


def _memory_nodes(pid: int) -> str | None:
    """Return the NUMA nodes that a process may use. What we fill lands on ours."""
    return proc.status(pid).get("Mems_allowed_list")


def _blocks_that_the_kernel_may_touch(folder: Path) -> set[int]:
    """Return the blocks near any address that a thread's saved state holds.

    Among those are its stacks and its rseq area, which the kernel writes as the thread is restored.
    """
    numbers = images.numbers_in(b"\0".join(map(Path.read_bytes, folder.glob("core-*.img"))))
    distances = (-_SIGNAL_FRAME_BYTES, _SIGNAL_FRAME_BYTES)
    return {_block_of(number + distance) for number in set(numbers) for distance in distances}


def _blocks_within(runs: Sequence[Run], mappings: Sequence[range]) -> dict[int, int]:
    """Return the dumped bytes of each block whose dumped pages all lie in the mappings."""
    # Where one mapping begins at the end of another, the two edges cancel out.
    edges = sorted({each.start for each in mappings} ^ {each.stop for each in mappings})
    sizes: collections.Counter[int] = collections.Counter()
    mixed = set()
    for address, size, _ in _pieces(runs):
        sizes[_block_of(address)] += size
        place = bisect.bisect(edges, address)
        if place % 2 == 0 or address + size > edges[place]:
            mixed.add(_block_of(address))
    return {block: size for block, size in sizes.items() if block not in mixed}


def _blocks_of(mapping: range) -> range:
    """Return the blocks that lie wholly within a mapping."""
    return range(_block_of(mapping.start + BLOCK_BYTES - 1), _block_of(mapping.stop), BLOCK_BYTES)


def _pieces(runs: Sequence[Run]) -> Iterator[Run]:
    """Yield the runs, cut wherever a block ends."""
    for run in runs:
        address, end = run.address, run.address + run.size_bytes
        while address < end:
            size = min(end, _block_of(address) + BLOCK_BYTES) - address
            yield Run(address, size, run.flags)
            address += size


def _move(pages: Pagemap, blocks: Collection[int], path: Path) -> list[Block]:
    """Leave the blocks in the file at `path`, and only the other pages in CRIU's images.

    The blocks are usually most of the data, so they keep its file, and need no more room.
    Return those that are in the file: all but the blocks of zeros.
    """
    pages.pages_path.rename(path)
    left, moved, zeros = [], [], bytes(BLOCK_BYTES)
    by_block = itertools.groupby(_pieces(pages.runs), lambda piece: _block_of(piece.address))
    with open(path, "rb") as old, open(path, "r+b") as ours, open(pages.pages_path, "wb") as theirs:
        for block, group in by_block:
            pieces = list(group)
            content = old.read(sum(piece.size_bytes for piece in pieces))
            if block not in blocks:
                theirs.write(content)
                left += pieces
            elif not zeros.startswith(content):
                ours.write(content)
                moved.append([[piece.address, piece.size_bytes] for piece in pieces])
        ours.truncate()
    pages._replace(runs=left).write()
    return moved


def _block_of(address: int) -> int:
    return address - address % BLOCK_BYTES
