"""Decide whether a container that is about to be made gets a snapshot, and write its ticket."""

import contextlib
import os
import time
from collections.abc import Iterator

from warmcontainer.errors import WarmcontainerError
from warmcontainer.helper import format, tickets
from warmcontainer.helper.protocol import Failure
from warmcontainer.helper.stored import Afresh, Snapshot
from warmcontainer.helper.tickets import Journal, Ticket
from warmcontainer.housekeeping.agent import TICKET_LABEL, clear_tickets
from warmcontainer.snapshot import agent, fit, health, host_ipc, tools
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


def choose(line: Line, say: Reporter, how_to_take: str) -> Additions | None:
    """Return what has a container resume its snapshot, or else say why none fits."""
    if obstacles := line.obstacles():
        say.warn(f"starting from the caches, since no snapshot can work: {Failure(obstacles)}")
        return None
    setup = line.planned.setup
    snapshot, differing = fit.nearest(line)
    miss = _why_not(line, snapshot, differing) if snapshot else "there is no snapshot yet"
    if miss or not snapshot:
        say(f"starting from the caches: {miss}; `warmcontainer {how_to_take}` takes one")
        if snapshot:
            snapshot.note_afresh(Afresh(miss))
        return None

    record, token = snapshot.record, os.urandom(12).hex()
    agent.ensure(line, record.helper_image, say)
    installed = tools.install(setup, record, snapshot.path, say)
    clear_tickets(setup, if_more_than=_MANY_TICKET_FILES)
    hooks = record.after_restore
    ticket = Ticket(line.needs(hooks), record.key, record.tools, hooks, _ATTEMPT)
    format.write(snapshots.tickets_folder(setup.store), tickets.ticket_name(token), ticket)
    size = format_size(snapshot.size_bytes)
    say(f"restoring the snapshot {snapshot.id} of {record.image} ({size})")
    check = health.held(line.request.health_check(line.planned.facts.image), record.has_shell)
    added = line.additions(Mode.RESTORE, installed, token)
    return added._replace(labels={TICKET_LABEL: token}, health_check=check)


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


def _why_not(line: Line, snapshot: Snapshot, differing: list[str]) -> str:
    """Say why the nearest snapshot is not tried, or return nothing."""
    if differing:
        return f"the nearest snapshot differs in {', '.join(differing[:3])}"
    if problem := fit.why_unusable(line.planned.setup, snapshot):
        return f"its snapshot is {problem}"
    if shared := host_ipc.first_shared(snapshot.record.shared_objects):
        return shared
    # The agent looks in any case, so we look too only when it has found a change before.
    if snapshot.last_afresh.is_stale and (change := fit.change_in_binds(snapshot)):
        return f"its snapshot is stale: {change}"
    return ""
