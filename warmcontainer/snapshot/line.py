"""A user's container as one that is tried, dumped or restored."""

import os
import re
from typing import Any, NamedTuple

from warmcontainer.helper import proc
from warmcontainer.helper.protocol import GATES, STATE, TOOLS, Obstacle
from warmcontainer.planner import snapshot_key, snapshot_obstacles
from warmcontainer.planner.container import VISIBLE_DEVICES, is_gpu_device, is_within
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.facts import Facts
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import host_ipc
from warmcontainer.snapshot.helper import HelperNeeds
from warmcontainer.snapshot.tools import Tools
from warmcontainer.system.resources import read_text
from warmcontainer.text.enums import TextEnum

INIT_VARIABLE, POINT_VARIABLE = "WARMCONTAINER_INIT", "WARMCONTAINER_POINT"
POINT_LINE = "warmcontainer: the job has reached its snapshot point"
_ENGINES_INIT = "/sbin/docker-init"
_DRIVER_BY_HAND = "/usr/local/nvidia"
# Go's Multipath TCP cannot be dumped, and a restored container has another address.
_FOR_PRIVATE_STARTS = {
    POINT_VARIABLE: f"{TOOLS}/point",
    "GODEBUG": "multipathtcp=0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
# Inductor's forked workers would hold the GPU's device files. The trial needs them, to compile.
_FOR_A_DUMP = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
# A low value of the other limits would hamper the helper.
_LIMITS_TO_SHARE = ("memlock", "rtprio", "nice", "msgqueue", "core")
_MANY = 4096


class Mode(TextEnum):
    """What helper/scripts/pid1 does with the program."""

    TRIAL = "trial"
    """Start it as usual."""
    DUMP = "dump"
    PROVE = "prove"
    """Wait for a restore, and exit if that fails."""
    RESTORE = "restore"
    """Wait for a restore, and start the program afresh if that fails."""


class Line(NamedTuple):
    """The create request of a `docker run` line or a service, without our additions; its plan."""

    request: CreateRequest
    planned: Planned
    typed_flags: snapshot_key.Flags | None = None
    """Those of a `docker run` line, by which an earlier release may have keyed its snapshot."""

    @property
    def facts(self) -> Facts:
        """The plan's, with the HTTP proxies that the CLI adds from its config."""
        facts = self.planned.facts
        return facts._replace(container=facts.container._replace(env=self.request.env))

    @property
    def key(self) -> dict[str, str]:
        flags, host = snapshot_key.flags_of(self.request), this_host()
        return snapshot_key.snapshot_key(flags, self.facts, self.planned.plan, host)

    @property
    def is_on_host_network(self) -> bool:
        return self.request.host.get("NetworkMode") == "host"

    def obstacles(self) -> list[Obstacle]:
        """Return all that rules a snapshot out."""
        planned, info = self.planned, self.planned.info
        if not info.local or info.rootless or info.is_podman:
            cure = "use a Docker engine that runs as root on this host"
            return [Obstacle("the engine is remote, rootless or Podman", cure)]
        root = planned.setup.store.root
        return [*snapshot_obstacles.obstacles(self.request, planned.facts, planned.has_gpu, root)]

    def init_variable(self, mode: Mode, gate_name: str = "-") -> str:
        """Return the value of INIT_VARIABLE, which tells our init what to do."""
        return f"{mode} {gate_name}" + (" init" if self.request.host.get("Init") else "")

    def init_mounts(self, tools: Tools) -> list[Mount]:
        """Return our mounts. With `--init`, the last one makes our script the first process."""
        uid = self.planned.facts.account.uid
        return [
            Mount(TOOLS, tools.volume, read_only=True),
            Mount(STATE, owner=uid if uid.isdigit() else ""),
            Mount(GATES, gates_folder(self.planned), read_only=True),
            Mount(_ENGINES_INIT, f"{tools.folder}/pid1", read_only=True),
        ]

    def under_init(self, mode: Mode, tools: Tools, gate_name: str = "-") -> CreateRequest:
        """Return the request with its caches, and with our init in front of the program."""
        request = self.planned.applied_to(self.request).changed({"Init": True})
        if host_ipc.is_asked_for(request):
            request = request.changed(host_ipc.in_its_place())
        for mount in self.init_mounts(tools):
            request = mount.added_to(request, selinux=self.planned.info.selinux)
        offered = {Mode.TRIAL: _FOR_PRIVATE_STARTS, Mode.DUMP: _FOR_PRIVATE_STARTS | _FOR_A_DUMP}
        variables = {k: v for k, v in offered.get(mode, {}).items() if not self.facts.decides(k)}
        return request.with_variables(
            variables | {INIT_VARIABLE: self.init_variable(mode, gate_name)}
        )

    def helper_needs(self) -> HelperNeeds:
        facts = self.planned.facts
        mounts = facts.container.mounts
        inputs = [
            mount.target
            for mount in mounts
            if mount.source and mount.target != "/dev"
            if not any(is_within(mount.target, top) for top in ("/proc", "/sys", _DRIVER_BY_HAND))
        ]
        own_folders = ["/dev/shm", *self.planned.plan.throwaway, *self.image_volumes()]
        own_folders += [mount.target for mount in mounts if not mount.source]
        host, env, has_gpu = self._helper_host(), self._helper_env(), self.planned.has_gpu
        return HelperNeeds(host, env, has_gpu, inputs, own_folders, self.is_on_host_network)

    def image_volumes(self) -> list[str]:
        """Return the image's VOLUME paths that no mount of the user's replaces."""
        facts = self.planned.facts
        taken = {mount.target for mount in facts.container.mounts}
        return [path for path in facts.image.volumes if path not in taken]

    def _helper_host(self) -> dict[str, Any]:
        """Return a HostConfig for the same GPUs. CRIU can give only the capabilities it has."""
        facts, theirs = self.planned.facts, self.request.host
        capabilities, limits = list(theirs.get("CapAdd") or ()), []
        if proc.may_set_limits(self.planned.setup.engine.pid()):
            capabilities.append("SYS_RESOURCE")
        else:  # Then CRIU cannot raise a hard limit above its own.
            for limit in theirs.get("Ulimits") or ():
                hard = limit.get("Hard", 0)
                is_high = hard == -1 or (limit["Name"] == "nofile" and hard >= _MANY)
                if is_high or limit["Name"] in _LIMITS_TO_SHARE:
                    limits.append(limit)
        helper = CreateRequest({}).changed({"CapAdd": capabilities, "Ulimits": limits})
        helper = helper.changed({"Privileged": bool(theirs.get("Privileged"))})
        if not self.planned.has_gpu:
            return dict(helper.host)
        for mount in facts.container.mounts:
            # A volume is left out, since the engine may have filled it from the image.
            if is_within(mount.target, _DRIVER_BY_HAND) and mount.source.startswith("/"):
                helper = Mount(*mount).added_to(helper, selinux=False)
        devices = [
            device
            for device in theirs.get("Devices") or ()
            if is_gpu_device(f"{device['PathOnHost']}:{device['PathInContainer']}")
        ]
        gpus = {name: theirs.get(name) for name in ("DeviceRequests", "Runtime", "Annotations")}
        return {**helper.host, **gpus, "Devices": devices}

    def _helper_env(self) -> list[str]:
        if not self.planned.has_gpu:
            return [f"{VISIBLE_DEVICES}=void"]
        env, visible = ["NVIDIA_DRIVER_CAPABILITIES=compute,utility"], self.planned.facts.env
        if VISIBLE_DEVICES in visible and not self.request.gpu_requests():
            env.append(f"{VISIBLE_DEVICES}={visible[VISIBLE_DEVICES]}")
        return env


def this_host() -> snapshot_key.Host:
    features = re.search(r"(?m)^(flags|Features)\s*:.*", read_text("/proc/cpuinfo"))
    return snapshot_key.Host(os.uname().release, features[0] if features else "")


def gates_folder(planned: Planned) -> str:
    return os.path.join(planned.cache.path, "gates")
