"""What the helper and the agent need of a line's GPUs, capabilities and limits."""

from pathlib import Path
from typing import Any

from warmcontainer.engine.client import Engine
from warmcontainer.helper import proc
from warmcontainer.planner.container import VISIBLE_DEVICES, is_gpu_device, is_within
from warmcontainer.snapshot.line import DRIVER_BY_HAND, Line
from warmcontainer.text.units import version_tuple

# A low value of the other limits would hamper the helper.
_LIMITS_TO_SHARE = ("memlock", "rtprio", "nice", "msgqueue", "core")
_MANY = 4096
_KNOWS_ITS_CAPABILITIES = 23
_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG
    MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM
    BLOCK_SUSPEND AUDIT_READ
""".split()  # noqa: SIM905
"""In the kernel's order, as far as every Docker knows them."""
_DRIVER_PARTS = "NVIDIA_DRIVER_CAPABILITIES=compute,utility"


def for_helper(line: Line) -> dict[str, Any]:
    """Return a HostConfig for the same GPUs, with `Env`. CRIU can give only what it has."""
    theirs = line.request.host
    capabilities, limits = list(theirs.get("CapAdd") or ()), limits_for_criu(line)
    if proc.may_set_limits(line.planned.setup.engine.pid()):
        capabilities.append("SYS_RESOURCE")
    found = {
        "CapAdd": capabilities,
        "Ulimits": limits,
        "Privileged": bool(theirs.get("Privileged")),
    }
    if not line.planned.has_gpu:
        return found | {"Env": [f"{VISIBLE_DEVICES}=void"]}
    devices = [
        device
        for device in theirs.get("Devices") or ()
        if is_gpu_device(f"{device['PathOnHost']}:{device['PathInContainer']}")
    ]
    env, visible = [_DRIVER_PARTS], line.planned.facts.env
    if VISIBLE_DEVICES in visible and not line.request.gpu_requests():
        env.append(f"{VISIBLE_DEVICES}={visible[VISIBLE_DEVICES]}")
    gpus = {name: theirs.get(name) for name in ("DeviceRequests", "Runtime", "Annotations")}
    return {**found, **gpus, "Devices": devices, "Mounts": _driver_mounts(line), "Env": env}


def limits_for_criu(line: Line) -> list[dict[str, Any]]:
    """Return the line's limits that CRIU must have too. Without SYS_RESOURCE it can raise none."""
    if proc.may_set_limits(line.planned.setup.engine.pid()):
        return []
    found = []
    for limit in line.request.host.get("Ulimits") or ():
        hard = limit.get("Hard", 0)
        is_high = hard == -1 or (limit["Name"] == "nofile" and hard >= _MANY)
        if is_high or limit["Name"] in _LIMITS_TO_SHARE:
            found.append(limit)
    return found


def for_agent(line: Line) -> dict[str, Any]:
    """Return the same for all of the host's GPUs, got in the way that the line gets its own."""
    if not line.planned.has_gpu:
        return {}
    if mounts := _driver_mounts(line):
        paths = filter(Path.is_char_device, sorted(Path("/dev").glob("nvidia*")))
        devices = [
            {"PathOnHost": str(path), "PathInContainer": str(path), "CgroupPermissions": "rwm"}
            for path in paths
        ]
        return {"Mounts": mounts, "Devices": devices, "Env": [f"{VISIBLE_DEVICES}=void"]}
    theirs, env = line.request.host, [_DRIVER_PARTS, f"{VISIBLE_DEVICES}=all"]
    if line.request.gpu_requests():
        return {"DeviceRequests": [{"Count": -1, "Capabilities": [["gpu"]]}], "Env": env}
    kinds = {name.partition("=")[0] for name in line.request.devices() if is_gpu_device(name)}
    if names := sorted(f"{kind}=all" for kind in kinds if not kind.startswith("/")):
        return {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": names}], "Env": env[:1]}
    return {"Runtime": theirs.get("Runtime"), "Annotations": theirs.get("Annotations"), "Env": env}


def all_capabilities(engine: Engine) -> list[str]:
    """Name those that the engine can give. The agent gives the processes of any line theirs.

    To Docker before 23, `ALL` also means those that it lacks, and the container then fails.
    """
    held = int(proc.status(engine.pid()).get("CapBnd", "0"), 16)
    names = [name for bit, name in enumerate(_CAPABILITIES) if held >> bit & 1]
    is_old = version_tuple(engine.version().get("Version", "")) < (_KNOWS_ITS_CAPABILITIES,)
    return names if is_old and 0 < len(names) < len(_CAPABILITIES) else ["ALL"]


def _driver_mounts(line: Line) -> list[dict[str, Any]]:
    """A volume is left out, since the engine may have filled it from the image."""
    return [
        {
            "Type": "bind",
            "Source": mount.source,
            "Target": mount.target,
            "ReadOnly": mount.read_only,
        }
        for mount in line.planned.facts.container.mounts
        if is_within(mount.target, DRIVER_BY_HAND) and mount.source.startswith("/")
    ]
