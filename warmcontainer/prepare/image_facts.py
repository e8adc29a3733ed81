"""Find out what a plan needs to know of an image, once, and of the user's mounts."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from warmcontainer.errors import EngineError, StoreError
from warmcontainer.planner.container import Container
from warmcontainer.planner.facts import DRIVER_ENTRIES, Account, Facts, Image, find_account
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kinds import CUDA, KINDS, Kind
from warmcontainer.planner.places import default_place, paths_to_probe
from warmcontainer.prepare.setup import Setup

if TYPE_CHECKING:
    from warmcontainer.engine.image_files import ImageFiles

_BAKED_LABEL, _BAKED_BY = "io.warmcontainer.baked", "warmcontainer bake"


def look_inside(setup: Setup, facts: Facts, wanted: Sequence[Kind]) -> Facts:
    """Add the account, and where the plan's paths lead and what they hold."""
    key = f"within-{digest([facts.image.id, facts.user])}"
    known: dict[str, list[str]] = {}
    with contextlib.suppress(TypeError, KeyError, ValueError):
        memo = setup.store.recall(key)
        facts = facts._replace(account=Account(*memo["account"]), outdated_bakes=[*memo["bakes"]])
        facts = facts._replace(python=memo["python"])
        known = dict(memo["paths"])
        return _with_paths(facts, wanted, known)
    from warmcontainer.scan import shipped

    with _probe(setup, facts.image.id) as files:
        passwd = "" if facts.user in ("0", "root") else shipped.passwd(files)
        facts = facts._replace(account=find_account(facts.user, passwd))
        facts = facts._replace(python=shipped.python(files, facts.image.env))
        for path, whole in paths_to_probe(facts, wanted).items():
            known[f"{path}:{whole}"] = shipped.survey(files, path, whole)
    bakes = _outdated_bakes(setup, facts.image)
    memo = {"account": list(facts.account), "paths": known, "bakes": bakes, "python": facts.python}
    setup.store.remember(key, memo)
    return _with_paths(facts._replace(outdated_bakes=bakes), wanted, known)


def python_of(setup: Setup, image: Image) -> str:
    """`Facts.python`, or nothing if the engine lacks the image."""
    return look_inside(setup, Facts(Container(""), image), ()).python if image.id else ""


def _with_paths(facts: Facts, wanted: Sequence[Kind], known: dict[str, list[str]]) -> Facts:
    """Raises KeyError if a path is still to be looked at."""
    found = {p: known[f"{p}:{whole}"] for p, whole in paths_to_probe(facts, wanted).items()}
    return facts._replace(
        real_paths={path: real for path, (real, _) in found.items() if real != path},
        shipped={path: holds for path, (_, holds) in found.items() if holds},
    )


def _outdated_bakes(setup: Setup, image: Image) -> list[str]:
    """A bake is as it was only while no other step lies on top of it."""
    if _BAKED_LABEL not in image.labels:
        return []
    intact = len(list(itertools.takewhile(_BAKED_BY.__eq__, setup.engine.history(image.id))))
    try:
        bakes = json.loads(image.labels[_BAKED_LABEL])["bakes"]
        return [str(kind) for bake in bakes[: -intact or None] for kind in bake["kinds"]]
    except (ValueError, TypeError, KeyError):
        return [kind.name for kind in KINDS]


def places_on_host(facts: Facts, wanted: Sequence[Kind]) -> dict[str, str]:
    """The host's path of each default place that lies in a mount. Empty for one in a volume."""
    found = {}
    for place in filter(None, (default_place(kind, facts) for kind in wanted)):
        if (mount := facts.mount_over(place)) and mount.source:
            below = facts.real(place).removeprefix(mount.target)
            found[place] = mount.source + below if mount.source.startswith(("/", ".")) else ""
    return found


def may_be_filled(host_path: str) -> bool:
    try:
        return not host_path or bool(os.listdir(host_path))
    except OSError as error:
        return isinstance(error, PermissionError)


def with_scan(setup: Setup, facts: Facts, scans: bool) -> Facts:
    match setup.store.recall(f"scanned-{facts.image.build}"):
        case [dict(frameworks), str(old_math), str(plugin)]:
            versions = {name: str(version) for name, version in frameworks.items()}
            return facts._replace(frameworks=versions, old_math=old_math, server_plugin=plugin)
    if not scans:
        return facts
    from warmcontainer.scan.image_scan import scan_image

    found = scan_image(setup.engine, setup.store, facts.image.id)
    return facts._replace(
        frameworks=found.frameworks, old_math=found.old_math, server_plugin=found.server_plugin
    )


def without_image(facts: Facts, is_file: bool) -> Facts:
    """What to assume of an image that cannot be looked into."""
    account = find_account(facts.user, "")
    if not account.uid.isdigit():
        account = Account(facts.user, facts.user, f"/home/{facts.user}")
    facts = facts._replace(account=account)
    # Driver entries that it may have at the default place are then copied, not left behind.
    guess = is_file and not facts.decides(CUDA.variable)
    return facts._replace(shipped={default_place(CUDA, facts): DRIVER_ENTRIES} if guess else {})


@contextlib.contextmanager
def _probe(setup: Setup, image_id: str) -> Iterator["ImageFiles"]:
    """The container that this creates also shows that the engine can reach the store.

    A snap's confinement or NFS root squashing may hide it, and the real start would then fail.
    """
    from warmcontainer.engine.image_files import files_of

    store, engine, _ = setup
    mount = {"Type": "bind", "Source": store.memos_path, "Target": "/.warmcontainer"}
    mounts = [mount] if engine.info(store).local and not store.read_only else []
    try:
        with files_of(engine, store, image_id, {"Mounts": mounts}) as files:
            yield files
    except EngineError as error:
        if store.memos_path not in error.problem:
            raise
        raise StoreError(
            f"the container engine cannot reach the store at {store.root}",
            fix="set WARMCONTAINER_HOME to a local folder that it can mount",
        ) from error
