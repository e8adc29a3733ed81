"""Snapshots for a `docker run` line, which we start with flags and not with a request."""

import os
import select
import signal
import time

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine import capture
from warmcontainer.planner import former_snapshot_keys
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import fit, health, host_ipc, start
from warmcontainer.snapshot.line import INIT_VARIABLE, Line, Mode
from warmcontainer.snapshot.restore import LABEL
from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter

_LONGEST_WAIT_S = 20


def line_of(args: RunArgs, planned: Planned) -> Line:
    """Have the CLI say what it makes of the line."""
    if not planned.info.local:  # That rules a snapshot out, whatever the line is.
        return Line(CreateRequest({}), planned)
    request = capture.of_run_line(planned.setup.engine.endpoint, args)
    return Line(request, planned, former_snapshot_keys.typed_flags(args))


def to_restore(args: RunArgs, planned: Planned, say: Reporter) -> Line | None:
    """Return the line with the caches that its snapshot needs, or warn and return None."""
    with start.or_from_the_caches(say):
        return fit.with_snapshots_caches(line_of(args, planned))
    return None


def restoring(args: RunArgs, line: Line, say: Reporter, held_fds: list[int]) -> RunArgs:
    """Begin a restore if a snapshot fits, and return the line to run.

    That must keep `held_fds` open, which gains one. A detached line is run by a child, to which
    this returns: we stay behind to say how the restore went.
    """
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as outcome, open(writer, "wb"), start.or_from_the_caches(say):
        outcome_fd = processes.duplicate_to_give(writer)
        try:
            choice = start.choose(line, say, "snapshot", outcome_fd)
        finally:
            os.close(outcome_fd)
        if choice:
            held_fds.append(choice.watched_fd)
            if args.is_on("--detach") and (child := os.fork()):
                for fd in (writer, *held_fds):
                    os.close(fd)
                os._exit(_await_outcome(child, outcome.fileno(), say))
            return args.with_flags([*args.flags, *_flags(line, choice)])
    return args


def _await_outcome(cli: int, outcome_fd: int, say: Reporter) -> int:
    """Wait for `docker run --detach`, and then a while for the restore. Return the exit status."""
    began = time.monotonic()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = os.waitstatus_to_exitcode(os.waitpid(cli, 0)[1])
    if status:
        return status if status > 0 else 128 - status
    if not select.select([outcome_fd], [], [], _LONGEST_WAIT_S)[0]:
        say("the restore goes on; the container's log will say so if it starts afresh")
    elif (outcome := os.read(outcome_fd, 1 << 16).decode(errors="replace")) == "\n":
        say(f"resumed in {time.monotonic() - began:.1f} s")
    elif outcome:
        say.warn(outcome.strip())
    return 0


def _flags(line: Line, choice: start.Choice) -> list[Flag]:
    """Return the flags for the container's label, our init, and a health check that waits."""
    flags = [Flag("--label", f"{LABEL}={choice.token}"), Flag("--init")]
    flags.append(Flag("--env", f"{INIT_VARIABLE}={line.init_variable(Mode.RESTORE, choice.token)}"))
    if host_ipc.is_asked_for(line.request):  # The last of a flag counts.
        size_bytes = host_ipc.in_its_place()["ShmSize"]
        flags += [Flag("--ipc", "private"), Flag("--shm-size", str(size_bytes))]
    for mount in line.init_mounts(choice.tools):
        flags.append(Flag(*mount.docker_flags(selinux=line.planned.info.selinux)))
    # Docker gives `--health-cmd` to /bin/sh, so an image without that keeps its check as it is.
    check = line.request.health_check(line.planned.facts.image)
    if choice.record.has_shell and (held := health.held(check, has_shell=True)):
        flags.append(Flag("--health-cmd", held[1]))
    return flags
