"""Fill the bytecode cache, with the image's own Python and none of the user's mounts."""

import json
import os
from collections.abc import Collection
from typing import Any, NamedTuple, TypedDict

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.errors import WorkloadFailed
from warmcontainer.planner.keys import Part, digest
from warmcontainer.planner.kinds import BYTECODE
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup, SetupMessage
from warmcontainer.store import bytecode_part, merge
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import read_json, write_atomically, write_json
from warmcontainer.system import locks, resources, tree
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates

MIN_MISSES = 20
"""Fewer modules than this compile faster than a container starts."""
_WORK = "/warmcontainer-work"


class FillerRequest(TypedDict):
    """What the background process of `bytecode_filler` is told."""

    setup: SetupMessage
    cache: str
    part: dict[str, Any]
    image_id: str
    interpreter: str
    misses_folder: str
    detached: bool
    later: bool
    """Whether the container is only created now."""


class OwnMisses(NamedTuple):
    """One container's list of misses, which no other container adds to and no filler empties."""

    folder: str
    tried: frozenset[str]
    """What had been tried when it started. Whatever is compiled later was missing then."""


class BytecodeCache(NamedTuple):
    """One cache's bytecode part, and the build to compile its entries from."""

    setup: Setup
    cache: CacheFolder
    part: Part
    image_id: str
    interpreter: str

    @classmethod
    def of(cls, planned: Planned) -> "BytecodeCache | None":
        """Return None if the plan keeps no bytecode, or the image ships its own."""
        slot, facts = planned.plan.hook_slot, planned.facts
        if slot is None or not facts.may_lack_bytecode:
            return None
        return cls(planned.setup, planned.cache, slot.part, facts.image.id, facts.interpreter)

    @classmethod
    def from_request(cls, request: FillerRequest) -> "BytecodeCache":
        setup = Setup.from_message(request["setup"])
        cache, part = CacheFolder(setup.store, request["cache"]), Part.from_json(request["part"])
        return cls(setup, cache, part, request["image_id"], request["interpreter"])

    def fill_all(self) -> int:
        """Compile every module that lacks bytecode, once a build. Return how many were new."""
        done_path = self._path(f"filled-{digest(self.image_id)}")
        with locks.holding(self._path("fill.lock")):
            added = 0 if os.path.exists(done_path) else self._compile(None)
            write_json(done_path, True)
        return added

    def tried(self) -> frozenset[str]:
        """Return the digest of each missed path that has been compiled, with success or not.

        Some never get an entry, such as those that a container installs as it starts.
        """
        return frozenset(read_json(self._tried_path) or ())

    def fill_misses(self, own: OwnMisses | None = None) -> int:
        """Compile the modules that one container, or any, has missed. Return how many were new."""
        shared_folder = bytecode_part.misses_folder(self.cache.part_path(self.part))
        with locks.holding(self._path("fill.lock")):
            tried = self.tried()
            folder, skipped = own or (shared_folder, tried)
            missed = bytecode_part.take_misses(folder)
            paths = {path for path in missed if digest(path) not in skipped}
            if len(paths) < MIN_MISSES:
                return 0
            added = self._compile(paths)
            write_json(self._tried_path, sorted(tried | set(map(digest, paths))))
        return added

    @property
    def _tried_path(self) -> str:
        return self._path(f"tried-{digest(self.image_id)}")

    def _path(self, name: str) -> str:
        return os.path.join(self.cache.part_path(self.part), name)

    def _compile(self, paths: Collection[str] | None) -> int:
        """Run templates/bytecode.py, and move its entries in. Raises WorkloadFailed."""
        from warmcontainer.engine.scratch import scratch
        from warmcontainer.workload.runner import Workload, run_workload

        with (
            scratch(self.setup.store, self.setup.engine) as space,
            tree.folder(space.path, "job/entries", create=True) as fd,
        ):
            mounts = [Mount(_WORK, f"{space.path}/job")]
            if paths is None:  # It can then skip what earlier builds have left.
                mounts.append(Mount(BYTECODE.path, self.cache.data_path(self.part), True))
            else:
                listed = os.fsencode("\0".join(sorted(paths)))
                write_atomically(f"{space.path}/job/paths", listed, 0o644)
            selinux = self.setup.engine.info(self.setup.store).selinux
            added = [word for mount in mounts for word in mount.docker_flags(selinux=selinux)]
            workload = Workload(self._line(takes_all=paths is None), added, shows_output=False)
            run_workload(self.setup, workload).checked()
            count = sum(1 for _ in tree.walk(fd))
            with tree.folder(self.cache.data_path(self.part)) as target_fd:
                merge.move_entries(fd, target_fd)
        return count

    def _line(self, takes_all: bool) -> RunArgs:
        """Return the line that compiles. For a running container's misses, it holds back."""
        cores = self.setup.settings.jobs or resources.usable_cores()
        jobs = cores if takes_all else max(1, min(4, cores // 2))
        image, _, platform = self.image_id.partition("#")
        flags = [Flag("--network", "none"), Flag("--user", "0:0"), Flag("--no-healthcheck")]
        flags.append(Flag("--env", "NVIDIA_VISIBLE_DEVICES=void"))
        if not takes_all:
            flags.append(Flag("--workdir", "/"))
        if platform:
            flags.append(Flag("--platform", platform))
        if not takes_all and not self.setup.engine.info(self.setup.store).rootless:
            flags.append(Flag("--cpu-shares", "2"))
        # Only a search for all modules needs the image's own search path.
        options = ["-B"] if takes_all else ["-B", "-S"]
        script, hook = Templates().read("bytecode.py"), bytecode_part.hook_source().decode()
        command = [*options, "-c", script, _WORK, hook, str(jobs)]
        return RunArgs((), tuple(flags), (image,)).with_command(command, self.interpreter)


def filler_request(planned: Planned, detached: bool, later: bool) -> bytes:
    """Return a `FillerRequest` as JSON, or nothing if there is no work for a filler."""
    target = BytecodeCache.of(planned)
    if target is None or not planned.setup.settings.precompile:
        return b""
    request = FillerRequest(
        setup=planned.setup.to_message("jobs"),
        cache=planned.plan.name,
        part=target.part.to_json(),
        image_id=target.image_id,
        interpreter=target.interpreter,
        misses_folder=bytecode_part.misses_folder(planned.cache.part_path(target.part)),
        detached=detached,
        later=later,
    )
    return json.dumps(request).encode()


def own_misses(planned: Planned, folder: str) -> OwnMisses:
    """Return the list of a container that is about to start with `folder` for its misses."""
    target = BytecodeCache.of(planned)
    return OwnMisses(folder, target.tried() if target else frozenset())


def fill(
    planned: Planned, say: Reporter, *, takes_all: bool = False, own: OwnMisses | None = None
) -> int:
    """Compile the missed modules now, or all. Return how many, and only warn of a failure."""
    target = BytecodeCache.of(planned)
    try:
        if target:
            return target.fill_all() if takes_all else target.fill_misses(own)
    except WorkloadFailed as failure:
        say.warn(f"compiling Python's bytecode {failure}")
    return 0
