"""What an image has on the way to, and at, the place where a cache is to be added."""

import posixpath

from warmcontainer.binary.tar import FILE, FOLDER, Member
from warmcontainer.engine.image_files import ImageFiles
from warmcontainer.errors import InputError
from warmcontainer.planner.container import clean_path
from warmcontainer.transfer.layer_writer import Place

_MAX_LINKS = 40


def survey(files: ImageFiles, path: str) -> Place:
    """Links are resolved, because a layer would put a folder in their place."""
    real, steps, links = "/", path.split("/"), 0
    folders: dict[str, Member] = {}
    while steps:
        step = clean_path(steps.pop(0), real)
        if step == "/" or step in folders:
            real = step
        elif not files.exists(step):
            return Place(clean_path(posixpath.join(step, *steps)), folders)
        elif links < _MAX_LINKS and (target := files.link_target(step)):
            real, steps, links = "/", [*target.split("/"), *steps], links + 1
        else:
            with files.archive(step) as reader:
                member = next(iter(reader), Member(step))
            if member.kind != FOLDER:
                raise InputError(
                    f"the cache belongs at {path}, but {step} is not a folder in the image",
                    fix="remove it from the image, or point the cache's variable elsewhere",
                )
            real, folders[step] = step, member._replace(mode=member.mode & 0o7777)
    with files.archive(real) as reader:
        return Place(real, folders, {m.path.partition("/")[2]: m for m in reader if m.kind == FILE})
