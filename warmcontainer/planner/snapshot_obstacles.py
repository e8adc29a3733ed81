"""What in a container's request, or in its host, rules a snapshot out."""

import os
import re
from collections.abc import Iterator, Sequence

from warmcontainer.helper.protocol import UNSAFE_CAPABILITIES, Obstacle
from warmcontainer.planner import known_servers
from warmcontainer.planner.container import is_within
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.snapshot_key import flags_of
from warmcontainer.text.units import version_tuple

FIRST_DRIVER = 595 if os.uname().machine == "aarch64" else 580
_FIRST_DRIVER_FOR_IPC = 610
_SHARED_NAMESPACES = {
    "IpcMode": ("--ipc", "container:", "use --shm-size in its place"),
    "NetworkMode": ("--network", "container:", "put both on one network"),
    "PidMode": ("--pid", "host$|container:", "leave that out"),
    "UsernsMode": ("--userns", "host$", "leave that out"),
    "CgroupnsMode": ("--cgroupns", "host$", "leave that out"),
}


def obstacles(
    request: CreateRequest, facts: Facts, has_gpu: bool, tops: Sequence[str]
) -> Iterator[Obstacle]:
    """Yield each of them, with its cure. `tops` are the folders that hold snapshots."""
    host = request.host
    for name in flags_of(request).get("--cap-add", ()):
        # A privileged one has the host already.
        if name in UNSAFE_CAPABILITIES and not host.get("Privileged"):
            yield Obstacle(f"--cap-add={name} would let it take over the helper", "leave that out")
    for field, (name, pattern, cure) in _SHARED_NAMESPACES.items():
        if re.match(pattern, value := host.get(field) or ""):
            yield Obstacle(f"{name}={value} shares a namespace", cure)
    if host.get("VolumesFrom"):
        yield Obstacle("--volumes-from ties it to another container", "name the volumes with -v")
    yield from _in_mounts(facts, tops)
    if has_gpu and (problem := driver_problem(facts.machine.driver)):
        yield Obstacle(problem, "upgrade the driver")
    known, driver = known_servers.find(facts), version_tuple(facts.machine.driver)
    if has_gpu and known and known.gpu_count > 1 and driver < (_FIRST_DRIVER_FOR_IPC,):
        problem = f"on {known.gpu_count} GPUs, {known.row.name} shares memory by CUDA IPC"
        yield Obstacle(problem, f"use one GPU, or driver {_FIRST_DRIVER_FOR_IPC} or later")
    if facts.container.asks_for_amd:
        yield Obstacle("it has an AMD GPU")
    if not facts.argv:
        yield Obstacle("it has no command", "give one")


def _in_mounts(facts: Facts, tops: Sequence[str]) -> Iterator[Obstacle]:
    for mount in facts.container.mounts:
        if mount.target == "/dev/shm" and mount.source:
            yield Obstacle("its /dev/shm is shared, by a mount", "use --shm-size in its place")
        if mount.target in ("/usr", "/sbin", "/usr/sbin", "/sbin/docker-init"):
            yield Obstacle(f"the mount at {mount.target} is where our init goes", "leave that out")
        if mount.source.startswith(("configs:", "secrets:")):
            problem = f"Compose copies {mount.target} in, since it has no file"
            yield Obstacle(problem, "give that config or secret a `file`")
        if "/" in mount.source and any(is_within(t, os.path.abspath(mount.source)) for t in tops):
            problem = f"the mount at {mount.target} would let it read the snapshot"
            yield Obstacle(problem, "mount only the folders that it needs")


def driver_problem(driver: str) -> str:
    """Return why a driver cannot take a process off the GPU, if it cannot."""
    if version_tuple(driver) < (FIRST_DRIVER,):
        return f"the driver is {driver or 'missing'}, and must be {FIRST_DRIVER} or later"
    return ""
