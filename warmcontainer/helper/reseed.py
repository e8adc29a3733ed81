"""Make each restored copy draw new secrets.

Nothing is run in the program. The saved state of a generator is marked as one that its own library
will renew from the kernel before it gives another byte.
"""

import ctypes
import mmap
import os
import re
import struct
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warmcontainer.helper import proc

# The generators of OpenSSL 1.1.1 and later end in the same fields: two lengths of INT32_MAX, a
# counter, its limit, the time of the last reseed, and the seconds after which the next is due.
_LENGTHS = struct.pack("qq", 0x7FFFFFFF, 0x7FFFFFFF)
_FIELDS = struct.Struct("16xIIqq")
_TIME_OFFSET = 24
_PIECE_BYTES = 32 << 20
_OUT_OF_REACH = {
    r"libgnutls\.so": "GnuTLS",
    r"libgcrypt\.so": "Libgcrypt",
    r"libfreebl": "NSS",
    r"libmbedcrypto\.so": "Mbed TLS",
    r"libwolfssl\.so": "wolfSSL",
    r"libcrypto.*\.so\.(1\.0|10)": "OpenSSL 1.0",
    r"libjvm\.so": "Java",
}


def wipe_as_a_fork_does(pids: Collection[int]) -> None:
    """Clear the page by which BoringSSL, AWS-LC and s2n notice that they run in a new process."""
    for pid in pids:
        for addresses, *_, flags in proc.mappings(pid):
            if "wf" in flags and len(addresses) == mmap.PAGESIZE:
                with open(f"/proc/{pid}/mem", "r+b", 0) as memory:
                    os.pwrite(memory.fileno(), bytes(len(addresses)), addresses.start)


def expire_openssl(folder: Path, started_at: float) -> None:
    """Date the last reseed of each generator in CRIU's images back to 1970.

    Going by content finds every copy of the library, also one that is linked into a wheel.
    """
    plausible = range(int(started_at) - 1, int(time.time()) + 2)
    for path in folder.glob("pages-*.img"):
        if not path.stat().st_size:
            continue
        with open(path, "r+b") as file:
            # Memory is full of zeros, so a text that ends in those is four times slower to find.
            for offset in _find(file.fileno(), _LENGTHS.rstrip(b"\0")):
                data = os.pread(file.fileno(), _FIELDS.size, offset).ljust(_FIELDS.size, b"\0")
                _, _, reseeded_at, interval_s = _FIELDS.unpack(data)
                is_generator = data.startswith(_LENGTHS) and 0 < interval_s <= 1 << 20
                if is_generator and reseeded_at in plausible:
                    os.pwrite(file.fileno(), bytes(8), offset + _TIME_OFFSET)


def notes(pids: Collection[int]) -> list[str]:
    """Name the libraries in the program whose generators we cannot reach."""
    names = {os.path.basename(path) for pid in pids for path in proc.mapped_paths(pid)}
    found = [text for file, text in _OUT_OF_REACH.items() if any(re.match(file, n) for n in names)]
    if not found:
        return []
    return [
        f"the program has loaded {' and '.join(found)}, whose generator cannot be reseeded. If it "
        "has drawn from that already, copies may make the same TLS keys and tokens with it"
    ]


def _find(fd: int, text: bytes) -> list[int]:
    """Return each offset of a text in a file. The C library searches on every core."""
    memmem = ctypes.CDLL(None).memmem
    memmem.restype = ctypes.c_void_p
    memmem.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)
    # ctypes gives the address only of a writable mapping. Nothing is written to it.
    with mmap.mmap(fd, 0) as content:
        start, size = ctypes.addressof(ctypes.c_char.from_buffer(content)), len(content)

        def search(offset: int) -> Iterator[int]:
            end = min(size, offset + _PIECE_BYTES + len(text) - 1)
            while address := memmem(start + offset, end - offset, text, len(text)):
                yield address - start
                offset = address - start + 1

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            pieces = pool.map(lambda offset: list(search(offset)), range(0, size, _PIECE_BYTES))
            return [offset for piece in pieces for offset in piece]
