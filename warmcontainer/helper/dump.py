"""Watch a program start, and save it."""

import os
import time
from pathlib import Path

from warmcontainer.helper import (
    connections,
    files,
    format,
    kernel_view,
    linux,
    lookups,
    memory,
    mounts,
    obstacles,
    proc,
    reseed,
    sandbox,
    semaphores,
    state,
    watches,
)
from warmcontainer.helper.container import FIRST_PID, Container, in_a_child
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.format import Contents, FileSet
from warmcontainer.helper.gpu import Gpu, device_files
from warmcontainer.helper.network_files import NetworkFiles
from warmcontainer.helper.protocol import SNAPSHOT, Cause, Failure, Obstacle
from warmcontainer.helper.state import State

VIEW = "view.json"
"""The kernel's view of the dumped program. It lies in the snapshot until the proof."""


def examine(container: Container) -> None:
    """Fail with all that would keep an ordinary container's program from being dumped."""
    pids = [container.pid, *proc.descendants(container.pid)]
    connections.await_idle(pids)
    obstacles.refuse_any(container, pids)


class WatchedStart:
    """A container whose state was noted before its program started."""

    def __init__(self, container: Container) -> None:
        self._container, self._began = container, time.time()
        state.claim(container)
        self._files, self._network_files = files.Files(container), NetworkFiles(container)
        self._listing = container.inside(self._files.listing)
        self._mounts = mounts.take_survey(container)
        self._sandbox = sandbox.read(container, self._network_files)
        self._shared = sandbox.shared_settings(container)
        self._lookups = lookups.Listener(container)
        with container.joined("pid"):
            in_a_child(lambda: linux.set_sysctl("kernel.ns_last_pid", FIRST_PID))
        state.enter(container, State.STARTED)

    def dump(self, criu: Criu, gpu: Gpu | None, room_bytes: int) -> list[str]:
        """Save the program, and end it. Return notes for the user."""
        container, folder = self._container, Path(SNAPSHOT)
        parent, program = container.inside(
            lambda: [int((state.FOLDER / name).read_text()) for name in ("parent", "program")]
        )
        stopped = [n for n, pid in container.program_pids().items() if proc.state_of(pid) == "T"]
        connections.await_idle(container.program_pids().values())
        gpu_pids, gpu_uuids = self._leave_gpu(gpu)
        container.stop_program()
        pids = container.program_pids()
        if program not in pids:
            raise Failure("the program has ended")
        taken_out = watches.take_out(container)
        self._refuse_obstacles(pids[parent])

        tree = list(pids.values())
        notes = [*connections.close_outside(tree), *reseed.notes(tree)]
        reseed.wipe_as_a_fork_does(tree)
        format.write(SNAPSHOT, VIEW, kernel_view.view(container))
        contents = Contents(
            parent_pid=parent,
            program_pid=program,
            pipes=list(map(os.readlink, container.outputs())),
            blocked_signals=int(proc.status(pids[program])["SigBlk"], 16),
            stopped_pids=stopped,
            gpu_pids=[inner for inner, pid in pids.items() if pid in gpu_pids],
            gpu_uuids=gpu_uuids,
            gpu_devices=container.inside(device_files),
            network_files=self._network_files.edits(),
            hostname=self._network_files.hostname,
            semaphores=semaphores.read(container),
            watches=taken_out,
            sandbox=self._sandbox,
            mounts=self._mounts,
            cache_files=mounts.cache_files_of(container, tree),
            lookups=self._lookups.finish(),
        )
        criu.dump(container, parent)
        reseed.expire_openssl(folder, self._began)
        contents = contents._replace(memory=memory.take_over(folder, pids))
        # Only now, since CRIU links a deleted file that is still open under a new name.
        room_bytes -= sum(path.stat().st_size for path in folder.iterdir())
        format.write(SNAPSHOT, format.CONTENTS, contents._replace(own_files=self._save(room_bytes)))
        state.enter(container, State.DUMPED)
        container.kill_program()
        return notes

    def _leave_gpu(self, gpu: Gpu | None) -> tuple[list[int], list[str]]:
        """Move the processes that use a GPU off it. Return them, and the GPUs' UUIDs."""
        users = [
            pid
            for pid in self._container.program_pids().values()
            if any(path.startswith("/dev/nvidia") for path in proc.descriptors(pid).values())
        ]
        return gpu.checkpoint(users) if users and gpu else ([], [])

    def _refuse_obstacles(self, parent: int) -> None:
        container = self._container
        tree = [parent, *proc.descendants(parent)]
        found = obstacles.daemons(container.program_pids().values(), tree)
        if change := mounts.first_change(container, self._mounts):
            cure = "have the program write elsewhere, or mount that read-only"
            found.append(Obstacle(f"{change} while the program started", cure))
        for name, value in sandbox.shared_settings(container).items():
            if value != self._shared[name]:
                cure = "set that with a flag of `docker run`, or start it from the caches"
                found.append(Obstacle(f"it has changed the container's {name}", cure))
        obstacles.refuse_any(container, tree, found)

    def _save(self, room_bytes: int) -> FileSet:
        """Save the own files that have changed since before the start."""

        def save(data_fd: int) -> FileSet:
            changed = self._files.changed_since(self._listing)
            described = self._files.describe(changed, format.FILES_DATA)
            if (needed := files.disk_bytes(described)) > max(0, room_bytes):
                problem = f"it has written {needed >> 20:,} MiB of files, and there is no room"
                cure = "free some space, raise `snapshot_max_size`, or download those to a mount"
                raise Failure([Obstacle(problem, cure)], Cause.PROGRAM)
            return files.with_content(described, data_fd)

        with open(f"{SNAPSHOT}/{format.FILES_DATA}", "wb", 0) as data:
            return self._container.inside(lambda: save(data.fileno()))
