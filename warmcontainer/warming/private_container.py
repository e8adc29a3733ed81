"""Run a warm-up so that what it compiles may leave the host.

A file does not show which container wrote it. So for each cache of the user's own program, the
warm-up gets a folder of its own that starts with the public entries only. All that this holds at
the end is public, and moves into the cache.
"""

import contextlib
import os
from functools import partial

from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.engine import cache_users
from warmcontainer.engine.image_files import files_of
from warmcontainer.engine.reclaim import reclaiming
from warmcontainer.engine.scratch import scratch
from warmcontainer.planner import secrets
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.records import Slot
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.privacy import retire_secrets
from warmcontainer.scan.shipped import copy_folder
from warmcontainer.store import merge, origins
from warmcontainer.system import tree
from warmcontainer.workload.warm_up import Runner


def run_privately(runner: Runner, planned: Planned, warm_up: WarmUp) -> None:
    """Run the warm-up. If it has private input, or the user sends that anyway, it runs as usual."""
    setup, cache = planned.setup, planned.cache
    if planned.storage.is_on_host:
        # Otherwise an export would search all that is compiled now for the values of past runs.
        reclaiming(setup.engine, setup.store, cache.path, partial(retire_secrets, setup, cache))
    is_ordinary = secrets.has_private_input(planned.facts) or setup.settings.include_private
    if is_ordinary or not planned.storage.is_on_host:
        runner(planned, warm_up)
        return
    slots = [
        slot
        for slot in planned.plan.slots
        if slot.part.scope != Scope.DOWNLOADS and secrets.holds_program(slot.part, slot.kind.name)
    ]
    with scratch(setup.store, setup.engine) as space:
        reclaimed = partial(reclaiming, setup.engine, setup.store)
        copies = {slot.path: os.path.join(space.path, str(n)) for n, slot in enumerate(slots)}
        for slot in slots:
            reclaimed(cache.path, partial(_copy_public, planned, slot, copies[slot.path]))
        try:
            runner(planned._replace(own_folders=copies), warm_up)
        finally:
            users = cache_users.find(setup.engine, setup.store)
            for slot in slots:
                is_idle = not users.are_running_in(cache.part_path(slot.part))
                keep = partial(_keep, planned, slot, copies[slot.path], is_idle)
                reclaimed(cache.path, partial(reclaimed, space.path, keep))


def _copy_public(planned: Planned, slot: Slot, copy: str) -> None:
    """Make the folder `copy`, with a slot's public entries and what the image has there."""
    cache, (workspace, name) = planned.cache, os.path.split(copy)
    public = origins.read(cache.part_path(slot.part))
    tree.remove(copy)
    with (
        tree.folder(cache.data_path(slot.part), slot.subfolder) as fd,
        tree.folder(workspace, name, create=True) as copy_fd,
    ):
        for file in tree.walk(fd):
            if os.path.join(slot.subfolder, file.path) in public:
                with contextlib.suppress(FileNotFoundError):
                    tree.copy_in(file, copy_fd)
        # The copies are checked, since another container may be changing the originals.
        for file in tree.walk(copy_fd):
            if not origins.fits(public[os.path.join(slot.subfolder, file.path)], file):
                os.unlink(file.name, dir_fd=file.folder_fd)
        if slot.seed:
            with files_of(planned.setup.engine, cache.store, planned.facts.image.id) as image_files:
                copy_folder(image_files, slot.seed, copy_fd, workspace)


def _keep(planned: Planned, slot: Slot, copy: str, is_idle: bool) -> None:
    """Record the files of a slot's copy as public, and move them into the cache.

    They take the place of what ordinary containers have compiled, unless one may be using that.
    """
    cache = planned.cache
    with (
        tree.folder(copy) as copy_fd,
        tree.folder(cache.data_path(slot.part), slot.subfolder, create=True) as fd,
    ):
        marks = {f.path: origins.mark_of(f) for f in tree.walk(copy_fd, tree.stop_if_shut_out)}
        for file in tree.walk(fd, tree.stop_if_shut_out) if is_idle else ():
            if file.path in marks and not origins.fits(marks[file.path], file):
                os.unlink(file.name, dir_fd=file.folder_fd)
        in_part = {os.path.join(slot.subfolder, path): mark for path, mark in marks.items()}
        origins.add(cache, slot.part, in_part)
        merge.move_entries(copy_fd, fd)
