"""Decide whether a container that is about to be made gets a snapshot, and write its ticket."""

import contextlib
import os
import time
from collections.abc import Iterator

from warmcontainer.errors import WarmcontainerError
from warmcontainer.helper import format, read_ahead, tickets
from warmcontainer.helper.protocol import Failure
from warmcontainer.helper.stored import Afresh, Snapshot
from warmcontainer.helper.tickets import Journal, Ticket
from warmcontainer.housekeeping.agent import TICKET_LABEL, clear_tickets
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.snapshot import agent, fit, health, tools
from warmcontainer.snapshot.line import Additions, Line, Mode
from warmcontainer.store import snapshots
from warmcontainer.store.root import Store
from warmcontainer.system import trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_size

_ATTEMPT = os.urandom(8).hex()
_MANY_TICKET_FILES = 600


@contextlib.contextmanager
def or_from_the_caches(say: Reporter) -> Iterator[None]:
    """End the block with a warning if a restore cannot begin."""
    try:
        yield
    except (OSError, WarmcontainerError, Failure) as error:
        trace.failure(error)
        say.warn(f"starting from the caches, since the restore could not begin: {error}")


def choose(
    line: Line, say: Reporter, how_to_take: str, *, starts_now: bool = False
) -> Additions | None:
    """Return what has a container resume its snapshot, or else say why none fits."""
    if obstacles := line.obstacles():
        say.warn(f"starting from the caches, since no snapshot can work: {Failure(obstacles)}")
        return None
    snapshot, miss = fit.best(line)
    if miss or not snapshot:
        # Without it, nobody would notice that a copy has gone wrong.
        is_bad = snapshot and not fit.differences(line, snapshot) and snapshot.why_unusable()
        text = f"starting from the caches: {miss}; `warmcontainer {how_to_take}` takes one"
        (say.warn if is_bad else say)(text)
        if snapshot:
            snapshot.note_afresh(Afresh(miss))
        return None
    if starts_now:
        read_ahead.start(snapshot)
    added, size = with_ticket(line, snapshot, Mode.RESTORE, say), format_size(snapshot.size_bytes)
    say(f"restoring the snapshot {snapshot.id} of {snapshot.record.image} ({size})")
    return added


def with_ticket(line: Line, snapshot: Snapshot, mode: Mode, say: Reporter) -> Additions:
    """Get the agent ready for one more container. Return what that container needs."""
    setup, record, token = line.planned.setup, snapshot.record, os.urandom(12).hex()
    agent.ensure(line, snapshot, say)
    installed = tools.install(setup, snapshot, say)
    clear_tickets(setup, if_more_than=_MANY_TICKET_FILES)
    hooks = record.after_restore
    ticket = Ticket(line.needs(hooks), record.key, record.tools, hooks, _ATTEMPT, line.sources)
    ticket = ticket._replace(only_checks=mode == Mode.CHECK)
    format.write(snapshots.tickets_folder(setup.store), tickets.ticket_name(token), ticket)
    check = health.held(line.request.health_check(line.planned.facts.image), record.has_shell)
    added = line.additions(mode, installed, token)
    # The program goes on using each cache that it had, even if this plan has left one out.
    mounted = line.cache_folders
    lacking = [Mount(path) for path in record.cache_folders if path not in mounted]
    mounts = [*added.mounts, *lacking]
    return added._replace(mounts=mounts, labels={TICKET_LABEL: token}, health_check=check)


def await_outcome(store: Store, token: str, timeout_s: float) -> Journal:
    """Wait a while for the agent to have resumed a container, or to have declined."""
    deadline, folder = time.monotonic() + timeout_s, snapshots.tickets_folder(store)
    while not (journal := tickets.read_journal(folder, token)).has_outcome:
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    for part, ended_at in journal.steps.items():
        trace.event("snapshot", step="restore", done=part, time=round(ended_at, 4))
    return journal
