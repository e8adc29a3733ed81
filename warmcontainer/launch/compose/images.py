"""Pull and build what Compose would, before the plan. A cache belongs to one build."""

import re
import sys
import time
from collections.abc import Collection
from typing import NamedTuple

from warmcontainer.launch.compose.line import ComposeLine
from warmcontainer.launch.compose.project import Project

_NAMED_INTERVALS = {"daily": "1d", "weekly": "1w"}
_UNITS_S = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_FLAG_POLICIES = ("always", "missing", "never", "build", "if_not_present")


class Settled(NamedTuple):
    """What makes Compose use the images as they are now."""

    line: ComposeLine
    pull_policies: dict[str, str]


def settle(project: Project, cached: Collection[str]) -> Settled:
    """Get the final image for each service in `cached`. If that fails, exit as Compose would."""
    line = project.line
    policies = {name: _policy(project, name) for name in project.services}
    references = {project.reference_of(name) for name in cached}
    sharing = [name for name in project.services if project.reference_of(name) in references]
    builders = [name for name, service in project.services.items() if "build" in service]
    may_build = line.subcommand != "scale" and not line.is_on("--no-build")

    pulled = [name for name in sharing if _must_pull(project, name, policies[name])]
    buildable = {project.reference_of(name) for name in builders}
    optional = [name for name in pulled if project.reference_of(name) in buildable]
    quiet = ["--quiet"] if line.is_on("--quiet-pull") else []
    if required := [name for name in pulled if name not in optional]:
        _run(project, "pull", "--policy=always", *quiet, *required)
    if optional:
        _run(project, "pull", "--policy=always", "--ignore-pull-failures", *quiet, *optional)

    built = [
        name
        for name in (builders if may_build else ())
        if policies[name] == "build" or project.image_of(name) is None
    ]
    if not set(built) & set(sharing):
        built = []
    if built:
        # All in one command, because one service's image may be the base of another's.
        _run(project, "build", *(["--quiet"] if line.is_on("--quiet-build") else []), *built)

    is_timed = any(_interval_s(policies[name]) is not None for name in sharing)
    if not (pulled or built or is_timed):
        return Settled(line, {})
    done = [name for name in (*sharing, *built) if project.image_of(name)]
    if line.is_on("--build") or line.values("--pull"):
        # These flags would overrule the override, so it states their effect on other services.
        return Settled(
            line.without_flags("--build", "--pull"), policies | dict.fromkeys(done, "missing")
        )
    return Settled(line, dict.fromkeys(done, "missing"))


def has_valid_policy(line: ComposeLine) -> bool:
    """Return whether Compose will accept the line's `--pull`."""
    return all(policy in _FLAG_POLICIES for policy in line.values("--pull")[-1:])


def _policy(project: Project, name: str) -> str:
    """Return the service's pull policy, as the line's flags change it."""
    service = project.services[name]
    if project.line.is_on("--build") and "build" in service:
        return "build"
    if by_flag := project.line.values("--pull"):
        return by_flag[-1]
    return str(service.get("pull_policy") or "missing")


def _must_pull(project: Project, name: str, policy: str) -> bool:
    """Return whether Compose would pull the service's image now."""
    if "image" not in project.services[name] or policy in ("never", "build"):
        return False
    if policy == "always" or project.image_of(name) is None:
        return True
    interval_s = _interval_s(policy)
    return interval_s is not None and _last_tagged(project, name) + interval_s < time.time()


def _interval_s(policy: str) -> int | None:
    """Return how old a timed policy lets an image be, or None for another policy."""
    text = _NAMED_INTERVALS.get(policy, policy.removeprefix("every_"))
    if text == policy:
        return None
    return sum(int(count) * _UNITS_S[unit] for count, unit in re.findall(r"(\d+)([wdhms])", text))


def _last_tagged(project: Project, name: str) -> float:
    """Return when the service's image was last pulled or tagged, in seconds since 1970."""
    from datetime import datetime

    details = project.engine.call("GET", f"/images/{project.reference_of(name)}/json") or {}
    text = (details.get("Metadata") or {}).get("LastTagTime") or "0001-01-01T00:00:00Z"
    # Python 3.10 reads neither nanoseconds nor `Z`.
    return datetime.fromisoformat(re.sub(r"\.\d+", "", text).replace("Z", "+00:00")).timestamp()


def _run(project: Project, *words: str) -> None:
    """Run a subcommand that changes images. If it fails, exit with its status."""
    import subprocess

    line = project.line
    command = line.invocation(words).words
    if status := subprocess.run(command, stdin=line.project_input(), stdout=2).returncode:
        sys.exit(status if status > 0 else 128 - status)
    project.forget_images()
