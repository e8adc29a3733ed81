"""`doctor` alone: check the engine, the toolkit, the driver and the store. Changes nothing."""

import contextlib
import glob
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from warmcontainer.doctor.findings_host import EngineHealth, EngineState, Host, StoreHealth
from warmcontainer.engine import endpoint, podman
from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError, StoreError, WarmcontainerError
from warmcontainer.gpu import detect
from warmcontainer.housekeeping import agent
from warmcontainer.housekeeping.outdated import outdated
from warmcontainer.planner import snapshot_obstacles
from warmcontainer.precompile import split_compile
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import fit
from warmcontainer.store import mounts
from warmcontainer.store.root import Store
from warmcontainer.system import processes
from warmcontainer.text.units import version_tuple

_ENGINE_TIMEOUT_S = 10
_TOOLKIT_PROGRAMS = ("nvidia-container-runtime-hook", "nvidia-container-toolkit", "nvidia-ctk")
_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")


def check_host() -> Host:
    """Gather the state of the engine, the toolkit, the driver and the store."""
    engine, details = _engine_health()
    host = Host(engine, _toolkit(details), machine := detect.machine(), _store_health())
    host = replace(
        host,
        lacks_for_gpus_flag=lack_for_gpus_flag(details, _cdi_specs()),
        lacks_for_snapshots=tuple(_lacks_for_snapshots(host, details)),
    )
    if not host.store.path:
        return host
    store = Store(host.store.path)
    faults = {arch: split_compile.remembered_fault(store, machine, arch) for arch in machine.archs}
    return replace(
        host,
        split_faults=tuple(f"sm_{arch}: {fault}" for arch, fault in faults.items() if fault),
        outdated=() if host.store.error else tuple(outdated(store, machine.driver)),
        stale_snapshots=() if host.store.error else tuple(_stale_snapshots()),
        agent_problem="" if host.store.error else _agent_problem(),
        failures=tuple(f"{time.ctime(at)}: {text}" for at, text in store.failures()),
    )


def _agent_problem() -> str:
    with contextlib.suppress(WarmcontainerError):
        setup = Setup.load(dry=True)
        if agent.is_wanted(setup.store):
            state = agent.details(setup).get("State", {}).get("Status", "gone")
            return "" if state == "running" else f"{agent.name_for(setup.store)} is {state}"
    return ""


def _stale_snapshots() -> Iterator[str]:
    with contextlib.suppress(
        WarmcontainerError
    ):  # The engine and the store have their own findings.
        for snapshot, problem in fit.problems(Setup.load(dry=True)):
            failures = [f"its last restore failed: {why}" for why in snapshot.failures.values()]
            if problem or failures:
                yield f"{snapshot.id}, of {snapshot.record.image}: {problem or failures[-1]}"


def _lacks_for_snapshots(host: Host, engine_details: dict[str, Any]) -> Iterator[str]:
    """Name what a snapshot needs and this host lacks."""
    is_here = engine_details.get("Name") == os.uname().nodename
    if not is_here or re.search("rootless|userns", str(engine_details.get("SecurityOptions"))):
        yield "an engine on this host that runs as root, without user remapping"
    if version_tuple(os.uname().release) < (5, 8):
        yield "Linux 5.8 or later"
    if not os.path.exists("/proc/sys/kernel/ns_last_pid"):
        yield "a kernel with CONFIG_CHECKPOINT_RESTORE"
    if host.machine.gpus and snapshot_obstacles.driver_problem(host.machine.driver):
        yield f"driver {snapshot_obstacles.FIRST_DRIVER} or later"


def _engine_health() -> tuple[EngineHealth, dict[str, Any]]:
    """Return the engine's state, and what `docker info` shows if it answers."""
    try:
        place = Setup.load(dry=True).engine.endpoint
    except StoreError:  # The store's own check reports this.
        place = endpoint.locate()
    except EngineError as error:
        return EngineHealth("", EngineState.FAILING, error=error), {}
    is_local = bool(place.socket_path)
    try:
        details = Engine(place).details(_ENGINE_TIMEOUT_S)
    except EngineError as error:
        state = engine_state(error, has_cli=bool(place.cli))
        return EngineHealth(place.url, state, is_local=is_local, error=error), {}
    return EngineHealth(
        place.url, EngineState.OK, details.get("ServerVersion") or "", is_local
    ), details


def engine_state(error: EngineError, *, has_cli: bool) -> EngineState:
    """Return the state that an error shows, by its cause."""
    match error.__cause__:
        case PermissionError():
            return EngineState.NO_PERMISSION
        case TimeoutError():
            return EngineState.NOT_ANSWERING
        case FileNotFoundError() if not has_cli:
            return EngineState.NOT_INSTALLED
        case None:
            return EngineState.FAILING
    return EngineState.NOT_RUNNING


def _toolkit(engine_details: dict[str, Any]) -> str:
    """Return the first sign that NVIDIA's toolkit is installed, or nothing."""
    signs = [
        *map(processes.find_program, _TOOLKIT_PROGRAMS),
        *_cdi_specs(),
        "the engine's nvidia runtime" if "nvidia" in (engine_details.get("Runtimes") or ()) else "",
    ]
    return next(filter(None, signs), "")


def _cdi_specs() -> list[str]:
    return [path for folder in _CDI_FOLDERS for path in glob.glob(f"{folder}/nvidia*")]


def lack_for_gpus_flag(engine_details: dict[str, Any], cdi_specs: list[str]) -> str:
    """Name what `--gpus` needs and this host lacks, if anything.

    Docker serves `--gpus` by a hook that calls another program, and from 29.2 on by CDI.
    """
    if engine_details.get("Name") != os.uname().nodename:
        return ""  # Its programs are out of sight.
    has_cdi = version_tuple(engine_details.get("ServerVersion", "")) >= (29, 2)
    is_podman = podman.is_podman_info(engine_details)
    if cdi_specs and (is_podman or (has_cdi and processes.find_program("nvidia-cdi-hook"))):
        return ""
    if is_podman:
        return "a CDI specification"
    needed = ["nvidia-container-runtime-hook"]
    if "nvidia" not in engine_details.get("DefaultRuntime", ""):
        needed.append("nvidia-container-cli")
    return " and ".join(name for name in needed if not processes.find_program(name))


def _store_health() -> StoreHealth:
    """Return the store's filesystem, free space and faults, without creating it."""
    try:
        store = Store.locate(read_only=True)
    except StoreError as error:
        return StoreHealth("", error=error)
    existing = store.caches_path
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    filesystem = mounts.filesystem_of(existing)
    reachable = existing == store.caches_path and all(
        os.stat(path).st_mode & 0o011 for path in (store.root, store.caches_path)
    )
    return StoreHealth(
        store.root,
        filesystem,
        mounts.is_network_filesystem(filesystem),
        shutil.disk_usage(existing).free,
        is_open_to_others=reachable,
        error=_store_error(store, existing),
    )


def _store_error(store: Store, existing: str) -> StoreError | None:
    """Return why the store cannot be used, or None.

    `existing` is its deepest folder that exists.
    """
    try:
        store.check()
    except StoreError as error:
        return error
    if not os.path.isdir(existing):
        return store.failure(OSError(0, f"{existing} is not a folder"))
    if not os.access(existing, os.W_OK | os.X_OK):
        return store.failure(OSError(0, f"{existing} is not writable"))
    return None
