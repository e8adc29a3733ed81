"""`generate compose`, `dockerfile` and `k8s`."""

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from warmcontainer.arguments.run_args import Flag
from warmcontainer.cli.docker_style import (
    AfterRestore,
    BeforeSnapshot,
    Ready,
    Requests,
    Timeout,
    WarmEnable,
)
from warmcontainer.cli.messages import say
from warmcontainer.errors import UsageError
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.profiles import NAMES

if TYPE_CHECKING:
    from warmcontainer.generate.common import Options

app = typer.Typer(help="Write deployment files that keep the caches.", no_args_is_help=True)

Image = Annotated[
    str, typer.Argument(metavar="IMAGE", help="Write it for this image.", show_default=False)
]
Framework = Annotated[
    str,
    typer.Option(metavar="NAME", help=f"Use this profile and not the image's: {', '.join(NAMES)}."),
]
CacheImage = Annotated[
    str, typer.Option(metavar="IMAGE", help="Start from this image made by `cache push`.")
]
ToolsImage = Annotated[
    str, typer.Option(metavar="IMAGE", help="Take a shell from this static BusyBox image.")
]
Command = Annotated[str, typer.Option("--command", metavar="COMMAND", help="Run this in IMAGE.")]
TemplateFolder = Annotated[
    str | None, typer.Option(metavar="DIR", help="Prefer this folder's templates to ours.")
]
Output = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to stdout.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")]


@app.command()
def compose(
    image: Image = "",
    sources: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="FILE", help="Write an override for this file. Repeatable."),
    ] = None,
    service: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Cover this service, or give IMAGE's service this name."),
    ] = None,
    warm_up: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Run this first. `auto` is the built-in workload."),
    ] = None,
    command: Command = "",
    user: Annotated[
        str, typer.Option("--user", metavar="USER", help="Run IMAGE as this user.")
    ] = "",
    snapshot: Annotated[
        bool, typer.Option("--snapshot", help="Have the services resume this host's snapshots.")
    ] = False,
    warm_enable: WarmEnable = None,
    framework: Framework = "",
    cache_image: CacheImage = "",
    tools_image: ToolsImage = "",
    templates: TemplateFolder = None,
    output: Output = None,
    force: Force = False,
) -> None:
    """Write a compose file for IMAGE, or an override for the GPU services of an existing one."""
    from warmcontainer.generate import compose_file
    from warmcontainer.generate.common import write_output
    from warmcontainer.generate.compose_project import ProjectFiles
    from warmcontainer.snapshot_commands.generated_compose import Resuming

    source, *overrides = sources or [""]
    _check_source(image, source, {"--command": command, "--user": user})
    options = _options(framework, cache_image, tools_image, templates, warm_enable)
    if "-" in (source, *overrides):
        raise UsageError("an override refers to its compose file", fix="give --from a path")
    if source:
        project = ProjectFiles(source, *overrides)
        resuming = Resuming(project.given_paths, options.flags, options.say)
        prepare = resuming.prepare if snapshot else None
        text = compose_file.override(project, service or (), warm_up, options, prepare)
        resuming.admit(text)
        write_output(text, output, force, project.given_paths, only_generated=True)
        return
    if snapshot:
        fix = "write the file without it, run `compose snapshot SERVICE`, and then use --from"
        raise UsageError("--snapshot needs a service whose snapshot has been taken", fix=fix)
    name, *others = service or ["app"]
    if others:
        raise UsageError("IMAGE makes one service", fix="give --service once")
    text = compose_file.whole_file(image, name, user, command, warm_up, options)
    write_output(text, output, force)


@app.command()
def dockerfile(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="Start from this image.")],
    snippet: Annotated[
        bool, typer.Option("--snippet", help="Print only the lines to add to your Dockerfile.")
    ] = False,
    warm_enable: WarmEnable = None,
    framework: Framework = "",
    cache_image: CacheImage = "",
    tools_image: ToolsImage = "",
    templates: TemplateFolder = None,
    output: Output = None,
    force: Force = False,
) -> None:
    """Write a Dockerfile that adds the cache settings to IMAGE, and copies in a cache."""
    from warmcontainer.generate import docker_file
    from warmcontainer.generate.common import write_output

    options = _options(framework, cache_image, tools_image, templates, warm_enable)
    write_output(docker_file.dockerfile(image, snippet, options), output, force)


@app.command()
def k8s(
    image: Image = "",
    source: Annotated[
        str, typer.Option("--from", metavar="FILE", help="Add to this manifest; - for stdin.")
    ] = "",
    container: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Cover this container, not those that ask for a GPU."),
    ] = None,
    restricted: Annotated[
        bool,
        typer.Option("--restricted", help="Use no hostPath and no root. The cache is the pod's."),
    ] = False,
    daemonset: Annotated[
        bool, typer.Option("--daemonset", help="Write a DaemonSet that seeds GPU nodes for IMAGE.")
    ] = False,
    snapshot: Annotated[
        bool, typer.Option("--snapshot", help="Have the pods resume. Adds a Job and the agent.")
    ] = False,
    agent_image: Annotated[
        str, typer.Option(metavar="IMAGE", help="For --snapshot: what `agent image` has built.")
    ] = "",
    ready: Ready = None,
    request: Requests = None,
    before_snapshot: BeforeSnapshot = None,
    after_restore: AfterRestore = None,
    timeout: Timeout = None,
    command: Command = "",
    user: Annotated[str, typer.Option(metavar="UID", help="Run IMAGE as this user.")] = "",
    warm_enable: WarmEnable = None,
    framework: Framework = "",
    cache_image: Annotated[
        list[str] | None,
        typer.Option(metavar="IMAGE", help="Start from this image of `cache push`. Repeatable."),
    ] = None,
    tools_image: ToolsImage = "",
    templates: TemplateFolder = None,
    output: Output = None,
    force: Force = False,
) -> None:
    """Write a Deployment for IMAGE, or add caches to the GPU containers of a manifest."""
    from warmcontainer.generate import k8s_manifest
    from warmcontainer.generate.common import write_output

    _check_source(image, source, {"--command": command, "--user": user, "--daemonset": daemonset})
    if container and image:
        raise UsageError("--container chooses from a manifest", fix="use it with --from")
    if daemonset and (restricted or command):
        raise UsageError(
            "--daemonset only fills a folder on the node",
            fix="leave out --restricted and --command",
        )
    first, *others = cache_image or [""]
    options = _options(framework, first, tools_image, templates, warm_enable)
    given = {
        "--ready": [ready] if ready else None,
        "--request": request,
        "--before-snapshot": before_snapshot,
        "--after-restore": after_restore,
        "--timeout": [timeout] if timeout else None,
    }
    flags = [Flag(name, value) for name, values in given.items() for value in values or ()]
    if snapshot and (daemonset or not agent_image):
        fix = "leave out --daemonset, and name what `warmcontainer agent image NAME` has built"
        raise UsageError("--snapshot needs a workload and --agent-image", fix=fix)
    if not snapshot and (flags or agent_image):
        name = flags[0].name if flags else "--agent-image"
        raise UsageError(f"{name} is for a snapshot", fix="add --snapshot")
    options = options._replace(
        flags=(*options.flags, *flags),
        is_for_pods=True,
        more_cache_images=tuple(others),
        agent_image=agent_image,
    ).checked()
    if source:
        text = k8s_manifest.changed_manifest(source, container or (), restricted, options)
    else:
        text = k8s_manifest.manifest(image, user, command, daemonset, restricted, options)
    write_output(text, output, force, [source] if source != "-" else [])


def _check_source(image: str, source: str, only_for_image: dict[str, object]) -> None:
    """Raise UsageError unless exactly one of IMAGE and --from is given, with flags that suit it."""
    if bool(image) == bool(source):
        raise UsageError("exactly one of IMAGE and --from FILE is needed", fix="give one of them")
    for flag, value in only_for_image.items():
        if source and value:
            raise UsageError(f"{flag} does not go with --from", fix="use it with IMAGE")


def _options(
    framework: str, cache_image: str, tools_image: str, folder: str | None, enable: list[str] | None
) -> "Options":
    """Check the options that every `generate` command has."""
    from warmcontainer.generate.common import Options
    from warmcontainer.text.templates import Templates

    say_once = Reporter(functools.cache(say))
    flags = tuple(Flag("--warm-enable", kind) for kind in enable or ())
    return Options(
        framework, cache_image, tools_image, Templates(folder), say_once, flags
    ).checked()
