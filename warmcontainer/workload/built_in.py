"""The workload for `--warm-up auto`."""

from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.cuda.library_choice import DEFAULT_PATH
from warmcontainer.engine.image_files import files_of
from warmcontainer.planner.container import clean_path, covering
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup
from warmcontainer.text.templates import Templates
from warmcontainer.workload import profiles


def built_in(planned: Planned, framework: str = "") -> WarmUp | None:
    """Return the built-in warm-up of the image's framework, or None if none can run."""
    profile = profiles.choose(planned.facts.frameworks, framework)
    return profiles.workload(profile, programs_in(planned.setup, planned.facts), Templates().read)


def programs_in(setup: Setup, facts: Facts) -> list[str] | None:
    """Return which of `profiles.PROGRAMS` the container can start, or None if the image cannot
    tell.
    """
    search_path = facts.env.get("PATH", DEFAULT_PATH)
    folders = [clean_path(folder, facts.workdir) for folder in search_path.split(":")]
    # The NVIDIA runtime's own folders are on the PATH of every CUDA image, and hold no interpreter.
    mounted = (covering(f, facts.container.mounts) for f in folders if "nvidia" not in f)
    if not facts.image.id or any(mounted):
        return None
    key = f"programs-{digest([facts.image.id, folders, profiles.PROGRAMS])}"
    found = setup.store.recall(key)
    if not isinstance(found, list):
        with files_of(setup.engine, setup.store, facts.image.id) as files:
            found = [
                name
                for name in profiles.PROGRAMS
                if any(files.exists(clean_path(name, folder)) for folder in folders)
            ]
        setup.store.remember(key, found)
    return found
