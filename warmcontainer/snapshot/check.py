"""Have the agent compare a snapshot with a container of its line, which never runs its program."""

from warmcontainer.errors import WorkloadFailed
from warmcontainer.helper import tickets
from warmcontainer.helper.stored import Snapshot
from warmcontainer.helper.tickets import Journal
from warmcontainer.housekeeping.agent import TICKET_LABEL
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import fit, progress, start
from warmcontainer.snapshot.line import Line, Mode
from warmcontainer.snapshot.refusal import NoFit
from warmcontainer.store import snapshots
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.runner import Workload, started


def of_line(line: Line, say: Reporter) -> str:
    """Do what a first restore here would, short of resuming. Return the ID that fits."""
    added = start.with_ticket(line, fitting(line, say), Mode.CHECK, say)
    request = line.with_additions(added)
    return of_request(line.planned.setup, request, added.labels[TICKET_LABEL], say).snapshot


def fitting(line: Line, say: Reporter) -> Snapshot:
    """Return the line's snapshot. Raises NoFit."""
    if obstacles := line.obstacles():
        raise NoFit(obstacles[0].problem, obstacles[0].cure)
    with progress.step(say, "reading the snapshot's checksums"):
        snapshot, miss = fit.best(line)
    if miss or not snapshot:
        raise NoFit(miss)
    return snapshot


def of_request(setup: Setup, request: CreateRequest, token: str, say: Reporter) -> Journal:
    """Start a container that has a ticket for a check. Raises NoFit."""
    workload = Workload(request, shows_output=False, keeps_streams=True)
    with (
        progress.step(say, "reading the mounted files that it depends on"),
        started(setup, workload) as running,
    ):
        try:
            running.await_exit()
        except WorkloadFailed as failure:
            raise NoFit(f"its container {failure}: {running.last_lines()}") from failure
    journal = start.await_outcome(setup.store, token, 2)
    tickets.remove(snapshots.tickets_folder(setup.store), token)
    if not journal.has_outcome:
        raise NoFit("no agent has answered", "see `warmcontainer agent status`")
    if journal.why_afresh:
        raise NoFit(journal.why_afresh)
    return journal
