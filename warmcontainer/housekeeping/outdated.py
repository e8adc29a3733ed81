"""What a driver upgrade has made useless."""

from warmcontainer.store import snapshots
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store

RENEWAL = "`warmcontainer warm --all` renews the caches, and `warmcontainer snapshot` a snapshot"


def outdated(store: Store, driver: str) -> list[str]:
    """Name each cache and snapshot that is for another driver than this one."""
    found = [
        f"the cache {cache.name} is for driver {', '.join(old)}"
        for cache in CacheFolder.all_in(store)
        if (old := cache.replaced_drivers(driver))
    ]
    made_for = [
        (s.record.image, s.record.made_by.driver) for s in snapshots.all_in(store) if driver
    ]
    return found + [
        f"a snapshot of {image} is for driver {old}"
        for image, old in made_for
        if old not in ("", driver)
    ]
