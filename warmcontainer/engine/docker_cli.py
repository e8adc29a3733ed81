"""Ask the user's own CLI about its flags, and have it pull images and run our containers."""

import functools
import os
from collections.abc import Mapping, Sequence

from warmcontainer.arguments import run_args
from warmcontainer.arguments.docker_flags import flags_in_help
from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.engine import endpoint
from warmcontainer.engine.client import Engine

STDERR = 2


def parse(words: Sequence[str], own: Mapping[str, bool]) -> RunArgs:
    """Take a `docker run` line apart, asking the installed CLI about flags that we do not know."""
    return run_args.parse(words, own, _installed_flags)


@functools.cache
def _installed_flags() -> dict[str, bool]:
    """Return the flags that the installed CLI lists for `run`, and whether each takes a value."""
    import subprocess

    cli = endpoint.find_cli(os.environ.get("WARMCONTAINER_ENGINE", "").lower() or "auto")
    try:
        command = [*cli, "run", "--help"]
        done = subprocess.run(command, capture_output=True, timeout=10) if cli else None
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return flags_in_help(done.stdout.decode(errors="replace")) if done else {}


def pull(engine: Engine, args: RunArgs) -> bool:
    """Pull as `docker run` would, with the progress on stderr."""
    import subprocess

    options = [f"--platform={platform}" for platform in args.values("--platform")[-1:]]
    command = engine.endpoint.command("pull", *options, "--", args.image)
    output = subprocess.DEVNULL if args.is_on("--quiet") else STDERR
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output).returncode == 0
