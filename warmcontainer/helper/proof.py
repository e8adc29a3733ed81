"""What the first restore of a snapshot does, beyond any other."""

import os
import stat

from warmcontainer.helper import files, format, repairs, semaphores
from warmcontainer.helper.container import Container
from warmcontainer.helper.dump import VIEW
from warmcontainer.helper.format import Contents, Fact, FileSet
from warmcontainer.helper.protocol import SNAPSHOT, Failure, Obstacle


def save_originals(container: Container, saved: FileSet) -> FileSet:
    """Save what a new container has where the snapshot's files go, to undo a restore with."""
    own = files.Files(container)

    def save(data_fd: int) -> FileSet:
        paths = [*(file.path for file in saved.files), *saved.absent]
        # A hook may write anywhere in the own folders, so those are emptied and filled again.
        replaced = [file.path for file in saved.files if not stat.S_ISDIR(file.mode)]
        paths += own.with_all_below([*container.own_folders, *replaced])
        found = files.with_content(own.describe(paths, format.ORIGINALS_DATA), data_fd)
        return found._replace(absent=[*container.own_folders, *found.absent])

    with open(f"{SNAPSHOT}/{format.ORIGINALS_DATA}", "wb", 0) as data:
        return container.inside(lambda: save(data.fileno()))


def compare(container: Container, contents: Contents) -> list[Fact]:
    """Compare the restored program with the dumped one. Return what had to be repaired."""
    dumped = format.read(SNAPSHOT, VIEW, list[Fact])
    os.unlink(f"{SNAPSHOT}/{VIEW}")
    saved, own = contents.own_files, files.Files(container)
    paths = [*(file.path for file in saved.files), *saved.absent]
    problems = list(files.differences(saved, container.inside(lambda: own.describe(paths))))[:3]
    if semaphores.read(container) != contents.semaphores:
        problems.append("its System V semaphores differ")
    found = [Obstacle(f"restored, {problem}") for problem in problems]
    try:
        made = repairs.find(container, dumped)
    except Failure as failure:
        found += failure.obstacles
    if found:
        raise Failure(found)
    return made
