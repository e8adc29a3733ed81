"""Turn a plan into the mounts that a container gets.

When the store has been deleted, a restart makes the engine create each mounted folder anew, as
root's. A container with another user could not write there, and frameworks fail on that. So a
container that is not root's and may be restarted gets memory at each cache's path, and the cache
is mounted over it through a link that lies in the store. Without the store there is no link, the
empty folder lands out of the way, and the container runs cold.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from warmcontainer.planner.container import is_within
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kind import ROOT
from warmcontainer.planner.kinds import BYTECODE
from warmcontainer.planner.records import BYTECODE_MISSES, THROWAWAY_OPTIONS, CachePlan
from warmcontainer.store.bytecode_part import BuildView
from warmcontainer.store.cache_folder import CacheFolder

if TYPE_CHECKING:
    from warmcontainer.planner.create_request import CreateRequest

_LINKS = "links"
LINKS_TARGET = f"{ROOT}/.{_LINKS}"


class Mount(NamedTuple):
    """One mount that we add to a container."""

    target: str
    source: str = ""
    """A host folder or a volume's name. Empty for memory that ends with the container."""
    read_only: bool = False
    owner: str = ""
    """The uid that memory belongs to. At a restart, runc before 1.1.9 drops its mode."""

    @property
    def tmpfs(self) -> str:
        """The value of `--tmpfs` for it."""
        return f"{self.target}:{THROWAWAY_OPTIONS}" + (f",uid={self.owner}" if self.owner else "")

    def docker_flags(self, *, selinux: bool) -> list[str]:
        """Return the `docker run` flags that make this mount."""
        if not self.source:
            return [f"--tmpfs={self.tmpfs}"]
        # `-v` lets a container restart after its cache was deleted, but cannot say a colon.
        if ":" in self.source + self.target:
            fields = [f"source={self.source}", f"target={self.target}"]
            quoted = ",".join('"' + field.replace('"', '""') + '"' for field in fields)
            kind = "bind" if self.source.startswith("/") else "volume"
            return ["--mount", f"type={kind},{quoted}{',readonly' if self.read_only else ''}"]
        return ["-v", self._bind(selinux)]

    def added_to(self, request: "CreateRequest", *, selinux: bool) -> "CreateRequest":
        """Return a request that also makes this mount."""
        host = request.host
        if not self.source:
            options = self.tmpfs.removeprefix(f"{self.target}:")
            return request.changed({"Tmpfs": {**(host.get("Tmpfs") or {}), self.target: options}})
        if ":" in self.source + self.target:
            item = {"Source": self.source, "Target": self.target, "ReadOnly": self.read_only}
            item["Type"] = "bind" if self.source.startswith("/") else "volume"
            return request.changed({"Mounts": [*(host.get("Mounts") or ()), item]})
        return request.changed({"Binds": [*(host.get("Binds") or ()), self._bind(selinux)]})

    def _bind(self, selinux: bool) -> str:
        options = [name for name, is_on in (("ro", self.read_only), ("z", selinux)) if is_on]
        return ":".join(filter(None, [self.source, self.target, ",".join(options)]))


def direct(plan: CachePlan, facts: Facts, sources: Mapping[str, str]) -> list[Mount]:
    """Return the plan's mounts, each at its own path.

    `sources` has the folder or volume of each.
    """
    mounts = [Mount(path, source) for path, source in sources.items() if path != BYTECODE.path]
    if slot := plan.hook_slot:
        view = BuildView(os.path.dirname(sources[slot.path]), facts.image.build)
        mounts.append(Mount(slot.path, view.entries_folder, read_only=True))
        mounts.append(Mount(slot.hook, view.hook_folder(facts.account.uid)))
        mounts.append(Mount(BYTECODE_MISSES, view.misses_folder))
    return mounts + [Mount(path) for path in plan.throwaway]


def through_links(mounts: list[Mount], cache: CacheFolder, uid: str) -> list[Mount]:
    """Return mounts with the same effect, which leave a container runnable without the store."""
    linked = _linked(mounts)
    if not linked:
        return mounts
    outermost = [m for m in linked if not any(o != m and _is_below(m, o) for o in linked)]
    return [
        *(mount for mount in mounts if mount not in linked),
        *(Mount(mount.target, owner=uid) for mount in outermost),
        # `docker cp` mounts no memory, and fails on a link that leads nowhere. These make the
        # folders for it, and are hidden once the caches are mounted.
        *(Mount(f"{mount.target}/.{_LINKS}", links_path(cache), True) for mount in outermost),
        Mount(LINKS_TARGET, links_path(cache)),
        *(mount._replace(target=f"{LINKS_TARGET}/{_link_name(mount)}") for mount in linked),
    ]


def make_links(mounts: list[Mount], cache: CacheFolder) -> None:
    """Create the links in the store that `through_links` mounts through."""
    for mount in _linked(mounts):
        path = os.path.join(links_path(cache), _link_name(mount))
        if not os.path.islink(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.rmdir(path)  # The engine made it, while the link was missing.
            with contextlib.suppress(FileExistsError):
                # `docker cp` refuses a mount whose path has an absolute link.
                folder = os.path.dirname(f"{LINKS_TARGET}/{_link_name(mount)}")
                os.symlink(os.path.relpath(mount.target, folder), path)


def links_path(cache: CacheFolder) -> str:
    """Return the folder of the cache's links."""
    return os.path.join(cache.path, _LINKS)


def _linked(mounts: list[Mount]) -> list[Mount]:
    """Return the writable caches in our own folder, and the memory that is mounted inside them."""
    caches = [m for m in mounts if m.source and not m.read_only and is_within(m.target, ROOT)]
    # The hook does without its list of misses.
    caches = [mount for mount in caches if mount.target != BYTECODE_MISSES]
    return [mount for mount in mounts if any(_is_below(mount, cache) for cache in caches)]


def _is_below(mount: Mount, other: Mount) -> bool:
    return is_within(mount.target, other.target)


def _link_name(mount: Mount) -> str:
    """Return the path of a mount's link. It lies deeper than its target, which is mounted first."""
    depth = mount.target.removeprefix(ROOT).count("/")
    return "in/" * depth + f"{os.path.basename(mount.target)}-{digest(mount.target)[:6]}"
