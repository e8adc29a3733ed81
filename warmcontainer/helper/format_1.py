"""Read a snapshot of version 1, which release c591ac1 made, as one of today's. No file changes."""

import os
import stat
from collections.abc import Iterable
from typing import Any

from warmcontainer.helper.format import (
    CacheFile,
    Checksum,
    Contents,
    File,
    FileSet,
    Hook,
    MadeBy,
    Proof,
    Record,
    Survey,
    read_json,
)

_TAR_TYPES = {
    b"2": stat.S_IFLNK,
    b"3": stat.S_IFCHR,
    b"4": stat.S_IFBLK,
    b"5": stat.S_IFDIR,
    b"6": stat.S_IFIFO,
}


def record(data: dict[str, Any]) -> Record:
    """Its key stays as it is: see planner/former_snapshot_keys.py."""
    return Record(
        format=1,
        cache=data["cache"],
        image=data["image"],
        key=dict(data["key"]),
        made_by=MadeBy(release="0.3.0", driver=data["driver"]),
        parts=data["parts"],
        helper_image=data["helper_image"],
        tools=data["init_volume"],
        has_shell=data["has_shell"],
        after_restore=[Hook(*pair) for pair in data["after_restore"]],
        files={name: Checksum(size) for name, size in dict(data["sizes"]).items()},
        cached_s=data["cached_s"],
        restored_s=data["restored_s"],
    )


def contents(folder: str, own_folders: Iterable[str]) -> tuple[Contents, Proof]:
    """That version saved the own folders whole, so they count as absent but for its files."""
    old, emptied = read_json(folder, "processes.json"), list(own_folders)
    found = Contents(
        format=1,
        parent_pid=int(old["pid_files"]["parent"]),
        program_pid=int(old["pid_files"]["program"]),
        pipes=old["pipes"],
        gpu_pids=old["on_gpu"],
        gpu_uuids=old["uuids"],
        gpu_devices=old["devices"],
        memory={pid: [[[at, 2 << 20]] for at in blocks] for pid, blocks in old["memory"].items()},
        own_files=_file_set(folder, "files.tar", emptied + old["absent"]),
        mounts=_survey(read_json(folder, "mounts.json")),
        cache_files={path: CacheFile(*pair) for path, pair in old["cache_files"].items()},
    )
    absent = emptied + read_json(folder, "originals.json")
    return found, Proof(originals=_file_set(folder, "originals.tar", absent))


def _survey(files: dict[str, list[int]]) -> Survey:
    """That version depends on every file of a mount, as if each folder had been listed."""
    listings: dict[str, list[str]] = {p: [] for p, state in files.items() if stat.S_ISDIR(state[0])}
    for folder, name in map(os.path.split, files):
        if folder in listings:
            listings[folder].append(name)
    return Survey(files, listings)


def _file_set(folder: str, name: str, absent: list[str]) -> FileSet:
    """Describe the files of a tar archive, which serves as their data file."""
    import tarfile

    with tarfile.open(os.path.join(folder, name), "r:") as archive:
        files = [
            File(
                path=f"/{member.name}",
                mode=_TAR_TYPES.get(member.type, stat.S_IFREG) | member.mode,
                uid=member.uid,
                gid=member.gid,
                mtime_ns=int(member.mtime * 1e9),
                size_bytes=member.size,
                device=os.makedev(member.devmajor, member.devminor),
                link=member.linkname if member.issym() else "",
                same_as=f"/{member.linkname}" if member.islnk() else "",
                pieces=[[0, member.size, member.offset_data]],
            )
            for member in archive
        ]
    return FileSet(name, files, absent)
