"""Send the command line on, `run` before Typer is imported. This is the one error boundary."""

import os
import signal
import sys
from typing import NoReturn

from warmcontainer.arguments import global_options
from warmcontainer.cli.messages import line, say
from warmcontainer.errors import UsageError, WarmcontainerError
from warmcontainer.launch.stand_in import become_docker
from warmcontainer.system import trace

_DOCKERS_OWN_ERROR = 125


def dispatch(is_docker: bool) -> NoReturn:
    """Run the command on `sys.argv`, and exit. An error becomes one line and a status."""
    environment = dict(os.environ)
    words, cli_options = _take_docker_options(sys.argv[1:])
    if words[:2] in (["--", "run"], ["--", "create"], ["--", "compose"]):
        del words[0]
    if words[:2] in (["container", "run"], ["container", "create"]):
        del words[0]
    is_run = words[:1] in (["run"], ["create"])
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            # Unwind, so that helper containers and temporary files are removed.
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if is_run and _run(words, cli_options):
            sys.exit(0)
        if words[:1] == ["compose"]:
            _compose(words[1:], environment)
        if is_docker:
            become_docker(sys.argv[1:])
        from warmcontainer.cli.app import app

        app([words[0], "--help"] if is_run else words, prog_name="warmcontainer")
        sys.exit(0)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        trace.failure(error)
        explained = _explain(error)
        say(f"error: {explained}")
        if is_run:
            sys.exit(_DOCKERS_OWN_ERROR)
        sys.exit(2 if isinstance(explained, UsageError) else 1)


def _run(words: list[str], cli_options: list[str]) -> bool:
    """Handle `run` or `create`. Return False if the user asked for help instead."""
    from warmcontainer.config.settings import RUN_OPTIONS
    from warmcontainer.engine import docker_cli
    from warmcontainer.launch.run import run

    args = docker_cli.parse(words[1:], RUN_OPTIONS)
    if args.is_on("--help"):
        return False
    run(args, line, cli_options, words[0], sys.argv[1:])
    return True


def _compose(words: list[str], environment: dict[str, str]) -> NoReturn:
    """Handle `compose`. It gets Docker's options and the variables as the user gave them."""
    from warmcontainer.compose import command, line

    given = line.read(global_options.split(sys.argv[1:])[0], words, environment)
    if given.options_before(["snapshot"]):
        args = given.split(given.words)
        if args.understood and args.image == "snapshot":
            from warmcontainer.cli.app import app

            project = given._replace(words=args.options)
            app(["snapshot", *args.command], prog_name="warmcontainer compose", obj=project)
    command.compose(given, say)


def _take_docker_options(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the words from the command on, and the options to pass on to Docker's CLI.

    Options that choose the engine become variables instead, which our own client reads too.
    """
    options, rest = global_options.split(words)
    cli_options = []
    for name, value in options:
        variable = global_options.ENGINE_VARIABLES.get(name)
        if variable == "DOCKER_CONTEXT":
            os.environ.pop("DOCKER_HOST", None)
        if variable:
            os.environ[variable] = value or ""
        else:
            cli_options.append(name if value is None else f"{name}={value}")
    return rest, cli_options


def _explain(error: Exception) -> WarmcontainerError:
    """Return an error with its fix. A fault of ours is raised again, and keeps its traceback."""
    if isinstance(error, WarmcontainerError):
        return error
    if "docker" in sys.modules:
        from warmcontainer.engine import sdk

        if sdk.is_failure(error):
            return sdk.explain(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return WarmcontainerError(
            f"{where}{error.strerror or error}",
            fix="check the path, its permissions and the free space, then try again",
        )
    raise error
