"""Plan and prepare the caches of a project's services."""

import contextlib
import functools
import os
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.engine.env_files import read_env_files
from warmcontainer.errors import EngineError, WorkloadFailed, in_words
from warmcontainer.launch.before_start import ready_to_start
from warmcontainer.launch.compose.existing import Additions
from warmcontainer.launch.compose.line import ComposeLine
from warmcontainer.launch.compose.project import Project
from warmcontainer.planner import container as containers
from warmcontainer.planner.container import Container
from warmcontainer.planner.records import Purpose
from warmcontainer.prepare import privacy
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.plan_container import plan_container
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import trace
from warmcontainer.text.quoting import for_compose
from warmcontainer.text.reporter import Reporter

# Each takes several descriptors. A hold only keeps `cache prune` away until a container runs.
_MAX_HELD_CACHES = 64
_RUN_FLAGS = {
    **dict.fromkeys(("-e", "--env"), "--env"),
    **dict.fromkeys(("-u", "--user"), "--user"),
    **dict.fromkeys(("-v", "--volume", "--volumes"), "--volume"),
    **dict.fromkeys(("-w", "--workdir"), "--workdir"),
    "--env-from-file": "--env-file",
}


def additions_for(
    project: Project,
    names: Collection[str],
    new: Collection[str],
    held: contextlib.ExitStack,
    say: Reporter,
) -> dict[str, Additions]:
    """Prepare the services' caches, and return what the override says of each.

    Those in `new` get new containers, and so may be restored from a snapshot.
    A service whose caches cannot be set up is left out, with a warning.
    """
    warn = functools.cache(say.warn)
    groups: dict[str, dict[str, Planned]] = {}
    for name, planned in _plans(project, names, Reporter(say, warn)).items():
        key = repr([planned.facts.image.id, planned.plan])
        groups.setdefault(key, {})[name] = planned
    found: dict[str, Additions] = {}
    accompanied: set[str] = set()
    for number, group in enumerate(groups.values()):
        try:
            with contextlib.ExitStack() as brief:
                stack = held if number < _MAX_HELD_CACHES else brief
                ready = _prepare(project.line, group, stack, accompanied, Reporter(say, warn))
            found |= {
                name: _service_additions(
                    project, name, _with_plan(group[name], ready), name in new, say
                )
                for name in group
            }
        except Exception as error:
            trace.failure(error)
            warn(f"running without caches: {in_words(error)}")
    return found


def _plans(project: Project, names: Collection[str], say: Reporter) -> dict[str, Planned]:
    """Plan each service. One that cannot be planned is left out, with a warning."""
    line = project.line
    enabled = [flag for flag in line.own if flag.name == "--warm-enable"]
    setup_for = functools.cache(lambda reference: Setup.load(reference, enabled).open())
    plans = {}
    for name in names:
        try:
            container = project.container_of(name)
            if line.subcommand == "run" and name in line.named_services:
                container = _with_run_flags(container, line)
            setup, image = setup_for(container.image), project.image_of(name)
            if image is None:
                raise EngineError(f"the engine has no image {container.image}", fix="pull it")
            is_watched = bool(project.services[name].get("develop"))
            purpose = Purpose(outlives_build=is_watched)
            plans[name] = plan_container(setup, container, image, purpose, scans=False)
        except Exception as error:
            trace.failure(error)
            say.warn(f"running without caches: {in_words(error)}")
    return plans


def _prepare(
    line: ComposeLine,
    group: Mapping[str, Planned],
    held: contextlib.ExitStack,
    accompanied: set[str],
    say: Reporter,
) -> Planned:
    """Prepare once for services that have the same plan."""
    # Privacy is recorded for each service, but mounts through links need only be made for one.
    first = max(group.values(), key=lambda planned: planned.mounts_through_links)
    names = list(group)
    title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
    is_quiet = first.setup.settings.quiet
    preparing = ready_to_start(
        first,
        _refuse_warm_up,
        Reporter(lambda text: None if is_quiet else say(f"{title}: {text}"), say.warn),
        detached=line.is_on("-d", "--detach", "--wait") or line.subcommand in ("create", "scale"),
        later=True,
        has_companion=first.plan.name in accompanied,
    )
    ready = held.enter_context(preparing)
    ready.do_tasks(starts=len(group))
    for fd in ready.lock_fds:
        os.set_inheritable(fd, True)  # Compose goes on holding them.
    planned = ready.planned
    accompanied.add(first.plan.name)
    for other in group.values():
        for fd in privacy.record_secrets(_with_plan(other, planned)):
            os.close(fd)
    return planned


def _refuse_warm_up(_planned: Planned, _warm_up: WarmUp) -> None:
    raise WorkloadFailed("is left to `warmcontainer warm`")


def _with_plan(planned: Planned, prepared: Planned) -> Planned:
    """Return one service's record with the plan that its group was prepared for."""
    return planned._replace(plan=prepared.plan)


def _service_additions(
    project: Project, name: str, planned: Planned, is_new: bool, say: Reporter
) -> Additions:
    """Return what the override says of a service: its caches, and its snapshot if it gets one."""
    if not (planned.setup.settings.snapshot and is_new and project.line.subcommand == "up"):
        return _additions(planned, [])
    from warmcontainer.launch.compose import snapshots

    named = Reporter(lambda text: say(f"{name}: {text}"), lambda text: say.warn(f"{name}: {text}"))
    keys, mounts = snapshots.additions(project, name, planned, named)
    return _additions(planned, mounts) | keys


def _additions(planned: Planned, more_mounts: list[Mount]) -> Additions:
    """Return the plan as a service's `environment`, `volumes` and `tmpfs`."""
    mounts = [*planned.mounts(), *more_mounts]
    return {
        "labels": planned.labels(),
        "environment": {k: for_compose(v) for k, v in planned.plan.environment.items()},
        "volumes": [_volume(mount, planned.info.selinux) for mount in mounts if mount.source],
        "tmpfs": [for_compose(mount.tmpfs) for mount in mounts if not mount.source],
    }


def _volume(mount: Mount, selinux: bool) -> dict[str, Any]:
    """Return a mount in Compose's long form."""
    if not mount.source.startswith("/"):
        return {"type": "volume", "source": mount.source, "target": mount.target, "read_only": True}
    # With `create_host_path`, Compose uses the syntax of `-v`, which cannot say a colon.
    bind: dict[str, Any] = {"create_host_path": ":" not in mount.source + mount.target}
    return {
        "type": "bind",
        "source": for_compose(mount.source),
        "target": for_compose(mount.target),
        "read_only": mount.read_only,
        "bind": bind | {"selinux": "z"} if selinux and bind["create_host_path"] else bind,
    }


def _with_run_flags(service: Container, line: ComposeLine) -> Container:
    """Return the service's container as the flags of `compose run` change it."""
    flags = [Flag(_RUN_FLAGS[name], value) for name, value in line.flags if name in _RUN_FLAGS]
    args = RunArgs((), tuple(flags), tuple(line.operands), ())
    given = containers.from_args(args, read_env_files(args), os.environ)
    entrypoint = line.values("--entrypoint")
    has_stdin = not line.is_on("-d", "--detach") and not _is_null(0)
    return service._replace(
        user=given.user or service.user,
        env={**service.env, **given.env},
        mounts=service.mounts + given.mounts,
        workdir=given.workdir or service.workdir,
        entrypoint=tuple(shlex.split(entrypoint[-1])) if entrypoint else service.entrypoint,
        command=given.command or service.command,
        interactive=has_stdin,
        is_removed_at_exit=line.is_on("--rm"),
    )


def _is_null(fd: int) -> bool:
    """Return whether the descriptor is /dev/null, or closed."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(os.devnull))
    except OSError:
        return True
