"""`warmcontainer compose`: add the caches in one more file, then become `docker compose`."""

import contextlib
import os
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from warmcontainer.errors import EngineError, InputError, StoreError, UsageError, in_words
from warmcontainer.launch.compose.line import ComposeLine, Invocation, parse
from warmcontainer.launch.compose.plugin import compose_program
from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter

if TYPE_CHECKING:
    from warmcontainer.engine.client import Engine
    from warmcontainer.launch.compose.existing import Additions, Kept
    from warmcontainer.launch.compose.project import Project


def compose(words: Sequence[str], cli_options: Sequence[str], say: Reporter) -> NoReturn:
    """Add the caches if the line can create containers, and become Compose."""
    line = parse(compose_program(cli_options), words)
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
    """Read the project, prepare its caches, and return the command that has our override."""
    if any(map(_is_pipe, line.option_values("-f", "--file", "--env-file"))):
        raise UsageError("the project is in a pipe, which cannot be read twice", fix="save it")
    reading = line.ask("config", "--format=json", *line.named_services)
    # These load while Compose reads the project.
    from warmcontainer.launch.compose.prefetch import Prefetch

    engine, obstacle = _engine_and_obstacle()
    prefetch = Prefetch(line, engine)
    from warmcontainer.launch.compose import existing, images, override
    from warmcontainer.launch.compose.project import Project

    project = Project(line, reading.answer(), engine, prefetch)
    if not images.has_valid_policy(line):
        return line.invocation(line.rest)
    rows = existing.containers_by_service(project)
    _check_chosen(project, say)
    wanted = list(filter(project.wants_caches, project.services))
    if wanted and obstacle:
        say.warn(f"running without caches: {obstacle}")
        wanted = []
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

        new = [name for name in planned if name not in kept]
        for name, added in additions_for(project, planned, new, held, say).items():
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
    return line.invocation(
        line.rest, override.saved(override.document_of(services)) if services else ""
    )


def _engine_and_obstacle() -> tuple["Engine", str]:
    """Return the engine, and why no service can be given new caches, if there is a reason."""
    from warmcontainer.engine import endpoint
    from warmcontainer.engine.client import Engine
    from warmcontainer.store.root import Store

    try:
        store = Store.locate()
        engine = Engine(endpoint.locate(), store)
        if engine.info(store).local:
            return engine, ""
    except StoreError as error:
        return Engine(endpoint.locate()), in_words(error)
    return engine, "the engine is on another host; use `warmcontainer generate compose`"


def _check_chosen(project: "Project", say: Reporter) -> None:
    """Warn of each `--warm-service` that names no service."""
    if others := set(project.line.chosen_services) - set(project.services):
        from warmcontainer.config.settings import nearest

        with contextlib.suppress(InputError):
            known = project.line.ask("--profile=*", "config", "--services").answer().split()
            for name in sorted(others - set(known)):
                say.warn(f"there is no service {name!r}; did you mean {nearest(name, known)!r}?")


def _starts(project: "Project", name: str, kept: "Kept | None") -> bool:
    """Return whether a container of the service may start with our caches."""
    if kept is None:
        return True
    is_scaled = project.line.subcommand == "scale" or project.line.values("--scale")
    return bool(kept.additions) and bool(is_scaled or kept.running < project.replicas_of(name))


def _is_pipe(path: str) -> bool:
    return os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)
