"""`warmcontainer compose`: add the caches in one more file, then become `docker compose`."""

import contextlib
import os
import stat
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from warmcontainer.engine import endpoint
from warmcontainer.errors import EngineError, InputError, StoreError, UsageError, in_words
from warmcontainer.launch.compose.line import ComposeLine, Invocation, answer_of, parse
from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter

if TYPE_CHECKING:
    from warmcontainer.launch.compose.existing import Additions, Kept
    from warmcontainer.launch.compose.project import Project


def compose(words: Sequence[str], cli_options: Sequence[str], say: Reporter) -> NoReturn:
    if not (cli := endpoint.find_cli()):
        raise EngineError("`compose` needs the docker CLI", fix="install it, with Compose")
    line = parse([*cli, *cli_options, "compose"], words)
    with contextlib.ExitStack() as held:
        invocation = line.invocation(line.rest)
        if line.creates_containers:
            try:
                invocation = _with_caches(line, held, say)
            except (EngineError, InputError, UsageError) as error:
                # The project or the engine is out of reach, which Compose will find too.
                say.warn(f"running without caches: {in_words(error)}")
            line.project_input()
        os.environ.update(invocation.environment)
        processes.become(invocation.words)


def _with_caches(line: ComposeLine, held: contextlib.ExitStack, say: Reporter) -> Invocation:
    if any(map(_is_pipe, line.option_values("-f", "--file", "--env-file"))):
        raise UsageError("the project is in a pipe, which cannot be read twice", fix="save it")
    reading = line.start("config", "--format=json", *line.named_services)
    # These load while Compose reads the project.
    from warmcontainer.engine.client import Engine
    from warmcontainer.launch.compose import existing, images, override
    from warmcontainer.launch.compose.project import Project

    project = Project(line, answer_of(reading), Engine(endpoint.locate()))
    if not images.has_valid_policy(line):
        return line.invocation(line.rest)
    rows = existing.containers_by_service(project)
    wanted = _wanted_services(project, say)
    ours = {name for name, found in rows.items() if any(map(existing.is_ours, found))}
    concerned = {*wanted, *ours}
    is_dry = line.is_on("--dry-run")
    line, policies = (line, {}) if is_dry else images.settle(project, concerned)
    kept = existing.kept_services(project, {name: rows[name] for name in concerned & set(rows)})

    # An unchanged service keeps its additions. Its caches are prepared only if it will start.
    planned = [name for name in wanted if _starts(project, name, kept.get(name)) and not is_dry]
    services: dict[str, Additions] = {}
    if planned:
        from warmcontainer.launch.compose.caches import additions_for

        for name, added in additions_for(project, planned, held, say).items():
            services[name] = existing.labelled(added, project.services[name])
    services |= {name: service.additions for name, service in kept.items()}
    if uncached := [name for name in wanted if name in kept and not kept[name].additions]:
        say(
            f"{', '.join(uncached)}: the containers have no caches, and are left as they are; "
            "`up --force-recreate` replaces them"
        )
    for name, policy in policies.items():
        services[name] = {**services.get(name, {}), "pull_policy": policy}
    services = {name: added for name, added in services.items() if added}
    return line.invocation(line.rest, override.saved({"services": services}) if services else "")


def _wanted_services(project: "Project", say: Reporter) -> list[str]:
    """Return the services that should have caches. On a remote engine, none can."""
    from warmcontainer.store.root import Store

    _check_chosen(project, say)
    wanted = list(filter(project.wants_caches, project.services))
    try:
        if wanted and not project.engine.info(Store.locate()).local:
            raise UsageError(
                "the engine is on another host", fix="use `warmcontainer generate compose`"
            )
    except (StoreError, UsageError) as error:
        say.warn(f"running without caches: {in_words(error)}")
        return []
    return wanted


def _check_chosen(project: "Project", say: Reporter) -> None:
    from warmcontainer.config.settings import nearest

    if others := set(project.line.chosen_services) - set(project.services):
        with contextlib.suppress(InputError):
            known = answer_of(project.line.start("--profile=*", "config", "--services")).split()
            for name in sorted(others - set(known)):
                say.warn(f"there is no service {name!r}; did you mean {nearest(name, known)!r}?")


def _starts(project: "Project", name: str, kept: "Kept | None") -> bool:
    """Whether a container of the service may start with our caches."""
    if kept is None:
        return True
    is_scaled = project.line.subcommand == "scale" or project.line.values("--scale")
    return bool(kept.additions) and bool(
        is_scaled or kept.running < _replicas(project.services[name])
    )


def _replicas(service: Mapping[str, Any]) -> int:
    return int(service.get("scale", service.get("deploy", {}).get("replicas", 1)))


def _is_pipe(path: str) -> bool:
    return os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)
