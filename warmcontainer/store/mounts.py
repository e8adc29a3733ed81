"""What the kernel's mount tables say about a folder."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from warmcontainer.planner.container import is_within

_NETWORK = re.compile(
    r"nfs4?|cifs|smb3?|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|afs|panfs"
    r"|fuse\.(sshfs|s3fs|gcsfuse|glusterfs|ceph-fuse|juicefs|rclone)"
)


class _MountRow(NamedTuple):
    """One line of /proc/PID/mountinfo."""

    device: str
    root: str
    """The folder of that device which is mounted."""
    point: str
    filesystem: str


def _table(process: str) -> Iterator[_MountRow]:
    """Yield the mounts that a process sees."""
    with contextlib.suppress(OSError), open(f"/proc/{process}/mountinfo", "rb") as file:
        for line in file:
            fields = line.split(b" ")
            root, point = (
                os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field))
                for field in fields[3:5]
            )
            yield _MountRow(
                fields[2].decode(), root, point, fields[fields.index(b"-") + 1].decode()
            )


def _holding(path: str) -> _MountRow | None:
    """Return the mount that a host path lies on."""
    above = [mount for mount in _table("self") if is_within(path, mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)


def filesystem_of(path: str) -> str:
    """Return the type of the filesystem that a path lies on, such as `ext4`."""
    mount = _holding(os.path.realpath(path))
    return mount.filesystem if mount else ""


def is_network_filesystem(filesystem: str) -> bool:
    return bool(_NETWORK.fullmatch(filesystem))


def mounted_below(path: str) -> set[str]:
    """Return folders below `path` that any visible process has mounted, whichever engine started
    it.
    """
    ours = _holding(path)
    if not ours:
        return set()
    on_device = os.path.normpath(os.path.join(ours.root, os.path.relpath(path, ours.point)))
    found, seen = set(), set()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            namespace = os.readlink(f"/proc/{process}/ns/mnt")
            if namespace in seen:
                continue
            seen.add(namespace)
        for mount in _table(process):
            if mount.device == ours.device and is_within(mount.root, on_device):
                found.add(path + mount.root[len(on_device) :])
    return found
