"""Temporary stores for the benchmarks."""

import contextlib
import tempfile
from pathlib import Path

from tests.support.stand_in import helpers_of, wait_for


@contextlib.contextmanager
def folder_for_stores():
    """A temporary folder that is removed only once our background processes have left it."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder
        wait_for(lambda: not helpers_of(folder))


def empty_store(folder):
    return Path(tempfile.mkdtemp(dir=folder), "store")
