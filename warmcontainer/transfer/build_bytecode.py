"""Find which entries of the bytecode cache belong to the files of one build."""

import contextlib

from warmcontainer.errors import EngineError
from warmcontainer.planner.container import Container
from warmcontainer.planner.facts import Image
from warmcontainer.planner.kinds import BYTECODE
from warmcontainer.prepare.image_facts import contents_of
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.bytecode_part import BuildView
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system.small_files import read_json
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.bytecode import BytecodeCache, warning_of_failure


def bytecode_names(setup: Setup, cache: CacheFolder, reference: str, say: Reporter) -> set[str]:
    """Return the entries that may leave with an image. Call it with the cache held."""
    parts = [part for part in cache.parts().values() if part and part.kind == BYTECODE.name]
    if not parts:
        return set()
    image = _image(setup, cache, reference)
    if not image.build and any(map(cache.is_filled, parts)):
        say(f"kept on this host: the bytecode, since {reference} names no build; add its tag")
    if image.id:
        contents = contents_of(setup, Container(""), image, ())
        fitting = [part for part in parts if part.field("tag") in ("", contents.python)]
        for part in fitting if contents.interpreter else ():
            target = BytecodeCache(setup, cache, part, image.id, image.build, contents.interpreter)
            with warning_of_failure(say):
                _bring_up_to_date(target)
    views = (BuildView(cache.part_path(part), image.build) for part in parts)
    return {name for view in views for name in view.names()}


def _bring_up_to_date(target: BytecodeCache) -> None:
    """Match the build's files, and compile those that a container of any build is waiting for."""
    target.view.prepare()
    target.match()
    missed = [path for view in target.view.of_every_build() for path in view.waiting_paths()]
    target.fill_paths(missed, target.tried())


def _image(setup: Setup, cache: CacheFolder, reference: str) -> Image:
    """Return the engine's image, or else only the build that last ran under this name."""
    with contextlib.suppress(EngineError):
        if image := setup.engine.image(reference):
            return image
    match read_json(cache.image_record_path(reference)):
        case {"build": str(build)}:
            return Image(build=build)
    return Image()
