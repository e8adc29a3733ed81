"""Watch a program start, and save it."""

import os
import signal
import time
from pathlib import Path

from warmcontainer.helper import (
    cache_files,
    connections,
    files,
    format,
    held_files,
    hosts,
    kernel_view,
    lookups,
    memory,
    mounts,
    obstacles,
    own_uses,
    proc,
    reseed,
    sandbox,
    semaphores,
    sleepers,
    state,
    streams,
    waiting_room,
    watches,
)
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.format import Contents, FileSet
from warmcontainer.helper.gpu import Gpu, device_files
from warmcontainer.helper.network_files import NetworkFiles
from warmcontainer.helper.protocol import SNAPSHOT, Failure, Obstacle, Watched
from warmcontainer.helper.start_watch import StartWatch
from warmcontainer.helper.state import State

VIEW = "view.json"
"""The kernel's view of the dumped program. It lies in the snapshot until the proof."""


def examine(container: Container) -> None:
    """Fail with all that would keep an ordinary container's program from being dumped."""
    pids = [container.pid, *proc.descendants(container.pid)]
    connections.await_idle(container, pids)
    connections.forget_closed(pids)
    obstacles.refuse_any(container, pids)


def examine_input(container: Container) -> None:
    if name := streams.reader_of_input(container):
        cure = "have it read its input after its snapshot point"
        raise Failure([Obstacle(f"{name} waits for its stdin as it starts", cure)])


class WatchedStart:
    """A container whose state was noted before its program started. Halt it, and then dump it."""

    def __init__(self, container: Container) -> None:
        self._container, self._began = container, time.time()
        state.await_first(container)
        self._files, self._network_files = files.Files(container), NetworkFiles(container)
        self._listing = container.inside(self._files.listing)
        self._sandbox = sandbox.read(container, self._network_files)
        self._shared = sandbox.shared_settings(container)
        self._watch = StartWatch(container)
        self._lookups = None if container.is_on_host_network else lookups.Listener(container)
        self._sleepers: list[int] = []
        streams.free_terminal(container)
        container.number_the_program_apart()
        state.claim(container, State.STARTED)

    def halt(self) -> Watched:
        container = self._container
        connections.await_idle(container, container.program_pids().values())
        seen = self._watch.finish()
        self._mounts, self._own_uses = seen.mounts, seen.own
        self._stopped = container.stop_program()
        has_changed = seen.mounts.has_made_files or bool(seen.mounts.conflict)
        heeded = 0
        if pids := container.program_pids():
            status = proc.status(pids.get(self._own_pids()[1], 0))
            heeded = int(status.get("SigCgt", "0"), 16) | int(status.get("SigBlk", "0"), 16)
        return Watched(
            has_changed, seen.shared_objects, seen.has_asked_for_io_uring, seen.delay_s, heeded
        )

    def sleep(self, room_bytes: int) -> None:
        self._sleepers = sleepers.put_to_sleep(self._container, room_bytes)

    def dump(self, criu: Criu, gpu: Gpu | None, room_bytes: int, gpu_bytes: int) -> list[str]:
        """Save the program, and end it. Return notes for the user."""
        container, folder = self._container, Path(SNAPSHOT)
        parent, program = self._own_pids()
        gpu_pids, gpu_uuids = self._leave_gpu(gpu)
        container.stop_program()
        pids = container.program_pids()
        if program not in pids:
            raise Failure("the program has ended")
        taken_out = watches.take_out(container)
        self._refuse_obstacles(pids[parent])

        tree = list(pids.values())
        survey, reopened, locks = held_files.take_note(container, tree, self._mounts.survey)
        with open(folder / format.OWN_USES, "wb") as records:
            uses = own_uses.write(records, self._own_uses, container.mounts)
        uses, own_logs = held_files.own_logs(tree, self._files.is_lasting, uses)
        notes = [*connections.close_outside(container, tree), *reseed.notes(tree)]
        notes += self._note_on_outputs(set(survey.outputs) - {file.path for file in reopened})
        reseed.wipe_as_a_fork_does(tree)
        listeners, host = waiting_room.prepare(pids), hosts.this_one()
        format.write(SNAPSHOT, VIEW, kernel_view.view(container))
        contents = Contents(
            parent_pid=parent,
            program_pid=program,
            pipes=streams.names_for_criu(container),
            blocked_signals=int(proc.status(pids[program])["SigBlk"], 16),
            stopped_pids=self._stopped,
            gpu_pids=[inner for inner, pid in pids.items() if pid in gpu_pids],
            gpu_uuids=gpu_uuids,
            gpu_devices=container.inside(device_files),
            gpu_bytes=gpu_bytes,
            sleepers=self._sleepers,
            network_files=self._network_files.edits(),
            hostname=self._network_files.hostname,
            semaphores=semaphores.read(container),
            watches=taken_out,
            sandbox=self._sandbox,
            host=host if gpu_pids else hosts.without_gpu(host),
            mounts=mounts.with_checksums(container, survey),
            reopened=reopened,
            locks=locks,
            own_uses=uses,
            own_logs=own_logs,
            listeners=listeners,
            cache_files=cache_files.save(container, tree),
            lookups=self._lookups.finish() if self._lookups else [],
        )
        criu.dump(container, parent, contents.pipes)
        reseed.expire_openssl(folder, self._began)
        contents = contents._replace(memory=memory.take_over(folder, pids))
        # Only now, since CRIU links a deleted file that is still open under a new name.
        room_bytes -= sum(path.stat().st_size for path in folder.iterdir())
        format.write(SNAPSHOT, format.CONTENTS, contents._replace(own_files=self._save(room_bytes)))
        state.enter(container, State.DUMPED)
        container.kill_program()
        _await_disk(folder)
        return notes

    def _own_pids(self) -> list[int]:
        """Return the PIDs in the container of scripts/parent, and of the program."""
        return self._container.inside(
            lambda: [int((state.FOLDER / name).read_text()) for name in ("parent", "program")]
        )

    def _leave_gpu(self, gpu: Gpu | None) -> tuple[list[int], list[str]]:
        """Move the processes that use a GPU off it. Return them, and the GPUs' UUIDs."""
        users = [
            pid
            for pid in self._container.program_pids().values()
            if any(path.startswith("/dev/nvidia") for path in proc.descriptors(pid).values())
        ]
        if not (users and gpu):
            return [], []
        for pid in users:  # Their threads must get out of the driver's calls.
            os.kill(pid, signal.SIGCONT)
        return gpu.checkpoint(users)

    def _refuse_obstacles(self, parent: int) -> None:
        container = self._container
        tree = [parent, *proc.descendants(parent)]
        found = obstacles.daemons(container.program_pids().values(), tree)
        if change := self._mounts.conflict:
            cure = "have the program keep what it both reads and changes outside its mounts"
            found.append(Obstacle(f"{change} while the program started", cure))
        for name, value in sandbox.shared_settings(container).items():
            if value != self._shared[name]:
                cure = "set that with a flag of `docker run`, or start it from the caches"
                found.append(Obstacle(f"it has changed the container's {name}", cure))
        connections.forget_closed(tree)
        obstacles.refuse_any(container, tree, found)

    def _note_on_outputs(self, paths: set[str]) -> list[str]:
        written = self._container.inside(
            lambda: sorted(p for p in paths if os.path.isfile(p) and os.path.getsize(p))
        )
        more = f" and {len(written) - 1:,} more" if written[1:] else ""
        return [
            f"it wrote {path}{more} as it started, which no copy does again" for path in written[:1]
        ]

    def _save(self, room_bytes: int) -> FileSet:
        """Save the own files that have changed since before the start."""

        def save(data_fd: int) -> FileSet:
            changed = self._files.changed_since(self._listing)
            described = self._files.describe(changed, format.FILES_DATA)
            if (needed := files.disk_bytes(described)) > max(0, room_bytes):
                problem = f"it has written {needed >> 20:,} MiB of files, and there is no room"
                cure = "free some space, raise `snapshot_max_size`, or download those to a mount"
                raise Failure([Obstacle(problem, cure)])
            return files.with_content(described, data_fd)

        with open(f"{SNAPSHOT}/{format.FILES_DATA}", "wb", 0) as data:
            return self._container.inside(lambda: save(data.fileno()))


def _await_disk(folder: Path) -> None:
    """Or the engine would wait for the disk as it starts the proof, which is timed."""
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
