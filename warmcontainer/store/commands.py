"""Remember which commands have lately had background help, which most need only once."""

import contextlib
import os
import time
from collections.abc import Sequence

from warmcontainer.planner.keys import digest
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system.small_files import read_json, write_json

_LIFETIME_S = 3600
_KEPT = 64
_TELLING_WORDS = 3
"""As in `python -m app`. Later words are mostly data, which may differ in every run."""


def claim_first_run(cache: CacheFolder, build: str, argv: Sequence[str]) -> bool:
    """Return whether this build has not run this command for an hour, and note that it does now."""
    path, key = os.path.join(cache.path, "commands.json"), digest([build, argv[:_TELLING_WORDS]])
    recent = {}
    with contextlib.suppress(TypeError, ValueError):
        recent = {name: at for name, at in read_json(path) if abs(time.time() - at) < _LIFETIME_S}
    if key in recent:
        return False
    write_json(path, [*recent.items(), (key, time.time())][-_KEPT:])
    return True
