"""Keep a cache's parts in volumes, for an engine that cannot see this host's folders."""

import os

from warmcontainer.engine import volumes
from warmcontainer.planner import legacy_keys, warmth
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import Part, digest, volume_name
from warmcontainer.planner.warmth import CacheState, Warmth
from warmcontainer.prepare.keeper import Keeper
from warmcontainer.prepare.planned import Planned
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import locks


class EngineVolumes(Keeper):
    """The store holds only a description of each part. We never see the entries."""

    is_on_host = False
    _volumes_existed = False

    def complete(self, facts: Facts) -> Facts:
        """Key the volumes by tag. A tag that is rebuilt with another Python gets new ones."""
        key = f"python-{digest([facts.machine.remote, facts.container.image])}"
        first_python = self.setup.store.recall(key)
        if first_python is None and facts.image.id:
            self.setup.store.remember(key, facts.python)
        by_tag = legacy_keys.with_first_keys(facts)
        if first_python in (None, facts.python):
            return by_tag
        return by_tag._replace(python=facts.python)

    def source_of(self, cache: CacheFolder, part: Part) -> str:
        return volume_name(cache.name, part)

    def make_ready(self, planned: Planned, lock_fds: list[int]) -> None:
        with locks.holding(os.path.join(planned.cache.path, "volumes.lock")):
            self._volumes_existed = volumes.prepare(
                self.setup.engine, planned.cache, planned.plan, planned.facts.image.id
            )

    def may_hold_entries(self, cache: CacheFolder, part: Part) -> bool:
        return True

    def warmth(self, planned: Planned) -> Warmth:
        found = warmth.judge(planned.plan, planned.facts.env, (), (), False, planned.has_gpu)
        if self._volumes_existed and found.state == CacheState.FIRST_RUN:
            return Warmth.of(CacheState.UNSEEN, cache=planned.plan.name)
        return found
