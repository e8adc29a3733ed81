"""`warmcontainer run`: add the caches to a `docker run` line, then become that command."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.background.publish_request import start_publisher
from warmcontainer.config.settings import Settings, read_switch
from warmcontainer.engine import endpoint, env_files
from warmcontainer.engine.endpoint import Endpoint
from warmcontainer.errors import UsageError
from warmcontainer.launch import replay_recipe
from warmcontainer.launch.launch import execute
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.ready_cache import report
from warmcontainer.prepare.setup import Setup
from warmcontainer.start.before_start import ready_to_start
from warmcontainer.start.fallback import Fallback
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.warm_up import cli_runner

if TYPE_CHECKING:
    from warmcontainer.launch.launch import Launch
    from warmcontainer.start.tasks import StartTasks


class _Request(NamedTuple):
    """What the user typed."""

    verb: str
    args: RunArgs
    cli_options: Sequence[str]
    replay_words: list[str] | None
    """The whole line, if a replay could repeat it."""
    is_dry: bool
    is_cold: bool
    began: float

    def cli(self, settings: Settings) -> Endpoint:
        return Endpoint("", endpoint.find_cli(settings.engine)).with_options(self.cli_options)

    def launch(
        self, settings: Settings, added: Sequence[str] = (), tasks: "StartTasks | None" = None
    ) -> "Launch":
        """Return the user's own line, with the `added` flags."""
        command = self.cli(settings).command(self.verb, *self.args.words(added))
        return {"command": command, "tasks": tasks}


class _Transcript:
    """Writes our lines to stderr, and keeps them so that a replay can repeat them."""

    def __init__(self, render: Callable[[str], bytes]) -> None:
        self._render, self.said = render, b""

    def reporter(self, *, quiet: bool = False) -> Reporter:
        inform = (lambda text: None) if quiet else self._write
        return Reporter(inform, Reporter(self._write).warn)

    def _write(self, text: str) -> None:
        self.said += self._render(text)
        with contextlib.suppress(OSError):  # A closed stderr must not stop a run.
            os.write(2, self._render(text))


def run(
    args: RunArgs,
    render: Callable[[str], bytes],
    cli_options: Sequence[str] = (),
    verb: str = "run",
    line: Sequence[str] = (),
) -> None:
    """Decide on a `Launch` and execute it. This returns only from a dry run.

    `render` turns a message into its line on stderr. `cli_options` are Docker's own, from before
    the `verb`, and `line` is every word that the user typed.
    """
    began = time.time()
    readable = env_files.rereadable(args) if args.understood else args
    # A recipe cannot repeat a pull, a pipe or a look at other containers.
    is_repeatable = readable == args and args.last("--pull") != "always"
    is_repeatable = is_repeatable and "run" in line[:1] and not args.values("--volumes-from")
    is_dry, is_cold = _switch(args, "--warm-dry-run"), _switch(args, "--warm-cold")
    words = list(line) if is_repeatable else None
    request = _Request(verb, readable, cli_options, words, is_dry, is_cold, began)
    with contextlib.ExitStack() as held:
        launch, lock_fds = _decide(request, _Transcript(render), held)
        if is_dry:
            _print_command(launch["command"])
        else:
            execute(launch, lock_fds)


def _decide(
    request: _Request, transcript: _Transcript, held: contextlib.ExitStack
) -> tuple["Launch", list[int]]:
    """Return the launch and its locks. If the cache cannot be set up, it is the user's own line."""
    args = request.args
    fallback = Fallback(args.own, transcript.reporter())
    _refuse_what_the_sdk_cannot_do(request, fallback.settings)
    if args.understood and not args.image:
        return request.launch(fallback.settings), []  # Docker's own complaint says it best.
    with fallback:
        setup = Setup.load(
            args.image, args.own, dry=request.is_dry, cli_options=request.cli_options
        )
        settings = fallback.settings = setup.settings
        planned = plan_for_args(setup.open(), args, scans=False)
        if args.last("--pull") == "always" and not request.is_dry:  # Planning has pulled it.
            request = request._replace(
                args=args.with_flags([*args.flags, Flag("--pull", "missing")])
            )
        if request.is_dry or request.is_cold:
            say = transcript.reporter(quiet=settings.quiet)
            return request.launch(settings, _unprepared_flags(request, planned, say)), []
        return _with_cache(request, planned, transcript, held)
    held.close()
    return request.launch(fallback.settings), []


def _with_cache(
    request: _Request, planned: Planned, transcript: _Transcript, held: contextlib.ExitStack
) -> tuple["Launch", list[int]]:
    """Prepare the cache and hold it. Leave a recipe if the next such run can be replayed."""
    args, settings = request.args, planned.setup.settings
    say, later = transcript.reporter(quiet=settings.quiet), request.verb == "create"
    detached = later or args.is_on("--detach")
    ready = held.enter_context(
        ready_to_start(planned, cli_runner(args), say, detached=detached, later=later)
    )
    label = start_publisher(ready.planned, say)
    if settings.snapshot:
        from warmcontainer.snapshot import run_line

        resuming = run_line.restoring(
            args, ready.planned, say, ready.lock_fds, starts_now=not later
        )
        request = request._replace(args=resuming)
    launch = request.launch(settings, [*ready.planned.docker_flags(), *label], ready.tasks)
    if request.replay_words and not label and not settings.snapshot:
        replay_recipe.record(
            ready, args, request.replay_words, launch["command"], transcript.said, request.began
        )
    return launch, ready.lock_fds


def _unprepared_flags(request: _Request, planned: Planned, say: Reporter) -> list[str]:
    """Return the flags of a dry run or of `--warm-cold`, neither of which touches the cache."""
    report(planned, say, every=request.is_dry)
    if not planned.facts.image.id:
        say(f"{request.args.image} is not pulled yet, so the real line may differ")
    planned = planned.strictly()
    if not request.is_cold:
        return planned.docker_flags()
    skipped = "; the warm-up is skipped" if planned.setup.settings.warm_up else ""
    say(f"cold: --warm-cold gives an empty throwaway cache{skipped}")
    # Memory ends with the container, so nothing is left however that happens.
    paths = [*(slot.path for slot in planned.plan.slots if not slot.hook), *planned.plan.throwaway]
    flags = [word for path in paths for word in Mount(path).docker_flags(selinux=False)]
    return flags + planned.other_flags()


def _refuse_what_the_sdk_cannot_do(request: _Request, settings: Settings) -> None:
    """On a host with no CLI, raise UsageError for a line that the SDK cannot run."""
    if not request.cli(settings).cli:
        if request.verb != "run":
            raise UsageError(f"{request.verb} needs the docker CLI", fix="install it")
        from warmcontainer.engine.sdk_arguments import refuse_unsupported

        refuse_unsupported(request.args)


def _print_command(command: Sequence[str]) -> None:
    """Print the line as the user would type it, with `docker` for our stand-in of a missing CLI."""
    stand_in = Endpoint("", ()).command()
    if command[: len(stand_in)] == stand_in:
        command = ["docker", *command[len(stand_in) :]]
    os.write(1, os.fsencode(shlex.join([os.path.basename(command[0]), *command[1:]]) + "\n"))


def _switch(args: RunArgs, name: str) -> bool:
    """Return whether a switch of ours that is no setting is on."""
    values = [flag.value for flag in args.own if flag.name == name]
    try:
        return bool(values) and (values[-1] is None or read_switch(values[-1]))
    except ValueError as error:
        raise UsageError(f"{name}: {error}", fix=f"write just {name}") from error
