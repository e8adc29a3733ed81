"""Add this host's entries to what a registry holds, while other hosts may be doing the same.

A registry cannot compare and swap. So the layers go up first, a tag is moved only if it is still
as it was when we merged it, and we look again a moment later.
"""

import contextlib
import random
import time
from collections.abc import Callable

from warmcontainer.errors import WarmcontainerError
from warmcontainer.planner.keys import Part
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import cache_access, cache_image, pull_images, push, registry

_ATTEMPTS, _SAME_FAILURES, _SETTLE_S = 20, 3, 3


def publish(
    setup: Setup, image: str, repository: str, user: str, is_whole: Callable[[], bool]
) -> None:
    """Merge the registry's entries with ours and push, until the registry has them all.

    `is_whole` says whether nothing has been written to the cache since it was found quiet.
    """
    wanted, quiet = cache_access.Wanted.here(setup, image), Reporter(lambda text: None)
    seen: dict[str, str] = {}
    failures: list[tuple[str, dict[str, str]]] = []

    def adopt(part: Part) -> Part:
        return cache_image.rekeyed(part, "user", user)

    for _ in range(_ATTEMPTS):
        try:
            seen = {tag: registry.digest_of(setup.engine, repository, tag) for tag in wanted.tags()}
            published: set[tuple[str, str]] = set()
            with contextlib.suppress(registry.Missing):
                pull_images.pull(setup, wanted, repository, adopt=adopt, names=published)
            cache = CacheFolder(setup.store, wanted.name)
            with cache_access.reading(setup, cache, quiet, already_sent=published) as held:
                parts = push.choose(held, wanted)
                if {(p.scope, m.path) for p in parts for m, _ in held.files(p)} <= published:
                    return

            def may_move(tag: str, seen: dict[str, str] = seen) -> bool:
                return is_whole() and registry.digest_of(setup.engine, repository, tag) == seen[tag]

            list(push.push_each(setup, image, repository, quiet, may_move, published))
            failures.clear()
        except WarmcontainerError as error:
            # An error is taken to last only if it keeps coming, and nobody else gets through.
            failures.append((str(error), seen))
            if failures.count(failures[-1]) == _SAME_FAILURES:
                raise
        if not is_whole():
            return
        time.sleep(_SETTLE_S * (1 + random.random()))
    problem = failures[-1][0] if failures else "other hosts kept replacing it"
    raise registry.RegistryError(f"gave up: {problem}", fix="push with `warmcontainer cache push`")
