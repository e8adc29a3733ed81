"""Learn the create request that a command would send, without letting it create the container."""

import subprocess
from collections.abc import Callable
from typing import Any

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.engine import podman, redirect
from warmcontainer.engine.endpoint import Endpoint
from warmcontainer.engine.proxy import Answer, Proxy, Request
from warmcontainer.errors import EngineError
from warmcontainer.planner.create_request import CreateRequest


def of_run_line(engine: Endpoint, args: RunArgs) -> CreateRequest:
    """Return the request of a `docker run` line, without the container's name and ports."""
    streams = [Flag(name) for name in ("--tty", "--interactive") if args.is_on(name)]
    args = args.with_flags([*args.anonymous().flags, *streams])
    if not engine.cli or podman.is_podman(engine.cli[0]):  # Podman's CLI sends no request.
        from warmcontainer.engine import sdk_arguments

        arguments = sdk_arguments.create_arguments(args)
        return sdk_arguments.request_of(args.image, list(args.command), arguments)

    def command(proxy: Proxy) -> list[str]:
        return engine.command(*redirect.cli_options(proxy), "create", *args.words())

    return of_command(engine, command)


def of_command(
    engine: Endpoint,
    command: Callable[[Proxy], list[str]],
    is_wanted: Callable[[CreateRequest], object] = bool,
    **options: Any,
) -> CreateRequest:
    """Run a command against a proxy, and refuse its first wanted request. Return that request.

    `options` are those of `subprocess.run`.
    """
    found: list[CreateRequest] = []

    def catch(request: Request) -> Answer | None:
        if not request.creates_container:
            return None
        asked = CreateRequest.as_sent(request.json(), request.query)
        if not is_wanted(asked):
            return request.send(asked.body)
        found.append(asked)
        return Answer(500, {"message": "warmcontainer has read the request"})

    proxy = Proxy(engine)
    with proxy.serving(catch):
        done = subprocess.run(command(proxy), capture_output=True, **options)
    if not found:
        said = " ".join(done.stderr.decode(errors="replace").split())[-400:]
        raise EngineError(f"no container would be created: {said}", fix="correct that")
    return found[0]
