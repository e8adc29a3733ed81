"""`warmcontainer snapshot` and `compose snapshot`: prepare the caches, and take a snapshot."""

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.engine import capture
from warmcontainer.errors import UsageError
from warmcontainer.helper.protocol import Obstacle
from warmcontainer.launch.before_start import ready_to_start
from warmcontainer.launch.compose.containers import SERVICE_LABEL, Containers, refuse_warm_up
from warmcontainer.launch.compose.line import ComposeLine
from warmcontainer.launch.compose.project import Project
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import run_line
from warmcontainer.snapshot.line import Line
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.snapshot.take import refuse_early, take
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.warm_up import Runner, cli_runner


def of_line(args: RunArgs, say: Reporter) -> Snapshot:
    """Take the snapshot of a `docker run` line. Raises NoSnapshot."""
    planned = plan_for_args(Setup.load(args.image, args.own).open(), args)
    return _take(run_line.line_of(args, planned), cli_runner(args), say)


def of_service(compose: ComposeLine, args: RunArgs, say: Reporter) -> Snapshot:
    """Take the snapshot of the service that `args` names in place of an image."""
    if args.options or args.command or not args.image:
        raise UsageError("name one service, and no flags of Docker's", fix="put those in its file")
    if not compose.engine.socket_path:
        raise NoSnapshot(Obstacle("the engine is remote", "run this on its host"))
    # `run` asks for the container that `up` would, and touches none that exists.
    run = [*compose.words, "run", "--no-deps", "--interactive=false", "-T", args.image]
    compose = compose._replace(words=run, own=[*compose.own, *args.own])
    containers = Containers(Project(compose))
    request = capture.of_command(
        compose.engine,
        lambda proxy: compose.command(run, proxy),
        lambda asked: asked.labels.get(SERVICE_LABEL) == args.image,
        env=compose.proxied_environment(),
    )
    return _take(Line(request, containers.plan(request, scans=True)), refuse_warm_up, say)


def _take(line: Line, runner: Runner, say: Reporter) -> Snapshot:
    refuse_early(line, say)
    with ready_to_start(line.planned, runner, say, detached=False) as ready:
        ready.planned.cache.log(FILLS)
        return take(line._replace(planned=ready.planned), say)
