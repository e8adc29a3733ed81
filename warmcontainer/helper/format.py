"""The files of a snapshot's folder. docs/formats.md lists them.

The host writes the `Record`, and the helper the `Contents` and the `Proof`. A field keeps its name
for good. One that is added has a default, and needs no new version.
"""

# ruff: noqa: RUF012

import contextlib
import json
import os
from typing import Any, NamedTuple, TypeVar

from warmcontainer.helper import codec

VERSION = 2
RECORD, CONTENTS, PROOF = "snapshot.json", "contents.json", "proof.json"
OWN_USES = "own-uses.data"
FILES_DATA, ORIGINALS_DATA = "files.data", "originals.data"
TOOL_PREFIX = "init-"
"""Of the programs that the dumped processes have open, and so must get again as they were."""
HELPER_IMAGE = "helper.tar"
_T = TypeVar("_T")


class MadeBy(NamedTuple):
    """What made a snapshot. A field is empty if it is not known, or there was no GPU."""

    release: str = ""
    criu: str = ""
    kernel: str = ""
    driver: str = ""
    packages: str = ""
    """Where the helper image's packages came from."""


class Checksum(NamedTuple):
    size_bytes: int
    sha256: str = ""
    """As `checksums.of` makes it. Empty in a snapshot of version 1."""


class Hook(NamedTuple):
    request: str
    body: str
    """In Base64."""
    key: str = ""
    """The API key of a known server."""


class Record(NamedTuple):
    """What the host knows of a snapshot."""

    cache: str
    image: str
    """As it was named then."""
    format: int = VERSION
    image_build: str = ""
    command: str = ""
    """For showing, with what looks like a secret left out."""
    key: dict[str, str] = {}
    made_by: MadeBy = MadeBy()
    parts: list[str] = []
    """The folders of the cache whose files it may have mapped."""
    cache_folders: list[str] = []
    """Where the program had our caches."""
    taken_at: float = 0
    input_bytes: int = 0
    """The size of the mounted files that a new host must read."""
    helper_image: str = ""
    tools: str = ""
    """A digest of its files with the TOOL_PREFIX."""
    has_shell: bool = False
    """Whether the image has /bin/sh."""
    shared_objects: list[str] = []
    """With `--ipc=host`, those that the program has used or looked for. The host must lack them."""
    before_snapshot: list[Hook] = []
    after_restore: list[Hook] = []
    known_hooks: int = 0
    """How many of those, at their start, are a known server's own."""
    files: dict[str, Checksum] = {}
    cached_s: float = 0
    restored_s: float = 0


class File(NamedTuple):
    """One of the container's own files."""

    path: str
    mode: int
    """With its type."""
    uid: int
    gid: int
    mtime_ns: int
    size_bytes: int = 0
    device: int = 0
    link: str = ""
    """Where a symbolic link leads."""
    same_as: str = ""
    """An earlier file that this is a hard link to."""
    attributes: dict[str, str] = {}
    """The extended ones, in hex."""
    pieces: list[list[int]] = []
    """Each stretch between holes: its offset, its length, and its offset in the data file."""


class FileSet(NamedTuple):
    """A state of some of the container's own files."""

    data_name: str = ""
    files: list[File] = []
    absent: list[str] = []


class Survey(NamedTuple):
    """The files in the user's mounts that the program has used or looked for."""

    files: dict[str, list[int]] = {}
    """By path: the mode, uid and gid, and a file's size, mtime, change time and inode. Empty for
    one that was not there. Of a large file that it has not opened, only the size and mtime."""
    listings: dict[str, list[str]] = {}
    """The names in each folder that it has listed, as `survey.shortened` gives them."""
    digests: dict[str, str] = {}
    """Of the links, and of the small files that it writes at each start."""
    checksums: dict[str, str] = {}
    """Of the other files. With that content they fit, whatever their times are."""
    outputs: list[str] = []
    """What it has only written. Those may be there or not."""
    sockets: list[str] = []
    """The outputs that are Unix sockets."""

    @property
    def input_bytes(self) -> int:
        return sum(self.files[path][3] for path in self.checksums)


class Reopened(NamedTuple):
    """A mounted log or empty file that the program has open for writing."""

    path: str
    flags: int
    mode: int
    uid: int
    gid: int


class Lock(NamedTuple):
    """One that the program holds on a mounted file."""

    path: str
    is_shared: bool


class Listener(NamedTuple):
    """A TCP socket that the program listens on."""

    pid: int
    fd: int
    address: str
    port: int
    is_ipv6_only: bool
    was_shared: bool
    """Whether it had SO_REUSEPORT, with which it is dumped in any case."""


class OwnUses(NamedTuple):
    """What the program has used of the container's layer and anonymous volumes."""

    tops: dict[str, list[int]] = {}
    """Of each outermost folder: its change time, and its record's offset and size in OWN_USES."""
    outputs: list[str] = []
    """Its logs, and the files that it wrote without looking first. Those may change."""


class CacheFile(NamedTuple):
    """A file of our caches that the program has mapped or open."""

    identity: list[int]
    blake2b: str
    copy: str = ""
    """The snapshot's file that has the same content."""
    is_held: bool = False
    """Whether the program has it open or could write to it, so that no private copy will do."""
    owner: list[int] = []
    """Its mode, uid and gid."""


class Lookup(NamedTuple):
    """A name that the program asked a DNS server for."""

    server: str
    name: str
    addresses: list[str]
    """Those on the container's own networks. Empty if the name had no address at all."""


class SemaphoreSet(NamedTuple):
    id: int
    key: int
    mode: int
    uid: int
    gid: int
    values: list[int]


class Watch(NamedTuple):
    """One of inotify."""

    pid: int
    fd: int
    number: int
    path: str
    mask: int


class Contents(NamedTuple):
    """What the helper needs beside CRIU's images. A PID is the one in the container."""

    parent_pid: int
    program_pid: int
    pipes: list[str]
    """CRIU's names for the old stdout and stderr, and for stdin if it had one."""
    format: int = VERSION
    blocked_signals: int = -1
    """The mask of the signals that the program waits for without a handler."""
    stopped_pids: list[int] = []
    """The processes that the program had stopped itself."""
    gpu_pids: list[int] = []
    gpu_uuids: list[str] = []
    gpu_devices: list[str] = []
    gpu_bytes: int = 0
    """What it holds of the GPU once it is awake."""
    sleepers: list[int] = []
    """The processes that have moved GPU memory to the file gpu-PID."""
    memory: dict[str, list[list[list[int]]]] = {}
    """Each `memory.Block` in the file memory-PID, by that PID."""
    own_files: FileSet = FileSet()
    network_files: dict[str, str] = {}
    """Those that the program has edited, as `network_files.neutral` gives them."""
    hostname: str = ""
    semaphores: list[SemaphoreSet] = []
    watches: list[Watch] = []
    sandbox: dict[str, str] = {}
    """What the engine gave the container, whether the line asked for it or not."""
    host: dict[str, str] = {}
    """As `hosts.this_one` gives it."""
    mounts: Survey = Survey()
    reopened: list[Reopened] = []
    locks: list[Lock] = []
    own_uses: OwnUses = OwnUses()
    own_logs: list[Reopened] = []
    """Those among the container's lasting files."""
    listeners: list[Listener] = []
    cache_files: dict[str, CacheFile] = {}
    lookups: list[Lookup] = []


class Fact(NamedTuple):
    """One thing that the kernel shows of a process."""

    pid: int
    topic: str
    number: int
    """Of the thread, descriptor or limit, if the topic has such."""
    name: str
    value: str


class Proof(NamedTuple):
    """What the first restore has found."""

    repairs: list[Fact] = []
    """What CRIU leaves different, and each restore must set."""
    originals: FileSet = FileSet()
    """What a new container has where the snapshot's files go."""


def read(folder: str, name: str, kind: type[_T]) -> _T:
    return codec.decode(kind, read_json(folder, name))


def read_json(folder: str, name: str) -> Any:
    with open(os.path.join(folder, name), "rb") as file:
        return json.load(file)


def write(folder: str, name: str, value: object) -> None:
    """Replace a private file in one step."""
    text = json.dumps(codec.encode(value), indent=1 if name == RECORD else None)
    partial = os.path.join(folder, f"{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(partial, "x", opener=open_private) as file:
            file.write(text)
        os.replace(partial, os.path.join(folder, name))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def open_private(path: str, flags: int) -> int:
    """Open a file for the owner of its folder alone, also if root makes it."""
    fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.geteuid() == 0:
        owner = os.stat(os.path.dirname(path))
        with contextlib.suppress(PermissionError):
            os.fchown(fd, owner.st_uid, owner.st_gid)
    return fd


def make_private_folder(path: str) -> None:
    """Make a folder and its parents, for the owner of the folder above them."""
    if not os.path.isdir(path):
        make_private_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)
        owner = os.stat(os.path.dirname(path))
        with contextlib.suppress(PermissionError):
            os.chown(path, owner.st_uid, owner.st_gid)
