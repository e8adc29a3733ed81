"""`warmcontainer snapshot` and `compose snapshot`: prepare the caches, and take a snapshot."""

import collections
from typing import NamedTuple

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.compose.containers import SERVICE_LABEL, Containers, refuse_warm_up
from warmcontainer.compose.line import ComposeLine
from warmcontainer.compose.project import Project
from warmcontainer.engine import capture
from warmcontainer.errors import UsageError
from warmcontainer.helper.protocol import Obstacle
from warmcontainer.helper.stored import Snapshot
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.facts import Image
from warmcontainer.prepare.plan_container import find_image, plan_for_args, require_image
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan.image_scan import scan_image
from warmcontainer.snapshot import check, early, progress, run_line
from warmcontainer.snapshot.line import Line
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.snapshot.take import Caches, take
from warmcontainer.start.before_start import ready_to_start
from warmcontainer.store import scan_summary
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.units import format_size
from warmcontainer.verify.watched_caches import watching
from warmcontainer.workload import bytecode
from warmcontainer.workload.warm_up import Runner, cli_runner


class Subject(NamedTuple):
    """A container to take a snapshot of, and how to run its warm-up."""

    line: Line
    runner: Runner


def of_line(args: RunArgs, say: Reporter) -> Subject:
    setup = Setup.load(args.image, args.own).open()
    require_image(args)
    _scan(setup, find_image(setup, args), say)
    planned = plan_for_args(setup, args.with_flags([*args.flags, Flag("--pull", "never")]))
    return Subject(run_line.line_of(args, planned), cli_runner(args))


def of_service(compose: ComposeLine, args: RunArgs, say: Reporter) -> Subject:
    """Return the service that `args` names in place of an image."""
    if not args.image:
        raise UsageError("no service was given", fix="write its name after the options")
    if args.options or args.command:
        raise UsageError("name one service, and no flags of Docker's", fix="put those in its file")
    if not compose.engine.socket_path:
        raise NoSnapshot(Obstacle("the engine is remote", "run this on its host"))
    compose = compose._replace(own=[*compose.own, *args.own])
    request, project = request_of_service(compose, args.image)
    containers = Containers(project)
    unscanned = containers.plan(request, scans=False)
    _scan(unscanned.setup, unscanned.facts.image, say)
    return Subject(Line(request, containers.plan(request, scans=True)), refuse_warm_up)


def request_of_service(compose: ComposeLine, name: str) -> tuple[CreateRequest, Project]:
    # `run` asks for the container that `up` would, and touches none that exists.
    run = [*compose.words, "run", "--no-deps", "--interactive=false", "-T", name]
    project = Project(compose := compose._replace(words=run))
    request = capture.of_command(
        compose.engine,
        lambda proxy: compose.command(run, proxy),
        lambda asked: asked.labels.get(SERVICE_LABEL) == name,
        env=compose.proxied_environment(),
    )
    service = project.service(name)
    return request.changed(Tty=service.has_terminal, OpenStdin=service.has_stdin), project


def _scan(setup: Setup, image: Image, say: Reporter) -> None:
    """Scan an image for the first time, which its plan would do in silence."""
    if setup.engine.info(setup.store).local and not scan_summary.recall(setup.store, image.build):
        read_bytes = collections.deque([0], maxlen=1)
        text = "looking through the image for its CUDA code, once"
        with progress.step(say, text, lambda: format_size(read_bytes[0])):
            scan_image(setup.engine, setup.store, image.id, read_bytes.append)


def checked(subject: Subject, say: Reporter) -> str:
    """Return the ID of its snapshot, whose first restore is now as quick as any. Raises NoFit."""
    line, runner = subject
    with ready_to_start(line.planned, runner, say, detached=False, later=True) as ready:
        return check.of_line(line._replace(planned=ready.planned), say)


def taken(subject: Subject, say: Reporter) -> Snapshot:
    """Take its snapshot. Raises NoSnapshot."""
    line, runner = subject
    early.refuse(line)
    with (
        ready_to_start(line.planned, runner, say, detached=False) as ready,
        watching(ready.planned, "snapshot") as watched,
    ):
        ready.planned.cache.log(FILLS)
        caches = Caches(
            ready.is_warm, lambda: bytecode.fill(ready.planned, say) or watched.new_entries()
        )
        return take(line._replace(planned=ready.planned), caches, say)
