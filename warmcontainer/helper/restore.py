"""Resume a snapshot in a waiting container, and take that back if it is not committed."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from warmcontainer.helper import (
    format,
    held_files,
    listeners,
    lookups,
    memory,
    mounts,
    network_files,
    proc,
    repairs,
    sandbox,
    semaphores,
    sleepers,
    state,
    streams,
    watches,
)
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu, has_apparmor
from warmcontainer.helper.files import Files
from warmcontainer.helper.format import FileSet
from warmcontainer.helper.gpu import Gpu, device_files
from warmcontainer.helper.network_files import NetworkFiles
from warmcontainer.helper.protocol import SNAPSHOT, Cause, Failure, Resume, Target
from warmcontainer.helper.state import State

_AS_MADE = "network-files.json"


class Restore:
    """One snapshot, and the container that it goes into."""

    def __init__(self, target: Target) -> None:
        self._container = container = Container(target)
        self._contents, self._proof = format.read_for_restore(SNAPSHOT, container.own_folders)
        self._files, self._guard = Files(container), contextlib.ExitStack()
        self.proving_s = 0.0

    def resume(
        self, request: Resume, criu: Criu, gpu: Gpu | None, report: Callable[[str], None]
    ) -> None:
        """Bring the program back. It stays stopped until the commit, unless it has hooks."""
        container, contents = self._container, self._contents
        # While this is open, the container's PID 1 waits for the outcome.
        os.open(request.gate, os.O_RDWR)
        state.claim(container)
        network = NetworkFiles(container)
        if change := self._first_change(network):
            raise Failure(change, Cause.STALE)
        if request.is_proof:
            self._save_originals()
        report("checks")

        container.inside(lambda: state.write(_AS_MADE, json.dumps(network.as_made)))
        state.enter(container, State.CHANGING)
        self._put_back(contents.own_files)
        network.apply(contents.network_files, contents.hostname)
        semaphores.create(container, contents.semaphores)
        report("files")
        self._restore_processes(criu)
        container.inside(lambda: self._files.finish(contents.own_files))
        if request.is_proof:
            self._compare()
        else:
            repairs.make(container, self._proof.repairs)
        watches.put_back(container, contents.watches)
        report("processes")

        pids = container.program_pids()
        # Without hooks, a client that comes early can simply wait in the port's queue.
        guarded = pids.values() if request.has_hooks else []
        ports = self._guard.enter_context(listeners.on_loopback_only(guarded))
        memory.fill(Path(SNAPSHOT), contents.memory, pids)
        report("memory")
        if gpu and contents.gpu_pids:
            container.inside(lambda: _alias_gpu_devices(contents.gpu_devices))
            gpu.restore([pids[inner] for inner in contents.gpu_pids], contents.gpu_uuids)
            report("gpu")
        if contents.sleepers:
            sleepers.wake(container, contents.sleepers)
            report("model")
        if request.has_hooks:
            listeners.drop_queued(ports)
            container.signal_program(signal.SIGCONT, but=contents.stopped_pids)

    def commit(self, releases_job: bool) -> None:
        """From here on the container is the program's, and never starts it afresh."""
        contents = self._contents
        self._guard.close()

        def write() -> None:
            state.write("parent", str(contents.parent_pid))
            state.write("program", str(contents.program_pid))
            state.write("blocked", f"{contents.blocked_signals % (1 << 64):x}")
            state.write("state", State.RESUMED.value)

        self._container.inside(write)
        self._let_go(releases_job)

    def undo(self) -> bool:
        """Take back a restore that has not been committed. Return whether it had been."""
        container = self._container
        found = state.read(container)
        if found == State.RESUMED:
            self._let_go(releases_job=True)
        elif found == State.CHANGING:
            container.kill_program()
            self._guard.close()
            self._put_back(self._proof.originals)
            as_made = container.inside((state.FOLDER / _AS_MADE).read_text)
            network_files.write(container, json.loads(as_made))
            semaphores.remove_all(container)
            container.inside(lambda: (state.FOLDER / "status").unlink(missing_ok=True))
            state.enter(container, State.AFRESH)
        return found == State.RESUMED

    def _first_change(self, network: NetworkFiles) -> str:
        """Say what the snapshot depends on that has changed, or return nothing."""
        container, contents = self._container, self._contents
        taken = [port for port in contents.host_ports if port in proc.listeners(container.pid)]
        return (
            sandbox.first_difference(contents.sandbox, sandbox.read(container, network))
            or mounts.first_change(container, contents.mounts)
            or container.inside(lambda: mounts.first_replaced(contents.cache_files))
            or container.inside(lambda: held_files.first_in_the_way(contents))
            or lookups.first_change(container, contents.lookups)
            or next((f"the host's port {port} is in use" for port in taken), "")
        )

    def _restore_processes(self, criu: Criu) -> None:
        """Run CRIU. Whatever it does, no process may end up outside the container's sandbox."""
        container, label = self._container, proc.security_label(self._container.pid)
        if self._contents.format == 1 and has_apparmor() and label != "unconfined":
            from warmcontainer.helper import format_1

            format_1.confine(SNAPSHOT, label)
        with (
            streams.in_place_of(container, self._contents.pipes) as pipes,
            held_files.reopening(container, self._contents.reopened) as logs,
        ):
            criu.restore(container, pipes | logs)
        for pid in filter(proc.is_alive, container.program_pids().values()):
            if (own := proc.security_label(pid)) != label:
                raise Failure(
                    f"restored, {proc.name_of(pid)} has the security label {own}, not {label}"
                )

    def _put_back(self, saved: FileSet) -> None:
        with open(f"{SNAPSHOT}/{saved.data_name}", "rb", 0) as data:
            self._container.inside(lambda: self._files.put_back(saved, data.fileno()))

    def _let_go(self, releases_job: bool) -> None:
        """Let the program go on. It may end the container at once."""
        self._container.signal_program(signal.SIGCONT, but=self._contents.stopped_pids)
        if releases_job:
            with contextlib.suppress(OSError, Failure):
                self._container.inside(lambda: state.write("released", ""))

    def _save_originals(self) -> None:
        with self._proving():
            from warmcontainer.helper import proof

            originals = proof.save_originals(self._container, self._contents.own_files)
            self._proof = self._proof._replace(originals=originals)

    def _compare(self) -> None:
        with self._proving():
            from warmcontainer.helper import proof

            made = proof.compare(self._container, self._contents)
            format.write(SNAPSHOT, format.PROOF, self._proof._replace(repairs=made))

    @contextlib.contextmanager
    def _proving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.proving_s += time.monotonic() - began


def _alias_gpu_devices(old: list[str]) -> None:
    """Give this container's GPUs the file names that the program knows, too."""
    for name, device in zip(old, device_files(), strict=False):
        if not os.path.lexists(name):
            os.symlink(device, name)
