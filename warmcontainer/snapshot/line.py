"""A user's line as the line of a container that is tried, dumped or restored."""

import os
import re
from typing import NamedTuple

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.planner import snapshot_key
from warmcontainer.planner.container import VISIBLE_DEVICES, is_gpu_device, is_within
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

    flags: list[str]
    """Give the helper the container's GPUs and capabilities."""
    has_gpu: bool
    inputs: list[str]
    """The user's mounts, whose files must not change."""
    own_folders: list[str]
    """The mounts that end with the container, whose files belong to the snapshot."""


class Line(NamedTuple):
    """A `docker run` line with its plan."""

    args: RunArgs
    planned: Planned

    @property
    def key(self) -> snapshot_key.Key:
        features = re.search(r"(?m)^(flags|Features)\s*:.*", read_text("/proc/cpuinfo"))
        host = {
            "the kernel": os.uname().release,
            "the CPU's features": features[0] if features else "",
        }
        return snapshot_key.snapshot_key(self.args, self.planned.facts, self.planned.plan, host)

    def obstacle(self) -> str:
        """Return what rules a snapshot out, if anything does."""
        planned = self.planned
        if not planned.info.local or planned.info.rootless:
            return "the engine is remote or rootless"
        root = planned.setup.store.root
        return next(snapshot_key.obstacles(self.args, planned.facts, planned.has_gpu, root), "")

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

    def under_init(self, mode: Mode, volume: str, gate_name: str = "-") -> RunArgs:
        """Return the line with `init` in front of the program. The plan's flags are not in it."""
        program, *words = self.init_command(mode, gate_name)
        args = self.args.with_command(words, program)
        mounts = (
            m.docker_flags(selinux=self.planned.info.selinux) for m in self.init_mounts(volume)
        )
        flags = [Flag(*mount_words) for mount_words in mounts]
        variables = dict(FOR_A_DUMP) if mode == Mode.DUMP else {}
        if mode in (Mode.TRIAL, Mode.DUMP):
            variables[POINT_VARIABLE] = f"{INIT}/point"
        facts = self.planned.facts
        flags += [Flag("--env", f"{k}={v}") for k, v in variables.items() if not facts.decides(k)]
        return args.with_flags([*args.flags, *flags])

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
        return HelperNeeds(self._helper_flags(), self.planned.has_gpu, inputs, own_folders)

    def image_volumes(self) -> list[str]:
        """Return the image's VOLUME paths that no mount of the user's replaces."""
        facts = self.planned.facts
        taken = {mount.target for mount in facts.container.mounts}
        return [path for path in facts.image.volumes if path not in taken]

    def _helper_flags(self) -> list[str]:
        """Return flags for the same GPUs. CRIU can give only the capabilities that it has."""
        facts = self.planned.facts
        flags = [flag for flag in self.args.flags if flag.name == "--cap-add"]
        if facts.account.uid != "0":
            flags.append(Flag("--cap-add", "SYS_RESOURCE"))  # To read another user's limits.
        if not self.planned.has_gpu:
            flags.append(Flag("--env", f"{VISIBLE_DEVICES}=void"))
            return [word for flag in flags for word in flag.words()]
        flags += [f for f in self.args.flags if f.name in ("--gpus", "--runtime", "--annotation")]
        flags += [Flag("--device", d) for d in self.args.values("--device") if is_gpu_device(d)]
        flags.append(Flag("--env", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"))
        if VISIBLE_DEVICES in facts.env and not self.args.values("--gpus"):
            flags.append(Flag("--env", f"{VISIBLE_DEVICES}={facts.env[VISIBLE_DEVICES]}"))
        words = [word for flag in flags for word in flag.words()]
        for mount in facts.container.mounts:
            # A volume is left out, since the engine may have filled it from the image.
            if is_within(mount.target, _DRIVER_BY_HAND) and mount.source.startswith("/"):
                words += Mount(*mount).docker_flags(selinux=False)
        return words


def gates_folder(planned: Planned) -> str:
    return os.path.join(planned.cache.path, "gates")
