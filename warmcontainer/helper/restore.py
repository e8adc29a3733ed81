"""Resume a snapshot in a waiting container, or take back a restore that has not been committed."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from warmcontainer.helper import (
    cache_files,
    format,
    held_files,
    hooks,
    hosts,
    lookups,
    memory,
    mounts,
    network_files,
    own_uses,
    proc,
    repairs,
    restore_1,
    sandbox,
    semaphores,
    sleepers,
    state,
    streams,
    versions,
    watches,
)
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu, has_apparmor
from warmcontainer.helper.file_plan import Plan, Planner
from warmcontainer.helper.files import Files
from warmcontainer.helper.format import CacheFile, FileSet
from warmcontainer.helper.gpu import Gpu, device_files, for_container
from warmcontainer.helper.network_files import NetworkFiles
from warmcontainer.helper.protocol import SNAPSHOT, Cause, Failure, Needs
from warmcontainer.helper.state import State
from warmcontainer.helper.waiting_room import WaitingRoom, stop_sharing


class Undo(NamedTuple):
    """What is needed to take a restore back. It is kept before anything is changed."""

    kept: list[str]
    """As in `Plan`."""
    network_files: dict[str, str]


class Restore:
    """The snapshot at SNAPSHOT, and the container that it goes into."""

    def __init__(
        self, container: Container, gpu: Gpu | None, keep_undo: Callable[[Undo], None], notes: str
    ) -> None:
        """`notes` is as in `stored.Snapshot`."""
        self._container, self._gpu, self._keep_undo, self._notes = container, gpu, keep_undo, notes
        self._contents, self._proof = versions.read_for_restore(SNAPSHOT, container.own_folders)
        self._files, self._guards = Files(container), contextlib.ExitStack()
        self.steps: dict[str, float] = {}

    def resume(self, needs: Needs, criu: Criu, prepare: Callable[[], object] = str) -> None:
        """Bring the program back, send it the hooks, and give it the container for good.

        Clients already wait during `prepare`.
        """
        container, listeners = self._container, self._contents.listeners
        taken = proc.listeners(container.pid) if container.is_on_host_network else {}
        for port in (each.port for each in listeners if each.port in taken):
            raise Failure(f"the host's port {port} is in use", Cause.CONTAINER)
        with self._guards:
            room = self._guards.enter_context(WaitingRoom(container, listeners, bool(needs.hooks)))
            prepare()
            self._bring_back(criu)
            if needs.hooks:
                pids = container.program_pids().values()
                if self._contents.format == 1:
                    self._guards.enter_context(restore_1.on_loopback_only(pids))
                room.let_hooks_in()
                container.signal_program(signal.SIGCONT, but=self._contents.stopped_pids)
                hooks.send(container, needs)
            self._commit()

    def _bring_back(self, criu: Criu) -> None:
        container, contents = self._container, self._contents
        gpu = for_container(self._gpu, container, contents.gpu_uuids) if contents.gpu_pids else None
        network = NetworkFiles(container)
        lacking = self.check(network)
        plan = self._plan()
        self._keep_undo(Undo(plan.kept, network.as_made))
        self._end_step("checks")

        state.claim(container, State.CHANGING)
        self._put_back(plan.to_put)
        network.apply(contents.network_files, contents.hostname)
        semaphores.create(container, contents.semaphores)
        self._end_step("files")
        self._restore_processes(criu, plan, lacking)
        container.inside(lambda: self._files.finish(plan.to_put))
        self._repair()
        watches.put_back(container, contents.watches)
        self._end_step("processes")

        pids = container.program_pids()
        memory.fill(Path(SNAPSHOT), contents.memory, pids)
        self._end_step("memory")
        if gpu:
            container.inside(lambda: _alias_gpu_devices(contents.gpu_devices))
            gpu.restore(
                [pids[inner] for inner in contents.gpu_pids], contents.gpu_uuids, contents.gpu_bytes
            )
            self._end_step("gpu")
        if contents.sleepers:
            sleepers.wake(container, contents.sleepers)
            self._end_step("model")

    def undo(self, undo: Undo) -> bool:
        """Take back a restore that has not been committed. Return whether it had been."""
        container, originals, kept = self._container, self._proof.originals, set(undo.kept)
        found = state.read(container)
        if found == State.RESUMED:
            self._let_go()
        elif found == State.CHANGING:
            container.kill_program()
            files = [file for file in originals.files if file.path not in kept]
            absent = [path for path in originals.absent if path not in kept]
            self._put_back(originals._replace(files=files, absent=absent))
            network_files.write(container, undo.network_files)
            semaphores.remove_all(container)
            container.inside(lambda: (state.FOLDER / "status").unlink(missing_ok=True))
        return found == State.RESUMED

    def check(self, network: NetworkFiles) -> dict[str, CacheFile]:
        """Fail if something outside the container's own files has changed.

        Return the files that its caches lack.
        """
        container, contents = self._container, self._contents
        if differing := hosts.differences(contents.host, hosts.this_one()):
            raise Failure(f"this host differs in {', '.join(differing)}", Cause.STALE)
        given = sandbox.read(container, network)
        if change := (
            sandbox.first_difference(contents.sandbox, given)
            or repairs.first_missing_cpu(container, self._proof.repairs)
            or mounts.first_change(container, contents.mounts, self._notes)
            or container.inside(lambda: held_files.first_in_the_way(contents))
            or lookups.first_change(container, contents.lookups)
        ):
            raise Failure(change, Cause.STALE)
        sandbox.refuse_higher_limits(container)
        return cache_files.to_supply(container, contents.cache_files)

    def _plan(self) -> Plan:
        container, contents = self._container, self._contents
        saved, uses = contents.own_files, contents.own_uses
        # The planner looks after the snapshot's own files.
        ignored = {*saved.absent, *(f.path for f in saved.files), *container.mounts, *uses.outputs}

        def plan(records_fd: int, data_fd: int) -> Plan:
            if change := own_uses.first_change(uses, records_fd, container.is_on_overlay, ignored):
                raise Failure(change, Cause.CONTAINER)
            planner = Planner(self._files, saved, self._proof.originals, data_fd, contents.format)
            return planner.plan(set(uses.outputs))

        with (
            open(f"{SNAPSHOT}/{format.OWN_USES}" if uses.tops else os.devnull, "rb", 0) as records,
            open(f"{SNAPSHOT}/{saved.data_name}", "rb", 0) as data,
        ):
            return container.inside(lambda: plan(records.fileno(), data.fileno()))

    def _restore_processes(self, criu: Criu, plan: Plan, lacking: dict[str, CacheFile]) -> None:
        """Run CRIU. Whatever it does, no process may end up outside the container's sandbox."""
        container, contents = self._container, self._contents
        label = proc.security_label(container.pid)
        if contents.format == 1 and has_apparmor() and label != "unconfined":
            restore_1.confine(SNAPSHOT, label)
        grown = [log for log in contents.own_logs if log.path in plan.changed_outputs]
        with (
            streams.in_place_of(container, contents.pipes) as pipes,
            held_files.reopening(container, [*contents.reopened, *grown]) as logs,
            cache_files.supplied(container, lacking) as copies,
        ):
            criu.restore(container, pipes | logs | copies)
        for pid in filter(proc.is_alive, container.program_pids().values()):
            if (own := proc.security_label(pid)) != label:
                raise Failure(
                    f"restored, {proc.name_of(pid)} has the security label {own}, not {label}"
                )

    def _repair(self) -> None:
        repairs.make(self._container, self._proof.repairs)

    def _put_back(self, saved: FileSet) -> None:
        with open(f"{SNAPSHOT}/{saved.data_name}", "rb", 0) as data:
            self._container.inside(lambda: self._files.put_back(saved, data.fileno()))

    def _commit(self) -> None:
        """From here on the container is the program's, and never starts it afresh."""
        contents = self._contents

        def write() -> None:
            state.write("parent", str(contents.parent_pid))
            state.write("program", str(contents.program_pid))
            state.write("blocked", f"{contents.blocked_signals % (1 << 64):x}")
            state.write("state", State.RESUMED.value)

        self._container.inside(write)
        self._guards.close()
        stop_sharing(contents.listeners, self._container.program_pids())
        self._let_go()

    def _let_go(self) -> None:
        """Let the program go on. It may end the container at once."""
        self._container.signal_program(signal.SIGCONT, but=self._contents.stopped_pids)
        with contextlib.suppress(OSError, Failure):
            self._container.inside(lambda: state.write("released", ""))
        state.ring(self._container)

    def _end_step(self, name: str) -> None:
        self.steps[name] = time.time()


def _alias_gpu_devices(old: list[str]) -> None:
    """Give this container's GPUs the file names that the program knows, too."""
    for name, device in zip(old, device_files(), strict=False):
        if not os.path.lexists(name):
            os.symlink(device, name)
