"""The folder of the `snapshot_dir` setting. Other hosts use it too, so none prunes it."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator

from warmcontainer.errors import StoreError
from warmcontainer.helper import stored
from warmcontainer.system import tree


def refuse_unless_writable(folder: str) -> None:
    """Make the folder if it is missing. Raise StoreError if a new snapshot cannot go there."""
    with _explained(folder):
        os.makedirs(folder, 0o700, exist_ok=True)
        if stored.others_can_write(os.stat(folder), (0, os.geteuid())):
            raise StoreError(
                f"others can write {folder}, and whoever can is root where its snapshots resume",
                fix="make it yours or root's, and run `chmod go-w` on it",
            )
        os.rmdir(tempfile.mkdtemp(prefix=stored.PARTIAL, dir=folder))


def add(source: str, target: str) -> None:
    """Move a snapshot there. Other hosts see all of it or nothing."""
    folder = os.path.dirname(target)
    with _explained(folder):
        stored.clear_abandoned(folder)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(source, target)


def _copy(source: str, target: str) -> None:
    partial = tempfile.mkdtemp(prefix=stored.PARTIAL, dir=os.path.dirname(target))
    try:
        for name in os.listdir(source):
            with open(shutil.copy(os.path.join(source, name), partial), "rb") as copy:
                os.fsync(copy.fileno())
        os.rename(partial, target)
    finally:
        tree.remove(partial)


@contextlib.contextmanager
def _explained(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot add a snapshot to {folder}: {error.strerror}",
            fix="set `snapshot_dir` to a folder that you can write to, and that has room",
        ) from error
