"""What `generate compose`, `dockerfile` and `k8s` share: the facts, the plan and the output."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from warmcontainer.arguments.run_args import Flag
from warmcontainer.errors import EngineError, InputError, UsageError
from warmcontainer.generate import deployment, pod_seeds
from warmcontainer.generate.deployment import TOOLS_IMAGE, Deployment, Step
from warmcontainer.planner.container import Container
from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.planner.facts import Facts, Image
from warmcontainer.planner.records import Purpose, Use
from warmcontainer.precompile import in_container
from warmcontainer.prepare.plan_container import plan_file
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan.image_scan import scan_image
from warmcontainer.system.small_files import write_atomically
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates
from warmcontainer.transfer import cache_image
from warmcontainer.workload import profiles
from warmcontainer.workload.built_in import programs_in


class Options(NamedTuple):
    """The options that every `generate` command has."""

    framework: str
    cache_image: str
    tools_image: str
    templates: Templates
    say: Reporter
    flags: tuple[Flag, ...] = ()
    """Those that change settings."""
    is_for_pods: bool = False
    more_cache_images: tuple[str, ...] = ()
    """For pods: those that `cache push` printed beside the main one."""
    agent_image: str = ""
    """For pods that resume a snapshot."""

    @property
    def cache_images(self) -> tuple[str, ...]:
        return (self.cache_image, *self.more_cache_images)

    def checked(self) -> "Options":
        """Return these options. Raise UsageError for a wrong framework or image name."""
        if self.framework:
            profiles.named(self.framework)
        for name in filter(None, (self.tools_image, self.agent_image)):
            cache_image.parse_reference(name)
        for name in filter(None, (self.cache_image, *self.more_cache_images)):
            if not cache_image.parse_reference(name)[1]:
                raise UsageError(
                    f"--cache-image: {name} has no tag or digest",
                    fix="give the full name that `warmcontainer cache push` printed",
                )
        return self


class DeployedContainer(NamedTuple):
    """One container that a file is generated for."""

    setup: Setup
    deployment: Deployment
    seen: Facts
    """With the image as it is today, which the plan of a file may not rely on."""
    programs: list[str] | None
    """Which of `profiles.PROGRAMS` it has, or None if that is unknown."""
    has_shell: bool
    """Whether the image by itself has one. It is taken to, unless it was seen not to."""
    framework: str
    """The profile that the user named, if any."""

    @property
    def knows_framework(self) -> bool:
        return bool(self.seen.image.id or self.framework)

    def steps(self, options: Options, *, precompiles: bool = True) -> list[Step]:
        """Return the steps that run before this container."""
        needs_tools = options.cache_image or not self.has_shell
        tools_image = options.tools_image or (TOOLS_IMAGE if needs_tools else "")
        script = options.templates.read("prepare.sh")
        found = deployment.steps(self.deployment, script, tools_image, options.cache_image)
        if found and options.cache_image and options.is_for_pods:
            found = pod_seeds.with_seeds(
                found, self.setup, self.deployment, self.seen, options.cache_images, options.say
            )
        libraries = _to_precompile(self.setup, self.seen, self.framework) if precompiles else ()
        if not libraries:
            return found
        if not in_container.python_among(self.programs):
            image = self.seen.container.image
            options.say(f"note: {image}: no precompile step, as {in_container.NO_PYTHON}")
            return found
        script = options.templates.read("precompile.py")
        return found + deployment.precompile_step(
            self.deployment, script, libraries, bool(tools_image)
        )


def target_for_image(
    container: Container, options: Options, *, rebuilt: bool = False, shares_node: bool = False
) -> DeployedContainer:
    """Plan the container of the IMAGE argument. `rebuilt` is whether the file makes a new image."""
    cache_image.parse_reference(container.image)
    pinned = deployment.is_pinned(container.image) and not rebuilt
    return target_for(
        container,
        options,
        container.image,
        pinned,
        must_know=True,
        can_mount=not rebuilt,
        shares_node=shares_node,
    )


def target_for(
    container: Container,
    options: Options,
    reference: str,
    pinned: bool,
    *,
    must_know: bool = False,
    can_mount: bool = True,
    shares_node: bool = False,
) -> DeployedContainer:
    """Plan one container of a file, and print its notes.

    This looks into the image `reference` if the engine has it, and never pulls it.
    """
    setup = Setup.load(container.image, options.flags)
    image, problem = _find_image(setup, reference)
    if image is None:
        if must_know and not options.framework:
            raise EngineError(
                f"cannot tell the framework of {reference}: {problem}",
                fix=f"pull or build the image, or give --framework ({', '.join(profiles.NAMES)})",
            )
        options.say(
            f"note: {container.image} was not looked into ({problem}), so it is taken to have "
            f"{profiles.SHELL} and to set no cache variable of its own"
            + ("" if options.framework else "; --framework adds precompiling for an old stack")
        )
    framework = options.framework and profiles.named(options.framework).name
    facts, plan = plan_file(
        setup.open() if image else setup,
        container,
        image or Image(),
        Purpose(
            Use.FILE,
            pinned,
            framework,
            can_mount=can_mount,
            overlaps_builds=shares_node and not pinned,
            seeds_bytecode=options.is_for_pods and bool(options.cache_image),
        ),
        scans=not framework or pinned or not can_mount or (shares_node and framework == "pytorch"),
    )
    seen = facts._replace(image=image or Image())
    alone = programs_in(setup, seen._replace(container=Container(container.image)))
    for warning in (*setup.settings.warnings, *plan.warnings):
        options.say.warn(f"{container.image}: {warning}")
    for note in plan.notes(every=True):
        options.say(f"note: {container.image}: {note}")
    planned = Deployment(plan, facts, profiles.choose(facts.frameworks, framework))
    has_shell = alone is None or profiles.SHELL in alone
    programs = programs_in(setup, seen)
    return DeployedContainer(setup, planned, seen, programs, has_shell, framework)


def _to_precompile(setup: Setup, facts: Facts, framework: str) -> Sequence[str]:
    """Return the libraries that a precompile step should take, by path or pattern."""
    if not setup.settings.precompile or disabling_setting(facts.env):
        return ()
    if framework in ("tensorflow", "mxnet", "torch7", "cuda") and not facts.frameworks:
        return in_container.USUAL_LIBRARIES
    if not facts.image.id or (framework and not facts.frameworks):
        return ()
    return in_container.eager_libraries(
        scan_image(setup.engine, setup.store, facts.image.id), facts
    )


def env_of_image(reference: str) -> Mapping[str, str] | None:
    """Return an image's variables, or None if the engine lacks it."""
    image, _ = _find_image(Setup.load(reference), reference)
    return image.env if image else None


def _find_image(setup: Setup, reference: str) -> tuple[Image | None, str]:
    """Return the image, or else None and why."""
    try:
        cache_image.parse_reference(reference)
        # To the engine, a name such as `db` also means any image whose ID begins with that.
        if re.fullmatch("[0-9a-f]{1,11}", reference):
            reference += ":latest"
        return setup.engine.image(reference), "the engine does not have it"
    except (EngineError, UsageError) as error:
        return None, error.problem


def _is_generated(path: str) -> bool:
    """Return whether a file has our header, or is empty."""
    with open(path, "rb") as file:
        start = file.read(1024)
    return not start or b"Written by `warmcontainer generate" in start


def write_output(
    text: str,
    path: str | None,
    force: bool,
    inputs: Iterable[str] = (),
    *,
    only_generated: bool = False,
) -> None:
    """Write to `path` or to stdout, always as UTF-8. None of the `inputs` is ever replaced.

    With `only_generated`, nor is any other file of the user's, since an input may include it.
    """
    if path and os.path.isfile(path) and path != "-":
        is_input = any(os.path.isfile(given) and os.path.samefile(given, path) for given in inputs)
        if is_input or (only_generated and not _is_generated(path)):
            raise UsageError(
                f"{path} is one of your own files, and is never changed", fix="give -o another name"
            )
    if path and path != "-" and os.path.lexists(path) and not force:
        raise InputError(f"{path} exists already", fix="add --force to replace it")
    if path is None or path == "-":
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    elif os.path.isfile(path):
        # The old file stays whole if the disk is full.
        real_path, mode = os.path.realpath(path), os.stat(path).st_mode
        write_atomically(real_path, text.encode(), mode & 0o777)
    else:
        is_new = not os.path.lexists(path)
        try:
            with open(path, "xb" if is_new else "wb") as file:
                file.write(text.encode())
        except OSError as error:
            if is_new and not isinstance(error, FileExistsError):
                with contextlib.suppress(OSError):
                    os.unlink(path)
            raise
