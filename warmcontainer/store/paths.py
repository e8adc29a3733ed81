"""Where the store is, and the one write that every run makes to it. Kept light for `replay`."""

import os
import time

STAMP_BYTES = 18
OWNER = "host"
"""A link whose text names the host that a store on a network filesystem belongs to."""
ROOM_BYTES = 1 << 30
"""What a first start may write. Most frameworks fail if they cannot write an entry."""
_ROOM_FILES = 10_000


def user_folder(variable: str, default: str) -> str:
    """Return an XDG base folder. With HOME unset, the passwd entry gives the home."""
    chosen = os.environ.get(variable, "")
    if os.path.isabs(chosen):
        return chosen
    home = os.path.expanduser("~")
    return os.path.join(home, default) if os.path.isabs(home) and home != "/" else ""


def store_root() -> str:
    """Return the store's folder, or nothing for a user with no home who has not chosen one."""
    base = user_folder("XDG_CACHE_HOME", ".cache")
    chosen = os.path.expanduser(os.environ.get("WARMCONTAINER_HOME", ""))
    root = existing = chosen or (base and os.path.join(base, "warmcontainer"))
    if root and os.geteuid() == 0:
        # Under `sudo -E`, root would leave folders in a user's home that they cannot remove.
        while not os.path.exists(existing):
            existing = os.path.dirname(os.path.abspath(existing))
        owner = os.stat(existing).st_uid
        if owner and (not chosen or str(owner) == os.environ.get("SUDO_UID")):
            return os.path.expanduser("~root/.cache/warmcontainer")
    return root


def has_room(path: str) -> bool:
    """Return whether there is space for our own records."""
    space = os.statvfs(path)
    return not space.f_blocks or space.f_bavail * space.f_frsize >= 1 << 20


def limits_of(root: str) -> tuple[bool, bool]:
    """Return whether the store is nearly full, and whether it is mounted noexec."""
    while not os.path.exists(root):
        root = os.path.dirname(root)
    space = os.statvfs(root)
    lacks_bytes = space.f_blocks > 0 and space.f_bavail * space.f_frsize < ROOM_BYTES
    lacks_files = space.f_files > 0 and space.f_favail < _ROOM_FILES
    return lacks_bytes or lacks_files, bool(space.f_flag & os.ST_NOEXEC)


def host_name() -> str:
    """Return a name for this host. Clones of one disk share their machine ID, so it has both."""
    try:
        with open("/etc/machine-id") as file:
            machine = file.read(8).strip()
    except OSError:
        machine = ""
    return f"{os.uname().nodename}-{machine}".replace("/", "-")


def for_this_host(root: str) -> str:
    """Return this host's store.

    On a network filesystem, `root` is one host's store, and the others' lie below it.
    """
    try:
        owner = os.readlink(os.path.join(root, OWNER))
    except OSError:
        return root
    return root if owner == host_name() else os.path.join(root, "hosts", host_name())


def append_stamp(path: str) -> None:
    """Add the present time to a log, as one line of STAMP_BYTES."""
    with open(path, "ab") as file:
        file.write(b"%017.6f\n" % time.time())


def count_one(path: str) -> None:
    """Add one to a counter. Its file never grows."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.lockf(fd, os.F_LOCK, 0)
        os.pwrite(fd, (int.from_bytes(os.pread(fd, 7, 0), "little") + 1).to_bytes(8, "little"), 0)
    finally:
        os.close(fd)


def read_count(path: str) -> int:
    with open(path, "rb") as file:
        return int.from_bytes(file.read(7), "little")
