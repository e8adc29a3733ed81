"""`generate dockerfile`: a stage that gathers the caches, and the lines that take them in."""

import posixpath

from warmcontainer.generate import deployment
from warmcontainer.generate.common import Options, target_for_image
from warmcontainer.generate.deployment import TOOLS_IMAGE, WORKPLACE, Deployment, Folder
from warmcontainer.planner import kinds, safety
from warmcontainer.planner.container import Container, is_within
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kind import ROOT
from warmcontainer.text import quoting
from warmcontainer.workload.profiles import SHELL

_SEED = "/warmcontainer-seed"
_FILTERS = {
    "word": quoting.dockerfile_word,
    "path": quoting.dockerfile_path,
    "argument": quoting.dockerfile_argument,
}


def dockerfile(image: str, snippet: bool, options: Options) -> str:
    """Return a Dockerfile that adds the caches to the image, or only its new lines."""
    # Whatever is built from this file may add to the image, so it never counts as pinned.
    target = target_for_image(Container(image), options, rebuilt=True)
    planned = target.deployment
    # The entries of a cache image work only at their own path, which the user may insist on.
    if not (options.cache_image and kinds.TRITON.name in target.setup.settings.enabled_kinds):
        planned = _with_triton_per_python(planned, target.seen)
    if options.cache_image and planned != target.deployment:
        options.say(
            "note: Triton gets a folder for each Python, and so starts without the cache image's "
            "entries; if no other Python shares this image's volume, add --warm-enable triton"
        )
    tools_image = tools_image = options.tools_image or ("" if target.has_shell else TOOLS_IMAGE)

    # COPY keeps the mode of every folder but the one it is given, so that one is the parent.
    parents: dict[str, str] = {}
    places = {}
    for slot in planned.plan.slots:
        ours = is_within(slot.path, ROOT)
        parent = ROOT if ours else posixpath.dirname(slot.path)
        top = parents.setdefault(parent, "caches" if ours else f"own-{slot.kind.name}")
        places[planned.place_of(slot)] = f"{top}/{posixpath.relpath(slot.path, parent)}"

    # What the image has at a cache's own path stays in its layer, and is not copied again.
    paths = {slot.path for slot in planned.plan.slots}
    seeds = deployment.cache_image_folders(planned, _SEED) if options.cache_image else []
    seeds += [folder for folder in deployment.own_folders(planned) if folder.source not in paths]
    seeded = {folder.target for folder in seeds}
    empty = [Folder(s.kind.name, "", planned.place_of(s)) for s in planned.plan.slots]
    folders = seeds + [folder for folder in empty if folder.target not in seeded]
    return options.templates.render(
        "Dockerfile.snippet.j2" if snippet else "Dockerfile.j2",
        planned.profile.name,
        _FILTERS,
        framework=planned.profile.title,
        image=image,
        stage_image=tools_image or image,
        seeds=[(options.cache_image, ROOT, _SEED)] if options.cache_image else [],
        command=[SHELL, "-c", options.templates.read("prepare.sh"), "prepare"],
        folders=[folder._replace(target=places[folder.target]) for folder in folders],
        copies={f"{WORKPLACE}/{top}": parent for parent, top in parents.items()},
        environment=planned.plan.environment,
    )


def _with_triton_per_python(planned: Deployment, seen: Facts) -> Deployment:
    """Give Triton a folder for this Python.

    Older Tritons hand one Python's helpers to another, and images may share one volume.
    """
    variable, environment = kinds.TRITON.variable, planned.plan.environment
    if variable not in environment or not safety.may_mix_triton_helpers(seen):
        return planned
    python = seen.python or f"python-{digest(seen.container.image)[:8]}"
    environment = {**environment, variable: f"{environment[variable]}/{python}"}
    return planned._replace(plan=planned.plan._replace(environment=environment))
