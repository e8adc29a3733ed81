"""Read `--env-file` arguments without taking them away from Docker."""

import os
import stat

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.errors import InputError
from warmcontainer.system import nameless
from warmcontainer.text import text_files

MAX_BYTES = 16 << 20


def rereadable(args: RunArgs) -> RunArgs:
    """Replace pipes, as in `--env-file <(...)`, by nameless copies that children inherit."""
    flags = [
        Flag(flag.name, _copy(flag.value)) if flag.name == "--env-file" and flag.value else flag
        for flag in args.flags
    ]
    return args if tuple(flags) == args.flags else args.with_flags(flags)


def _copy(path: str) -> str:
    """Return a path from which a pipe's content can be read again. Other paths stay as they are."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return path
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return path
    with open(path, "rb") as pipe:
        return nameless.path(pipe.read())


def read_env_files(args: RunArgs) -> list[str]:
    """Return the text of each `--env-file`, in order."""
    texts = []
    for path in args.values("--env-file"):
        try:
            texts.append(text_files.read_bytes(os.path.join(".", path), MAX_BYTES).decode())
        except UnicodeDecodeError as error:
            raise InputError(
                f"the env file {path} is not UTF-8, the only encoding that Docker reads",
                fix="save it as UTF-8",
            ) from error
    return texts
