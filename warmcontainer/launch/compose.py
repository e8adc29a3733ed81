"""`warmcontainer compose`: add the caches in one more file, then become `docker compose`."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from warmcontainer import __version__
from warmcontainer.config.settings import nearest
from warmcontainer.engine import endpoint
from warmcontainer.errors import EngineError, UsageError, in_words
from warmcontainer.launch import compose_line
from warmcontainer.launch.before_start import ready_to_start
from warmcontainer.launch.compose_line import ComposeLine
from warmcontainer.planner import container as containers
from warmcontainer.planner import run_args
from warmcontainer.planner.container import Container, UserMount, clean_path
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.plan_container import Planned, plan_container
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import processes
from warmcontainer.text.quoting import for_compose
from warmcontainer.text.reporter import Reporter

_RUN_SWITCHES = (
    "-T --no-TTY --no-tty --no-deps --build --service-ports --use-aliases --remove-orphans"
)
_RUN_FLAGS = dict.fromkeys([*_RUN_SWITCHES.split(), "--quiet-pull", "--quiet-build"], False)


def compose(words: Sequence[str], cli_options: Sequence[str], say: Reporter) -> NoReturn:
    if not (cli := endpoint.find_cli()):
        raise EngineError("`compose` needs the docker CLI", fix="install it, with Compose")
    line, added = compose_line.parse([*cli, *cli_options, "compose"], words), []
    starts = line.rest[:1] in (["up"], ["run"], ["create"])
    with contextlib.ExitStack() as held:
        if starts and "--dry-run" not in words and line.rest[1:2] != ["--help"]:
            try:
                added = _file_flags(line, held, say)
            except Exception as error:
                say.warn(f"running without caches: {in_words(error)}")
                held.close()
        processes.become(line.words(added))


def _file_flags(line: ComposeLine, held: contextlib.ExitStack, say: Reporter) -> list[str]:
    if not all(map(os.path.isfile, line.values("-f", "--file", "--env-file"))):
        raise UsageError("the project is not in files that can be read twice", fix="save it in one")
    known = line.project(every_profile=True)["services"]
    for name in sorted(set(line.chosen) - set(known)):
        raise UsageError(
            f"there is no service {name!r}", fix=f"did you mean {nearest(name, known)!r}?"
        )
    one_off = (
        run_args.parse(line.rest[1:], {}, lambda: _RUN_FLAGS) if line.rest[0] == "run" else None
    )
    named = [one_off.image] if one_off else [word for word in line.rest[1:] if word in known]
    project, services = line.project(*named), {}
    for name, service in project["services"].items():
        container = _container_of(service, service.get("image") or f"{project['name']}-{name}")
        if one_off and name == one_off.image:
            container = _with_run_flags(container, containers.from_args(one_off, (), os.environ))
        if name in line.chosen if line.chosen else containers.service_wants_gpu(container):
            if "--watch" in line.rest or "-w" in line.rest:
                container = container._replace(interactive=True)
            services[name] = _additions(_ready(line, name, service, container, held, say))
    if not services:
        return []
    store, document = Setup.load().store, {"services": services}
    store.remember(key := f"compose-{digest(document)}", document)
    os.stat(store.memo_path(key))
    return [word for path in (*line.implied_files(), store.memo_path(key)) for word in ("-f", path)]


def _ready(
    line: ComposeLine,
    name: str,
    service: Mapping[str, Any],
    container: Container,
    held: contextlib.ExitStack,
    say: Reporter,
) -> Planned:
    """A cache belongs to a build, so what Compose would build or pull, it does first."""
    setup = Setup.load(container.image).open()
    said, policy = " ".join(line.rest).replace("=", " "), service.get("pull_policy")
    platform = service.get("platform") or os.environ.get("DOCKER_DEFAULT_PLATFORM", "")
    is_missing = setup.engine.image(container.image, platform) is None
    builds = "build" in service and "--no-build" not in line.rest
    step = "pull" * (policy == "always" or "--pull always" in said or is_missing)
    step = (
        "build" if builds and (is_missing or policy == "build" or "--build" in line.rest) else step
    )
    if step == "build" or (step and policy != "never" and "--pull never" not in said):
        command = [*line.program, *line.options, step, name]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2)
    if (image := setup.engine.image(container.image, platform)) is None:
        raise EngineError(f"the engine has no image {container.image}", fix="pull or build it")
    about = Reporter(
        lambda text: None if setup.settings.quiet else say(f"{name}: {text}"), say.warn
    )
    ready = ready_to_start(
        plan_container(setup, container, image, scans=False),
        lambda *_: "is left to `warmcontainer warm`",
        about,
        detached="-d" in line.rest or "--detach" in line.rest or line.rest[0] == "create",
        later=True,
    )
    return held.enter_context(ready).planned


def _additions(planned: Planned) -> dict[str, Any]:
    """A later scan may add variables. They wait for another change, or `up` would recreate."""
    store, _, settings = planned.setup
    sources, plan = planned.sources(), planned.plan
    wishes = [[kind.name for kind in settings.selected_kinds()], settings.strict, settings.enable]
    key = f"service-{digest([__version__, *planned.facts[:2], sources, wishes])}"
    if not isinstance(environment := store.recall(key), dict):
        store.remember(key, environment := dict(plan.environment))
    shape: dict[str, Any] = {"type": "bind", "bind": {"create_host_path": True}}
    shape["bind"] |= {"selinux": "z"} if planned.info.selinux else {}
    if not planned.info.local:
        raise UsageError(
            "the engine is on another host", fix="use `warmcontainer generate compose`"
        )
    volumes = [
        shape
        | {
            "source": for_compose(m.source),
            "target": for_compose(m.target),
            "read_only": m.read_only,
        }
        if m.source
        else {"type": "tmpfs", "target": for_compose(m.target), "tmpfs": {"mode": 0o1777}}
        for m in planned.mounts()
    ]
    return {"environment": {k: for_compose(v) for k, v in environment.items()}, "volumes": volumes}


def _container_of(service: Mapping[str, Any], image: str) -> Container:
    """`service` is in the one form that `compose config` prints, in which a `$` is doubled."""

    def text(value: object) -> str:
        return str(value or "").replace("$$", "$")

    mounts = [
        UserMount(clean_path(text(m["target"])), text(m.get("source")), bool(m.get("read_only")))
        for m in service.get("volumes", ())
    ]
    mounts += [UserMount(clean_path(spec.split(":")[0])) for spec in service.get("tmpfs", ())]
    # These are the user's files too, and may be code.
    mounts += [
        UserMount(clean_path(c.get("target") or c["source"]), "config")
        for c in service.get("configs", ())
    ]
    mounts += [UserMount("/volumes_from", name) for name in service.get("volumes_from", ())]
    reserved = service.get("deploy", {}).get("resources", {}).get("reservations")
    devices = [
        d if isinstance(d, str) else f"{d['source']}:{d.get('target')}"
        for d in service.get("devices", ())
    ]
    entrypoint = service.get("entrypoint")
    container = Container(
        image,
        text(service.get("user")),
        {k: None if v is None else text(v) for k, v in service.get("environment", {}).items()},
        tuple(mounts),
        text(service.get("working_dir")),
        None if entrypoint is None else tuple(map(text, entrypoint)),
        tuple(map(text, service.get("command") or ())),
        text(service.get("runtime")),
        interactive=bool(service.get("stdin_open")),
    )
    return containers.with_service_gpus(container, service.get("gpus"), reserved, devices)


def _with_run_flags(service: Container, flags: Container) -> Container:
    return service._replace(
        user=flags.user or service.user,
        env={**service.env, **flags.env},
        mounts=service.mounts + flags.mounts,
        workdir=flags.workdir or service.workdir,
        entrypoint=service.entrypoint if flags.entrypoint is None else flags.entrypoint,
        command=flags.command or service.command,
        interactive=os.isatty(0),
    )
