"""Find out what a plan needs to know of an image, once, and of the user's mounts."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from warmcontainer.errors import EngineError, StoreError
from warmcontainer.planner import bake_label
from warmcontainer.planner.container import Container
from warmcontainer.planner.facts import Account, Facts, Image, Shipped, find_account
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kind import Kind
from warmcontainer.planner.kinds import CUDA, KINDS
from warmcontainer.planner.places import default_place, paths_to_probe
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import scan_summary
from warmcontainer.store.scan_summary import ScanSummary

if TYPE_CHECKING:
    from warmcontainer.engine.image_files import ImageFiles


class Contents(NamedTuple):
    """The `Facts` of the same names, which come from looking into an image."""

    account: Account
    python: str = ""
    outdated_bakes: Sequence[str] = ()
    real_paths: Mapping[str, str] = {}
    shipped: Mapping[str, Shipped] = {}
    interpreter: str = ""
    bytecode_hook: str = ""


class _Findings(NamedTuple):
    """The memo of all that has been looked up in one image, for one user."""

    account: list[str]
    python: str
    interpreter: str
    bytecode_hook: str
    outdated_bakes: list[str]
    paths: dict[str, list[str]]
    """By `_path_key`: where a path leads, and the value of its `Shipped`."""


def contents_of(
    setup: Setup, container: Container, image: Image, wanted: Sequence[Kind]
) -> Contents:
    """Look into the image, unless every path that the plan depends on is known already."""
    bare = Facts(container, image)
    key = f"within-{digest([image.id, bare.user])}"
    known = setup.store.recall_record(key, _Findings)
    if known and (contents := _from_findings(known, bare, wanted)):
        return contents
    from warmcontainer.scan import shipped

    paths = known.paths if known else {}
    with _probe(setup, image.id) as files:
        passwd = "" if bare.user in ("0", "root") else shipped.passwd(files)
        account = find_account(bare.user, passwd)
        python = shipped.python(files, image.env)
        interpreter, hook = shipped.place_for_hook(files, image.env)
        for path, whole in paths_to_probe(Facts(container, image, account=account), wanted).items():
            paths[_path_key(path, whole)] = shipped.survey(files, path, whole)
    known = _Findings(
        list(account), python, interpreter, hook, _outdated_bakes(setup, image), paths
    )
    setup.store.remember(key, known)
    contents = _from_findings(known, bare, wanted)
    assert contents
    return contents


def python_of(setup: Setup, image: Image) -> str:
    """Return `Facts.python`, or nothing if the engine lacks the image."""
    return contents_of(setup, Container(""), image, ()).python if image.id else ""


def _path_key(path: str, whole: bool) -> str:
    return f"{path}:{whole}"


def _from_findings(known: _Findings, bare: Facts, wanted: Sequence[Kind]) -> Contents | None:
    """Return None if a path is still to be looked at, or if the memo is damaged."""
    try:
        account = Account(*known.account)
        probed = paths_to_probe(Facts(bare.container, bare.image, account=account), wanted)
        found = {path: known.paths[_path_key(path, whole)] for path, whole in probed.items()}
        real_paths = {path: real for path, (real, _) in found.items() if real != path}
        shipped = {path: Shipped(holds) for path, (_, holds) in found.items() if holds}
    except (KeyError, TypeError, ValueError):
        return None
    return Contents(
        account,
        known.python,
        known.outdated_bakes,
        real_paths,
        shipped,
        known.interpreter,
        known.bytecode_hook,
    )


def _outdated_bakes(setup: Setup, image: Image) -> list[str]:
    """Return the kinds of the bakes that have another build step on top of them."""
    try:
        bakes = bake_label.read_label(image.labels)
    except ValueError:
        return [kind.name for kind in KINDS]
    for made_by in setup.engine.history(image.id) if bakes else ():
        if made_by != bake_label.MADE_BY:
            break
        bakes = bakes[:-1]
    return [kind for bake in bakes for kind in bake.kinds]


def places_on_host(facts: Facts, wanted: Sequence[Kind]) -> dict[str, str]:
    """Return the host's path of each default cache folder that lies in a mount of the user's.

    It is empty for one in a volume.
    """
    found = {}
    for place in filter(None, (default_place(kind, facts) for kind in wanted)):
        if (mount := facts.mount_over(place)) and mount.source:
            below = facts.real(place).removeprefix(mount.target)
            found[place] = mount.source + below if mount.source.startswith(("/", ".")) else ""
    return found


def may_be_filled(host_path: str) -> bool:
    """Return whether a host folder holds anything, or cannot be looked into."""
    try:
        return not host_path or bool(os.listdir(host_path))
    except OSError as error:
        return isinstance(error, PermissionError)


def scan_of(setup: Setup, image: Image, *, may_wait: bool) -> ScanSummary:
    """Return what the image's scan found. If it has none yet, `may_wait` lets this make one."""
    known = scan_summary.recall(setup.store, image.build)
    if known or not may_wait or not image.id:
        return known or ScanSummary()
    from warmcontainer.scan.image_scan import scan_image, summary_of

    return summary_of(scan_image(setup.engine, setup.store, image.id))


def assumed_contents(container: Container, is_file: bool) -> Contents:
    """Return what to assume of an image that cannot be looked into."""
    user = Facts(container).user
    account = find_account(user, "")
    if not account.uid.isdigit():
        account = Account(user, user, f"/home/{user}")
    if not is_file or CUDA.variable in container.env:
        return Contents(account)
    # Driver entries that it may have at the default place are then copied, not left behind.
    place = default_place(CUDA, Facts(container, account=account))
    return Contents(account, shipped={place: Shipped.DRIVER_ENTRIES})


@contextlib.contextmanager
def _probe(setup: Setup, image_id: str) -> Iterator["ImageFiles"]:
    """Open the image's files, and check on the way that the engine can mount the store.

    A snap's confinement or NFS root squashing may hide it, and the real start would then fail.
    """
    from warmcontainer.engine.image_files import files_of

    store, engine = setup.store, setup.engine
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
