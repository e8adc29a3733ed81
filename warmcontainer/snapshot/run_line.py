"""Snapshots for a `docker run` line, which we start with flags and not with a request."""

import os
import signal
import time

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine import capture
from warmcontainer.housekeeping.agent import TICKET_LABEL
from warmcontainer.planner import former_snapshot_keys
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import start
from warmcontainer.snapshot.line import Additions, Line
from warmcontainer.store.root import Store
from warmcontainer.text.reporter import Reporter

_LONGEST_WAIT_S = 20
_FLAGS = {"Init": "--init", "IpcMode": "--ipc", "ShmSize": "--shm-size"}


def line_of(args: RunArgs, planned: Planned) -> Line:
    """Have the CLI say what it makes of the line."""
    if not planned.info.local:  # That rules a snapshot out, whatever the line is.
        return Line(CreateRequest({}), planned)
    request = capture.of_run_line(planned.setup.engine.endpoint, args)
    return Line(request, planned, former_snapshot_keys.typed_flags(args))


def restoring(
    args: RunArgs, planned: Planned, say: Reporter, held_fds: list[int], *, starts_now: bool
) -> RunArgs:
    """Return the line to run, which resumes a snapshot if one fits.

    For `run --detach` this returns to a child, which gets the `held_fds`. We stay behind to say how
    the restore went.
    """
    with start.or_from_the_caches(say):
        if added := start.choose(line_of(args, planned), say, "snapshot", starts_now=starts_now):
            if starts_now and args.is_on("--detach") and (child := os.fork()):
                for fd in held_fds:
                    os.close(fd)
                os._exit(
                    _await_outcome(child, planned.setup.store, added.labels[TICKET_LABEL], say)
                )
            return args.with_flags([*args.flags, *_flags(added, planned.info.selinux)])
    return args


def _await_outcome(cli: int, store: Store, token: str, say: Reporter) -> int:
    """Wait for `docker run --detach`, and then a while for the restore. Return the exit status."""
    began = time.monotonic()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = os.waitstatus_to_exitcode(os.waitpid(cli, 0)[1])
    if status:
        return status if status > 0 else 128 - status
    journal = start.await_outcome(store, token, _LONGEST_WAIT_S)
    if not journal.has_outcome:
        say("the restore has no outcome yet; the container's log will say so if it starts afresh")
    elif journal.why_afresh:
        say.warn(f"starting from the caches, since {journal.why_afresh}")
    else:
        say(f"resumed in {time.monotonic() - began:.1f} s")
    return 0


def _flags(added: Additions, selinux: bool) -> list[Flag]:
    """Return the additions as flags. Of one that the line has too, the last counts."""
    flags = [Flag("--label", f"{name}={value}") for name, value in added.labels.items()]
    flags += [Flag("--env", f"{name}={value}") for name, value in added.variables.items()]
    flags += [Flag(_FLAGS[field], str(value).lower()) for field, value in added.host.items()]
    flags += [Flag(*mount.docker_flags(selinux=selinux)) for mount in added.mounts]
    # Docker gives `--health-cmd` to /bin/sh, so an image without that keeps its check as it is.
    if added.health_check[:1] == ["CMD-SHELL"]:
        flags.append(Flag("--health-cmd", added.health_check[1]))
    return flags
