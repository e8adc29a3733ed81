"""Snapshots for a `docker run` line, which we start with flags and not with a request."""

import shlex

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine import capture
from warmcontainer.planner import former_snapshot_keys
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import health, start
from warmcontainer.snapshot.line import Line, Mode
from warmcontainer.text.reporter import Reporter


def line_of(args: RunArgs, planned: Planned) -> Line:
    """Have the CLI say what it makes of the line."""
    if not planned.info.local:  # That rules a snapshot out, whatever the line is.
        return Line(CreateRequest({}), planned)
    request = capture.of_run_line(planned.setup.engine.endpoint, args)
    return Line(request, planned, former_snapshot_keys.typed_flags(args))


def restoring(args: RunArgs, planned: Planned, say: Reporter) -> tuple[RunArgs, list[int]]:
    """Begin a restore if a snapshot fits. Return the line to run, and descriptors to keep open."""
    with start.or_from_the_caches(say):
        line = line_of(args, planned)
        if choice := start.choose(line, say, "snapshot"):
            program, *words = line.init_command(Mode.RESTORE, choice.token)
            args = args.with_flags([*args.flags, *_flags(line, choice)])
            return args.with_command(words, program), [choice.watched_fd]
    return args, []


def _flags(line: Line, choice: start.Choice) -> list[Flag]:
    """Return the flags for the container's label, our `init`, and a health check that waits."""
    flags = [Flag("--label", f"{start.LABEL}={choice.token}")]
    for mount in line.init_mounts(choice.record.init_volume):
        flags.append(Flag(*mount.docker_flags(selinux=line.planned.info.selinux)))
    # Docker gives `--health-cmd` to /bin/sh, so an image without that keeps its check as it is.
    check = health.held(line.request.health_check(line.planned.facts.image), choice.token)
    if check and choice.record.has_shell:
        text = check[1] if check[0] == "CMD-SHELL" else shlex.join(check[1:])
        flags.append(Flag("--health-cmd", text))
    return flags
