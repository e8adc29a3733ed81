"""Where the store is, and the one write that every run makes to it. Kept light for `replay`."""

import os
import time

STAMP_BYTES = 18


def user_folder(variable: str, default: str) -> str:
    """An XDG base folder. With HOME unset, the passwd entry gives the home."""
    chosen = os.environ.get(variable, "")
    if os.path.isabs(chosen):
        return chosen
    home = os.path.expanduser("~")
    return os.path.join(home, default) if os.path.isabs(home) and home != "/" else ""


def store_root() -> str:
    """Empty for a user with no home who has not chosen a folder."""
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
    """Without it a compile fails to write its entry, which some frameworks treat as fatal."""
    space = os.statvfs(path)
    return not space.f_blocks or space.f_bavail * space.f_frsize >= 1 << 20


def append_stamp(path: str) -> None:
    with open(path, "ab") as file:
        file.write(b"%017.6f\n" % time.time())


def count_one(path: str) -> None:
    """The file never grows, however many are counted."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.lockf(fd, os.F_LOCK, 0)
        os.pwrite(fd, (int.from_bytes(os.pread(fd, 7, 0), "little") + 1).to_bytes(8, "little"), 0)
    finally:
        os.close(fd)


def read_count(path: str) -> int:
    with open(path, "rb") as file:
        return int.from_bytes(file.read(7), "little")
