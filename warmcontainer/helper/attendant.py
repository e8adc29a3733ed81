"""See one start of a container through: have it restored, or taken back, and note how it went.

This is a process of the agent's. The restore runs in a child, so that it can be ended.
"""

import contextlib
import os
import select
from collections.abc import Callable
from typing import NamedTuple

from warmcontainer.helper import format, hosts, launch, linux, read_ahead, state, stored, tickets
from warmcontainer.helper.container import Container
from warmcontainer.helper.criu import Criu
from warmcontainer.helper.gpu import Gpu
from warmcontainer.helper.network_files import NetworkFiles
from warmcontainer.helper.protocol import SNAPSHOT, Cause, Failure, Target
from warmcontainer.helper.restore import Restore, Undo
from warmcontainer.helper.state import State
from warmcontainer.helper.stored import Afresh, Snapshot
from warmcontainer.helper.tickets import NOTES, TICKETS, Journal, Ticket

BUSY = "/run/busy"
"""Each restore shares a lock on this."""
MAX_CRASHES = 2
SOON_S = 60
_SHORT_WORK_S = 120
_SLOWEST_BYTES_PER_S = 20 << 20
_HEADINGS = {Cause.STALE: "the snapshot no longer fits: ", Cause.FAULT: "the restore failed: "}


class Caller(NamedTuple):
    """A container that waits for a restore."""

    target: Target
    start: str
    """Differs for each start."""
    token: str
    """Names its journal."""
    ticket: Ticket
    tops: list[str]
    """The folders that its snapshot may lie in."""
    if_none_fits: Callable[[list[Snapshot]], str] = lambda _: "its snapshot is gone"


def attend(caller: Caller, criu: Criu, gpu: Gpu | None, on_outcome: Callable[[], None]) -> None:
    try:
        attendant = Attendant(caller, criu)
        has_resumed = attendant.decide(gpu)
    finally:
        if gpu:
            gpu.end()
    on_outcome()
    if has_resumed:
        attendant.watch_for_a_crash()


class Attendant:
    def __init__(self, caller: Caller, criu: Criu) -> None:
        self._caller, self._criu, self._container = caller, criu, Container(caller.target)
        self._journal = tickets.read_journal(TICKETS, caller.token)
        # Its files can still be read through this once the container has ended.
        self._state_fd = self._container.open(str(state.FOLDER), os.O_DIRECTORY)

    def decide(self, gpu: Gpu | None) -> bool:
        """Give a waiting container its outcome. Return whether it has resumed just now."""
        caller, last = self._caller, self._journal
        found = state.await_first(self._container)
        if last.start == caller.start:  # Each start gets one try, whatever the container says.
            if not last.has_outcome:
                self._end_in_failure(Failure("the agent was ended during it", Cause.CONTAINER))
            return False
        if found != State.WAITING:
            return False
        if last.container not in ("", caller.target.container):
            state.decline(self._container, "its snapshot is another container's")
            return False

        self._journal = Journal(caller.target.container, caller.start, crashes=last.crashes)
        try:
            self._note()
            snapshot = self._choose()
            self._note(snapshot=snapshot.id)
            if caller.ticket.only_checks:
                return self._only_check(snapshot)
            self._refuse_again(snapshot, last)
            steps = self._restore(snapshot, gpu)
        except Exception as error:
            if gpu:
                gpu.end()
            attempt = caller.start if last.start else caller.ticket.attempt
            return self._end_in_failure(Failure.of(error), attempt)
        snapshot.note_restore()
        self._note(has_outcome=True, steps=steps)
        return True

    def _choose(self) -> Snapshot:
        """Return the first snapshot of its line that fits this host and these mounts.

        If none does, return the likeliest, whose restore will say why.
        """
        ticket, found = self._caller.ticket, stored.all_in(self._caller.tops, NOTES)
        if ticket.launch:
            for name in hosts.other_fields_that_differ(ticket.launch, self._launch()):
                raise Failure(f"{name} has changed since its file was generated", Cause.CONTAINER)
        own = stored.likeliest_first((s for s in found if ticket.fits(s.record)), ticket.sources)
        own.sort(key=lambda each: bool(hosts.differences(each.record.key, ticket.key)))
        if not own:
            raise Failure(self._caller.if_none_fits(found), Cause.CONTAINER)
        for snapshot in own if own[1:] else ():
            with contextlib.suppress(Failure, OSError, ValueError):
                self._check(snapshot)
                return snapshot
        return own[0]

    def _launch(self) -> dict[str, str]:
        return launch.view(self._container, self._caller.target.container)

    def _check(self, snapshot: Snapshot) -> None:
        def check() -> None:
            _refuse(snapshot.why_unusable())
            self._enter(snapshot)
            restore = Restore(self._container, None, self._keep_undo, snapshot.notes)
            restore.check(NetworkFiles(self._container))

        state.within(self._container, _limit_s(snapshot), check)

    def _only_check(self, snapshot: Snapshot) -> bool:
        self._check(snapshot)
        self._note(has_outcome=True, launch=self._launch())
        state.decline(self._container, "this is only a check")
        return False

    def _refuse_again(self, snapshot: Snapshot, last: Journal) -> None:
        if last.crashes >= MAX_CRASHES:
            self._note(crashes=0)
            problem = f"it has crashed soon after each of its last {last.crashes} resumes"
            raise Failure(problem, Cause.CONTAINER)
        if snapshot.record.format == 1 and last.start:
            problem = "an earlier release took its snapshot, which serves only a first start"
            raise Failure(problem, Cause.CONTAINER)

    def _restore(self, snapshot: Snapshot, gpu: Gpu | None) -> dict[str, float]:
        needs = self._caller.ticket.needs

        def refuse_damage() -> None:
            _refuse(snapshot.why_unusable())

        def restore() -> dict[str, float]:
            _refuse(snapshot.why_unsafe())
            self._enter(snapshot)
            read_ahead.start(snapshot)
            try:
                work = Restore(self._container, gpu, self._keep_undo, snapshot.notes)
            except (OSError, ValueError):
                refuse_damage()
                raise
            work.resume(needs, self._criu, refuse_damage)
            return work.steps

        with snapshot.being_read():
            return state.within(
                self._container, _limit_s(snapshot) + needs.timeout_s * len(needs.hooks), restore
            )

    def _keep_undo(self, undo: Undo) -> None:
        format.write(TICKETS, tickets.undo_name(self._caller.token), undo)

    def _end_in_failure(self, failure: Failure, attempt: str = "") -> bool:
        """Have the program start afresh. Return True if it had resumed after all."""
        ticket, found = self._caller.ticket, stored.all_in(self._caller.tops, NOTES)
        snapshot = next((each for each in found if each.id == self._journal.snapshot), None)
        why = _HEADINGS.get(failure.cause, "") + str(failure)

        def take_back() -> bool:
            if not snapshot or state.read(self._container) == State.WAITING:
                return False
            self._enter(snapshot)
            undo = format.read(TICKETS, tickets.undo_name(self._caller.token), Undo)
            return Restore(self._container, None, self._keep_undo, snapshot.notes).undo(undo)

        try:
            has_resumed = state.within(self._container, _SHORT_WORK_S, take_back)
            if not has_resumed:
                state.decline(self._container, why)
        except (Failure, OSError):  # The container has been stopped, or ends itself.
            self._note(has_outcome=True, why_afresh=why)
            return False
        if snapshot and has_resumed:
            snapshot.note_restore()
        elif snapshot and not ticket.only_checks:
            if failure.cause == Cause.FAULT:
                snapshot.note_failure(attempt, str(failure))
            is_stale = failure.cause == Cause.STALE and snapshot.sources in (None, ticket.sources)
            snapshot.note_afresh(Afresh(str(failure), is_stale))
        self._note(has_outcome=True, why_afresh="" if has_resumed else why)
        return has_resumed

    def _enter(self, snapshot: Snapshot) -> None:
        """Give this process the snapshot at SNAPSHOT, and working folders of its own."""
        linux.make_own_mounts()
        linux.mount_over(snapshot.path, SNAPSHOT, read_only=True)
        linux.mount_memory("/tmp")
        self._criu.make_own_folder()

    def _note(self, **fields: object) -> None:
        self._journal = self._journal._replace(**fields)  # type: ignore[arg-type]
        with contextlib.suppress(OSError):
            format.write(TICKETS, tickets.journal_name(self._caller.token), self._journal)

    def watch_for_a_crash(self) -> None:
        with contextlib.suppress(OSError):
            has_ended = select.select([self._container.pidfd], [], [], SOON_S)[0]
            has_crashed = has_ended and state.has_crashed(self._state_fd)
            # The next start may have its own journal by now.
            self._journal = tickets.read_journal(TICKETS, self._caller.token)
            if has_crashed or self._journal.crashes:
                self._note(crashes=self._journal.crashes + 1 if has_crashed else 0)


def _refuse(problem: str) -> None:
    if problem:
        raise Failure(f"its snapshot is {problem}", Cause.CONTAINER)


def _limit_s(snapshot: Snapshot) -> float:
    read_bytes = snapshot.size_bytes + snapshot.record.input_bytes
    return _SHORT_WORK_S + read_bytes / _SLOWEST_BYTES_PER_S
