"""A temporary folder for a benchmark's stores."""

import contextlib
import tempfile

from tests.support.stand_in import helpers_of, wait_for


@contextlib.contextmanager
def folder_for_stores():
    """A companion outlives its command and still writes, so the folder is removed only after it."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder
        wait_for(lambda: not helpers_of(folder))
