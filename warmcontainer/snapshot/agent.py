"""Make sure that the store's agent runs. `helper/agent.py` is the program in its container."""

import json
import math
import os
import re
import resource
from collections.abc import Iterator
from typing import Any, NamedTuple

from warmcontainer import __version__
from warmcontainer.helper import proc, protocol
from warmcontainer.helper.stored import Snapshot
from warmcontainer.housekeeping import agent
from warmcontainer.planner.container import VISIBLE_DEVICES
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import access, helper_image
from warmcontainer.snapshot.helper import PACKAGE_FOLDER, PYTHON, UNCONFINED
from warmcontainer.snapshot.line import Line
from warmcontainer.store import snapshots
from warmcontainer.system import locks, tree
from warmcontainer.system.resources import read_text
from warmcontainer.system.small_files import write_atomically
from warmcontainer.text.reporter import Reporter

_GPU_MAJOR = "195"
_HOST = {
    "RestartPolicy": {"Name": "always"},
    "NetworkMode": "none",
    "PidMode": "host",
    "CgroupnsMode": "host",
    "UsernsMode": "host",
    "SecurityOpt": UNCONFINED,
    "Tmpfs": {"/run": "", "/tmp": "", protocol.SNAPSHOT: ""},
    "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
}


class Recipe(NamedTuple):
    """What an agent's container was made of. It is that container's label."""

    release: str
    program: str
    """A digest of its code."""
    image: str
    folders: dict[str, int]
    """The inode of each folder of ours that it has mounted."""
    gpus: dict[str, Any]
    """The fields of a HostConfig that give it all GPUs, if it has any."""
    limits: dict[str, int]
    """Those that it has raised for some line, by name."""


def recipe_of(details: dict[str, Any]) -> Recipe | None:
    try:
        return Recipe(**json.loads(details["Config"]["Labels"][agent.LABEL]))
    except (KeyError, TypeError, ValueError):
        return None


def is_outdated(recipe: Recipe | None) -> bool:
    return recipe is None or recipe.program != _program_digest()


def ensure(line: Line, snapshot: Snapshot, say: Reporter) -> None:
    """Start an agent, in place of one that is of another release or lacks what a line needs."""
    setup, store, gpus = line.planned.setup, line.planned.setup.store, access.for_agent(line)
    for folder_of in (snapshots.folder_of, snapshots.agent_folder, snapshots.tickets_folder):
        os.makedirs(folder_of(store), 0o700, exist_ok=True)
    os.makedirs(snapshots.bell_folder(store), exist_ok=True)
    os.chmod(snapshots.bell_folder(store), 0o755)
    with locks.holding(os.path.join(snapshots.agent_folder(store), "lock")):
        details = agent.details(setup)
        old, image = recipe_of(details), snapshot.record.helper_image
        folders = {path: os.stat(path).st_ino for path in _mounts(setup).values()}
        gpus, limits = gpus or (old.gpus if old else {}), old.limits if old else {}
        wanted = Recipe(__version__, _program_digest(), image, folders, gpus, limits)
        state = details.get("State", {})
        # A store that was deleted and made again can have the same inodes, but has no bell.
        is_fit = old == wanted and agent.is_wanted(store)
        if not (is_fit and state.get("Running") and not state.get("Paused")):
            helper_image.load_if_missing(setup, snapshot, say)
            _recreate(setup, wanted)
            if not details:
                say("started the agent that resumes containers; `warmcontainer agent` has more")
        if higher := _higher_limits(line, limits):
            _recreate(setup, wanted._replace(limits=limits | higher))


def _higher_limits(line: Line, raised: dict[str, int]) -> dict[str, int]:
    """Return the line's limits that exceed the agent's. A lower one would fail other lines."""
    if not (wanted := access.limits_for_criu(line)):
        return {}
    # Only a running agent shows the engine's default limits.
    agent_pid = agent.details(line.planned.setup).get("State", {}).get("Pid", 0)
    shown, higher = proc.hard_limits(agent_pid), {}
    for limit in wanted:
        name, asked = limit["Name"], limit.get("Hard", 0)
        number = getattr(resource, f"RLIMIT_{name.upper()}", -1)
        present = raised.get(name, shown.get(number, 0))
        if _comparable(asked) > _comparable(present):
            higher[name] = asked
    return higher


def _comparable(limit: float) -> float:
    """Docker writes "unlimited" as -1."""
    return math.inf if limit == -1 else limit


def _recreate(setup: Setup, recipe: Recipe) -> None:
    agent.remove_container(setup)
    _start(setup, recipe)
    with open(agent.bell_path(setup.store), "w") as bell:
        os.fchmod(bell.fileno(), 0o644)


def _mounts(setup: Setup) -> dict[str, str]:
    store = setup.store
    found = {
        protocol.SNAPSHOTS: snapshots.folder_of(store),
        protocol.AGENT: snapshots.agent_folder(store),
        protocol.SHARED: snapshots.shared_folder(store, setup.settings.snapshot_dir),
    }
    return {target: path for target, path in found.items() if path}


def _start(setup: Setup, recipe: Recipe) -> None:
    # Unlike `-v`, these make no folder once the store has been deleted.
    binds = _mounts(setup) | {"/sys/fs/cgroup": "/sys/fs/cgroup"}
    mounts = [
        {"Type": "bind", "Source": path, "Target": target, "ReadOnly": target == protocol.SHARED}
        for target, path in binds.items()
    ]
    gpus = dict(recipe.gpus)
    if gpus:  # Or else it would lose the GPUs of NVIDIA's toolkit as soon as systemd is reloaded.
        majors = re.findall(r"(?m)^ *(\d+) nvidia", read_text("/proc/devices"))
        gpus["DeviceCgroupRules"] = [f"c {major}:* rw" for major in sorted({_GPU_MAJOR, *majors})]
    env = gpus.pop("Env", [f"{VISIBLE_DEVICES}=void"])
    body = {
        "Image": recipe.image,
        "Entrypoint": [*PYTHON, "-m", "warmcontainer.helper.agent", *["--gpu"] * bool(recipe.gpus)],
        "WorkingDir": f"{protocol.AGENT}/program",
        "User": "0",
        "Env": env,
        "Labels": {agent.LABEL: json.dumps(recipe._asdict())},
        "HostConfig": {
            **_HOST,
            **gpus,
            "Ulimits": [{"Name": k, "Soft": v, "Hard": v} for k, v in recipe.limits.items()],
            "CapAdd": access.all_capabilities(setup.engine),
            "Mounts": [*mounts, *gpus.get("Mounts", ())],
        },
    }
    engine, name = setup.engine, agent.name_for(setup.store)
    engine.call("POST", "/containers/create", {"name": name}, body=body)
    _copy_program(os.path.join(snapshots.agent_folder(setup.store), "program"))
    engine.call("POST", f"/containers/{name}/start")


def _program_files() -> Iterator[tuple[str, bytes]]:
    for name in sorted(name for name in os.listdir(PACKAGE_FOLDER) if name.endswith(".py")):
        with open(os.path.join(PACKAGE_FOLDER, name), "rb") as file:
            yield name, file.read()


def _program_digest() -> str:
    return digest([[name, data.decode()] for name, data in _program_files()])


def _copy_program(folder: str) -> None:
    """The agent has a copy, so that an upgrade never changes its code while it runs."""
    tree.remove(folder)
    os.makedirs(package := os.path.join(folder, "warmcontainer/helper"), 0o700)
    for name, data in _program_files():
        write_atomically(os.path.join(package, name), data)
