"""The volume from which a container gets its first process.

In a volume that outlasts the store, so a container can always be started again.
"""

import os
from typing import NamedTuple

from warmcontainer.engine import volumes
from warmcontainer.helper import protocol
from warmcontainer.helper.format import Record
from warmcontainer.helper.stored import Snapshot
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import helper, helper_image
from warmcontainer.store.snapshots import volume_prefix
from warmcontainer.text.reporter import Reporter


class Tools(NamedTuple):
    """A filled volume."""

    volume: str
    folder: str
    """Where the engine keeps it."""


def digest_for(helper_image: str) -> str:
    """Return `Record.tools` for a snapshot that this release takes."""
    return digest([helper_image, _script("parent"), _script("point"), _script("../vllm_plugin.py")])


def helpers_mount(setup: Setup, record: Record) -> Mount:
    """Return the volume as a helper gets it."""
    prefix = volume_prefix(setup.store, record.tools)
    return Mount(protocol.VOLUME, prefix + digest(_script("pid1"))[:8])


def install_new(setup: Setup, record: Record, folder: str) -> tuple[Tools, dict[str, str]]:
    """Give a new snapshot its tools, and fill the volume. Also return the helper's versions."""
    tools, created_at = _create(setup, record)
    return tools, _fill(setup, record, Mount(protocol.SNAPSHOT, folder), tools, created_at)


def install(setup: Setup, snapshot: Snapshot, say: Reporter) -> Tools:
    """Fill the volume from the snapshot, unless that is known to be done."""
    record, folder = snapshot.record, snapshot.path
    tools, created_at = _create(setup, record)
    if setup.store.recall(tools.volume) != created_at:
        helper_image.load_if_missing(setup, snapshot, say)
        _fill(setup, record, Mount(protocol.SNAPSHOT, folder, read_only=True), tools, created_at)
    return tools


def _create(setup: Setup, record: Record) -> tuple[Tools, str]:
    name = helpers_mount(setup, record).source
    body = {"Name": name, "Driver": "local", "Labels": {volumes.INIT_LABEL: setup.store.root}}
    made = setup.engine.call("POST", "/volumes/create", body=body)
    return Tools(made["Name"], made["Mountpoint"]), made["CreatedAt"]


def _fill(
    setup: Setup, record: Record, snapshot: Mount, tools: Tools, created_at: str
) -> dict[str, str]:
    mounts = [snapshot, helpers_mount(setup, record)]
    with helper.started(setup, record.helper_image, mounts, None) as started:
        versions = started.ask(protocol.Install(), 120).versions
    setup.store.remember(tools.volume, created_at)
    return versions


def _script(name: str) -> str:
    with open(os.path.join(helper.PACKAGE_FOLDER, "scripts", name)) as file:
        return file.read()
