"""Files with no name, which end with their last descriptor."""

import os


def file(content: bytes = b"") -> int:
    """Return the descriptor of a new file that holds `content`. It is in memory where it can be."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("warmcontainer")  # noqa: TID251
    else:  # Conda's Python lacks that. A folder is the second choice, since it can be full.
        folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
        fd = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    with open(fd, "wb", closefd=False) as stream:
        stream.write(content)
    return fd


def path(content: bytes) -> str:
    """Return a path to such a file that children can open too. It still works after an `exec`."""
    fd = file(content)
    os.set_inheritable(fd, True)
    return f"/proc/{os.getpid()}/fd/{fd}"
