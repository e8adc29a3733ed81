"""What differs between frameworks, one row each. A row's files are in templates/<name>/."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.cuda.frameworks import TITLES
from warmcontainer.errors import UsageError

SHELL = "/bin/sh"
_PYTHONS = ("python3", "python")


class Profile(NamedTuple):
    """How to run the built-in warm-up of one framework."""

    name: str
    module: str = ""
    """What the warm-up imports, to tell which of an image's Pythons can run it."""
    workload: str = "warm_up.py"
    interpreters: tuple[str, ...] = _PYTHONS
    code_flag: str = "-c"

    @property
    def title(self) -> str:
        return TITLES.get(self.name, "CUDA")


PLAIN = Profile("cuda", "ctypes")
PROFILES = (
    Profile("tensorflow", "tensorflow"),
    Profile("mxnet", "mxnet"),
    Profile("pytorch", "torch"),
    Profile("torch7", "", "warm_up.lua", ("luajit", "lua"), "-e"),
    Profile("jax", "jax"),
    PLAIN,
)
NAMES = tuple(profile.name for profile in PROFILES)
PROGRAMS = (SHELL, *dict.fromkeys(name for row in PROFILES for name in row.interpreters))
"""What to look for in an image."""


def named(name: str) -> Profile:
    """Return the profile of a `--framework` value. Raise UsageError if there is none."""
    wanted = name.strip().lower()
    if wanted not in NAMES:
        choice = "pytorch or torch7 (Lua)" if wanted == "torch" else f"one of {', '.join(NAMES)}"
        raise UsageError(f"{name!r} is not a framework that has a profile", fix=f"write {choice}")
    return PROFILES[NAMES.index(wanted)]


def choose(frameworks: Collection[str], name: str = "") -> Profile:
    """Return the profile that the user named, or else that of an image's leading framework."""
    return named(name) if name else next((p for p in PROFILES if p.name in frameworks), PLAIN)


def workload(
    profile: Profile, programs: Sequence[str] | None, read: Callable[[str], str]
) -> WarmUp | None:
    """Return the built-in warm-up, with its code among the arguments so that it needs no mount.

    `programs` are those of `PROGRAMS` that the container has, or None if that is unknown. `read`
    returns a file of templates/. The entrypoint is replaced, as it may be the application itself.
    """
    usable = [name for name in profile.interpreters if programs is None or name in programs]
    if not usable and profile == PLAIN:
        return None
    code = read(f"{profile.name}/{profile.workload}")
    # Where the image shows no interpreter, the attempt gives the user the engine's own error.
    usable = usable or list(profile.interpreters)
    if profile.module and len(usable) > 1 and (programs is None or SHELL in programs):
        return WarmUp(("-c", read("find_python.sh"), "warm-up", profile.module, code), SHELL)
    return WarmUp((profile.code_flag, code), usable[0])
