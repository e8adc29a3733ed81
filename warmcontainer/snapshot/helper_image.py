"""The helper's image. A snapshot names it by its content, and holds a copy of it.

So a snapshot is always restored by the CRIU that dumped it, also after `docker image prune`.
"""

import os
import re
import shutil
import subprocess

from warmcontainer.errors import EngineError
from warmcontainer.helper import format
from warmcontainer.helper.stored import Snapshot
from warmcontainer.planner.facts import Image
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.setup import Setup
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates

_REPOSITORY = "warmcontainer-helper"
_BASE = "debian:sid-20261020"
_BASE_DIGESTS = {
    "x86_64": "759a2f9fcbbedb35d62b521d6b50bc3df55afc4e71e07637945b430b39b15923",
    "aarch64": "af5474b3a8f1035f011b7a0c6a1bdc433009b664624fd3221933206ab66db164",
}
_OFFLINE_FIX = "with no network, load one and name it in the `snapshot_image` setting"


def for_a_new_snapshot(setup: Setup, say: Reporter) -> str:
    """Return the image's name by content. Ours is built on first use, and a named one is pulled."""
    name = setup.settings.snapshot_image
    if name:
        image = setup.engine.image(name) or _fetch(
            setup, say, "pulling", name, ["pull", "--", name]
        )
    else:
        if not (base_digest := _BASE_DIGESTS.get(os.uname().machine)):
            raise EngineError(f"we have no helper image for {os.uname().machine}", fix=_OFFLINE_FIX)
        base, recipe = f"{_BASE}@sha256:{base_digest}", Templates().read("Dockerfile.snapshot")
        name = f"warmcontainer-snapshot:{digest([base, recipe])[:8]}"
        words = ["build", f"--tag={name}", f"--build-arg=BASE={base}", "-"]
        image = setup.engine.image(name) or _fetch(setup, say, "building", name, words, recipe)
    return _tagged(setup, image)


def keep_copy(setup: Setup, snapshot: Snapshot) -> None:
    """Save the image in a new snapshot."""
    if image := setup.engine.image(snapshot.record.helper_image):
        path = os.path.join(snapshot.path, format.HELPER_IMAGE)
        with (
            setup.engine.save_image(image) as reply,
            open(path, "wb", opener=format.open_private) as file,
        ):
            shutil.copyfileobj(reply.body, file)


def is_lost(setup: Setup, snapshot: Snapshot) -> bool:
    """Return whether neither the snapshot nor the engine has the image."""
    record = snapshot.record
    return format.HELPER_IMAGE not in record.files and not setup.engine.image(record.helper_image)


def load_if_missing(setup: Setup, snapshot: Snapshot, say: Reporter) -> None:
    """Make sure that the engine has this very image. The snapshot must have been checked."""
    name = snapshot.record.helper_image
    image = setup.engine.image(name)
    # A snapshot of version 1 names it by any tag.
    if image and (_name_of(image) == name or not name.startswith(f"{_REPOSITORY}:")):
        return
    say("loading the snapshot's helper image")
    with open(os.path.join(snapshot.path, format.HELPER_IMAGE), "rb") as file:
        command = setup.engine.endpoint.command("load", "--quiet")
        said = subprocess.run(command, stdin=file, capture_output=True, text=True).stdout
    loaded = [
        *filter(None, map(setup.engine.image, re.findall(r"(?m)^Loaded image.*?: (\S+)", said)))
    ]
    if not any(_tagged(setup, each) == name for each in loaded):
        raise EngineError(
            "the snapshot's helper image could not be loaded", fix="take the snapshot again"
        )


def _name_of(image: Image) -> str:
    return f"{_REPOSITORY}:{image.build[:16]}"


def _tagged(setup: Setup, image: Image) -> str:
    setup.engine.tag_image(image.id, *_name_of(image).split(":"))
    return _name_of(image)


def _fetch(
    setup: Setup, say: Reporter, verb: str, name: str, words: list[str], text: str = ""
) -> Image:
    say(f"{verb} the helper image {name}, once")
    subprocess.run(setup.engine.endpoint.command(*words), input=text.encode(), stdout=2)
    if image := setup.engine.image(name):
        return image
    raise EngineError(f"the helper image {name} could not be had", fix=_OFFLINE_FIX)
