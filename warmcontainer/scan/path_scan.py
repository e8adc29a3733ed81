"""Scan a library, a program, a wheel or a folder on this host."""

import functools
import os
import stat
from collections.abc import Callable

from warmcontainer.binary.region import Region
from warmcontainer.cuda.inventory import Inventory
from warmcontainer.errors import InputError
from warmcontainer.scan import archives
from warmcontainer.scan.build_inventory import START_BYTES, Survey, is_worth_reading

_TAR_MAGIC_END = 262
_PACKAGES = (
    ".whl",
    ".egg",
    ".conda",
    ".deb",
    ".rpm",
    ".zip",
    ".tar",
    ".tgz",
    ".txz",
    ".tar.gz",
    ".tar.bz2",
    ".tar.xz",
    ".tar.zst",
    *(".sif", ".simg", ".sqsh", ".sqfs", ".squashfs"),
)


def scan_path(
    path: "str | os.PathLike[str]", on_progress: Callable[[int], None] | None = None
) -> Inventory:
    """Return the inventory of a file or folder.

    Links to files are followed and links to folders are not. Each file is read once.

    `on_progress` gets the total size of the files passed so far.
    """
    root = os.path.realpath(path)
    try:
        mode = os.stat(root).st_mode
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            raise InputError(
                f"{os.fspath(path)} is neither a file nor a folder",
                fix="give a library, a program or a folder that holds some",
            )
        os.close(os.open(root, os.O_RDONLY))
    except OSError as error:
        raise InputError(
            f"cannot read {os.fspath(path)}: {error.strerror}",
            fix="check the path and its permissions",
        ) from error

    survey = Survey()
    seen: dict[tuple[int, int], str] = {}
    pending, total_bytes = [root], 0
    while pending:
        current = pending.pop()
        try:
            status = os.lstat(current)
            if stat.S_ISLNK(status.st_mode):
                destination = os.path.realpath(current)
                survey.add_link(current, destination)
                if os.path.isfile(destination):
                    pending.append(destination)
                continue
            survey.add_name(current)
            identity = (status.st_dev, status.st_ino)
            if identity in seen:
                if seen[identity] != current:
                    survey.add_link(current, seen[identity])
                continue
            seen[identity] = current
            if stat.S_ISDIR(status.st_mode):
                names = sorted(os.listdir(current), reverse=True)
                pending += [os.path.join(current, name) for name in names]
            elif stat.S_ISREG(status.st_mode) and status.st_size:
                _add_file(survey, current, status.st_size, current == root)
                total_bytes += status.st_size
                if on_progress:
                    on_progress(total_bytes)
        except OSError as error:
            survey.add_unreadable(current, error.strerror or str(error))
    inventory = survey.inventory()
    unread = [file for file in inventory.unreadable if file.reason.startswith(archives.UNREAD)]
    if unread and not inventory.libraries:
        raise InputError(
            f"cannot tell whether {unread[0].path} holds CUDA code: {unread[0].reason}",
            fix="unpack it and give the folder, as by `unsquashfs` or `apptainer build "
            "--sandbox` for an image, or download it again if it is a wheel",
        )
    return inventory


def _add_file(survey: Survey, path: str, size: int, is_named: bool) -> None:
    """Survey one file. Archives are opened only if the user named them, or by their suffix."""
    # The file may have become a FIFO since it was listed.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        start = os.pread(descriptor, _TAR_MAGIC_END, 0)
        if is_worth_reading(start[:START_BYTES]):
            survey.add_binary(path, Region(functools.partial(os.pread, descriptor), 0, size))
        elif is_named or path.lower().endswith(_PACKAGES):
            with open(descriptor, "rb", closefd=False) as file:
                archives.add_archive(survey, path, file, start)
    finally:
        os.close(descriptor)
