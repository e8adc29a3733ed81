"""A user's container as one that is tried, dumped or restored."""

import os
import re
from typing import Any, NamedTuple

from warmcontainer.planner import snapshot_key
from warmcontainer.planner.container import VISIBLE_DEVICES, is_gpu_device, is_within
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.kind import ROOT
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.system.resources import read_text
from warmcontainer.text.enums import TextEnum

INIT, STATE, GATES = (f"{ROOT}/.{name}" for name in ("init", "state", "gates"))
POINT_VARIABLE = "WARMCONTAINER_POINT"
POINT_LINE = "warmcontainer: the job has reached its snapshot point"
_DRIVER_BY_HAND = "/usr/local/nvidia"
# Inductor's forked workers would hold the GPU's device files, io_uring cannot be dumped, and a
# restored container has another address.
FOR_A_DUMP = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "UV_USE_IO_URING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


class Mode(TextEnum):
    """What templates/snapshot/init does with the program."""

    TRIAL = "trial"
    """Start it as usual, but hold a job at its point."""
    DUMP = "dump"
    PROVE = "prove"
    """Wait for a restore, and exit if that fails."""
    RESTORE = "restore"
    """Wait for a restore, and start the program afresh if that fails."""


class HelperNeeds(NamedTuple):
    """What the helper must know of a container. It crosses to the restorer as JSON."""

    host: dict[str, Any]
    env: list[str]
    """These two give the helper the container's GPUs and capabilities."""
    has_gpu: bool
    inputs: list[str]
    """The user's mounts, whose files must not change."""
    own_folders: list[str]
    """The mounts that end with the container, whose files belong to the snapshot."""


class Line(NamedTuple):
    """The create request of a `docker run` line or a service, without our additions; its plan."""

    request: CreateRequest
    planned: Planned
    typed_flags: snapshot_key.Flags | None = None
    """Those of a `docker run` line, by which an earlier release may have keyed its snapshot."""

    @property
    def key(self) -> snapshot_key.Key:
        return self.key_with(snapshot_key.flags_of(self.request))

    def key_with(self, flags: snapshot_key.Flags) -> snapshot_key.Key:
        features = re.search(r"(?m)^(flags|Features)\s*:.*", read_text("/proc/cpuinfo"))
        host = {
            "the kernel": os.uname().release,
            "the CPU's features": features[0] if features else "",
        }
        # The CLI adds the HTTP proxies of its config to the line's own variables.
        facts = self.planned.facts
        facts = facts._replace(container=facts.container._replace(env=self.request.env))
        return snapshot_key.snapshot_key(flags, facts, self.planned.plan, host)

    def obstacle(self) -> str:
        """Return what rules a snapshot out, if anything does."""
        planned = self.planned
        if not planned.info.local or planned.info.rootless:
            return "the engine is remote or rootless"
        root = planned.setup.store.root
        return next(snapshot_key.obstacles(self.request, planned.facts, planned.has_gpu, root), "")

    def init_command(self, mode: Mode, gate_name: str = "-") -> list[str]:
        """Return the whole command: our `init`, with the program as its arguments."""
        return [f"{INIT}/init", mode.value, gate_name, *self.planned.facts.argv]

    def init_mounts(self, volume: str) -> list[Mount]:
        uid = self.planned.facts.account.uid
        return [
            Mount(INIT, volume, read_only=True),
            Mount(STATE, owner=uid if uid.isdigit() else ""),
            Mount(GATES, gates_folder(self.planned), read_only=True),
        ]

    def under_init(self, mode: Mode, volume: str, gate_name: str = "-") -> CreateRequest:
        """Return the request with its caches, and with `init` in front of the program."""
        program, *words = self.init_command(mode, gate_name)
        request = self.planned.applied_to(self.request).changed(Entrypoint=[program], Cmd=words)
        for mount in self.init_mounts(volume):
            request = mount.added_to(request, selinux=self.planned.info.selinux)
        variables = dict(FOR_A_DUMP) if mode == Mode.DUMP else {}
        if mode in (Mode.TRIAL, Mode.DUMP):
            variables[POINT_VARIABLE] = f"{INIT}/point"
        facts = self.planned.facts
        return request.with_variables({k: v for k, v in variables.items() if not facts.decides(k)})

    def helper_needs(self) -> HelperNeeds:
        facts = self.planned.facts
        mounts = facts.container.mounts
        unseen = ("/dev", "/proc", "/sys", _DRIVER_BY_HAND)
        inputs = [
            mount.target
            for mount in mounts
            if mount.source and not any(is_within(mount.target, top) for top in unseen)
        ]
        own_folders = ["/dev/shm", *self.planned.plan.throwaway, *self.image_volumes()]
        own_folders += [mount.target for mount in mounts if not mount.source]
        host, env, has_gpu = self._helper_host(), self._helper_env(), self.planned.has_gpu
        return HelperNeeds(host, env, has_gpu, inputs, own_folders)

    def image_volumes(self) -> list[str]:
        """Return the image's VOLUME paths that no mount of the user's replaces."""
        facts = self.planned.facts
        taken = {mount.target for mount in facts.container.mounts}
        return [path for path in facts.image.volumes if path not in taken]

    def _helper_host(self) -> dict[str, Any]:
        """Return a HostConfig for the same GPUs. CRIU can give only the capabilities it has."""
        facts, theirs = self.planned.facts, self.request.host
        for_limits = [] if facts.account.uid == "0" else ["SYS_RESOURCE"]  # Of another user.
        helper = CreateRequest({}).changed({"CapAdd": [*(theirs.get("CapAdd") or ()), *for_limits]})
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


def gates_folder(planned: Planned) -> str:
    return os.path.join(planned.cache.path, "gates")
