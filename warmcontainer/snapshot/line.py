"""A user's container as one that is tried, dumped or restored."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmcontainer.config.server_options import parse_request
from warmcontainer.helper import hosts
from warmcontainer.helper.format import Hook
from warmcontainer.helper.launch import FOR_A_DUMP, FOR_PRIVATE_STARTS
from warmcontainer.helper.protocol import BELL, STATE, TOOLS, Needs, Obstacle, Step
from warmcontainer.planner import snapshot_key, snapshot_obstacles
from warmcontainer.planner.container import is_within
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.facts import Facts
from warmcontainer.prepare.container_mounts import LINKS_TARGET, Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import host_ipc
from warmcontainer.snapshot.tools import Tools
from warmcontainer.store import snapshots
from warmcontainer.text.enums import TextEnum
from warmcontainer.workload.server import DEFAULT_TIMEOUT_S

INIT_VARIABLE, POINT_VARIABLE = "WARMCONTAINER_INIT", "WARMCONTAINER_POINT"
POINT_LINE = "warmcontainer: the job has reached its snapshot point"
_ENGINES_INIT = "/sbin/docker-init"
DRIVER_BY_HAND = "/usr/local/nvidia"
_FOR_A_TRIAL = {POINT_VARIABLE: f"{TOOLS}/point", **FOR_PRIVATE_STARTS}


class Mode(TextEnum):
    """What helper/scripts/pid1 does with the program."""

    TRIAL = "trial"
    """Start it as usual."""
    DUMP = "dump"
    PROVE = "prove"
    """Wait for a restore, and exit if that fails."""
    RESTORE = "restore"
    """Wait for a restore, and start the program afresh if that fails."""
    CHECK = "fit"
    """Wait until the agent has compared it with its snapshot, and exit."""


class Additions(NamedTuple):
    """What a container gets for a snapshot, beyond its caches."""

    mounts: list[Mount]
    variables: dict[str, str]
    host: dict[str, Any]
    """Fields of its HostConfig."""
    labels: dict[str, str] = {}  # noqa: RUF012
    health_check: list[str] = []  # noqa: RUF012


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
        given = self.planned.setup.settings
        kinds = [sorted(given.enabled_kinds), sorted(given.disable), given.kinds]
        settings = [given.name, given.strict, *kinds]
        return snapshot_key.snapshot_key(self.request, self.facts, settings, this_host())

    @property
    def cache_folders(self) -> list[str]:
        targets = (mount.target for mount in self.planned.mounts())
        return [target for target in targets if not is_within(target, LINKS_TARGET)]

    @property
    def sources(self) -> dict[str, str]:
        """The folder or volume that is mounted at each path."""
        return {mount.target: mount.source for mount, _ in self.request.mounts()}

    @property
    def is_on_host_network(self) -> bool:
        return self.request.host.get("NetworkMode") == "host"

    def obstacles(self) -> list[Obstacle]:
        """Return all that rules a snapshot out."""
        planned, info = self.planned, self.planned.info
        if not info.local or info.rootless or info.is_podman:
            cure = "use a Docker engine that runs as root on this host"
            return [Obstacle("the engine is remote, rootless or Podman", cure)]
        if self.request.env.get(INIT_VARIABLE):
            return [Obstacle("a generated file gives it our init", "leave that file out, with -f")]
        tops = [planned.setup.store.root, *filter(None, [planned.setup.settings.snapshot_dir])]
        return [*snapshot_obstacles.obstacles(self.request, planned.facts, planned.has_gpu, tops)]

    def additions(self, mode: Mode, tools: Tools, token: str = "-") -> Additions:
        """Return what puts our init in front of the program."""
        uid, store = self.planned.facts.account.uid, self.planned.setup.store
        mounts = [
            Mount(TOOLS, tools.volume, read_only=True),
            Mount(STATE, owner=uid if uid.isdigit() else ""),
            Mount(BELL, snapshots.bell_folder(store) if token != "-" else "", True),
            # With `--init`, this makes our script the first process.
            Mount(_ENGINES_INIT, f"{tools.folder}/pid1", read_only=True),
        ]
        host = {
            "Init": True,
            **(host_ipc.in_its_place() if host_ipc.is_asked_for(self.request) else {}),
        }
        offered = {Mode.TRIAL: _FOR_A_TRIAL, Mode.DUMP: _FOR_A_TRIAL | FOR_A_DUMP}
        variables = {k: v for k, v in offered.get(mode, {}).items() if not self.facts.decides(k)}
        own_init = " init" if self.request.host.get("Init") else ""
        return Additions(mounts, variables | {INIT_VARIABLE: f"{mode} {token}{own_init}"}, host)

    def with_additions(self, added: Additions) -> CreateRequest:
        """Return the request with its caches, and with those."""
        request = self.planned.applied_to(self.request).changed(added.host)
        for mount in added.mounts:
            request = mount.added_to(request, selinux=self.planned.info.selinux)
        if added.health_check:
            own = request.body.get("Healthcheck") or {}
            request = request.changed(Healthcheck={**own, "Test": added.health_check})
        return request.with_variables(added.variables).with_labels(added.labels)

    def needs(self, hooks: Sequence[Hook] = ()) -> Needs:
        facts = self.planned.facts
        mounts = facts.container.mounts
        inputs = [
            mount.target
            for mount in mounts
            if mount.source and mount.target != "/dev"
            if not any(is_within(mount.target, top) for top in ("/proc", "/sys", DRIVER_BY_HAND))
        ]
        own_folders = ["/dev/shm", *self.planned.plan.throwaway, *self.image_volumes()]
        own_folders += [mount.target for mount in mounts if not mount.source]
        steps = [as_step(hook) for hook in hooks]
        timeout_s = self.planned.setup.settings.timeout or DEFAULT_TIMEOUT_S
        has_gpu = self.planned.has_gpu
        return Needs(inputs, own_folders, self.is_on_host_network, has_gpu, steps, timeout_s)

    def image_volumes(self) -> list[str]:
        """Return the image's VOLUME paths that no mount of the user's replaces."""
        facts = self.planned.facts
        taken = {mount.target for mount in facts.container.mounts}
        return [path for path in facts.image.volumes if path not in taken]


def as_step(hook: Hook) -> Step:
    asked = parse_request(hook.request)
    return Step(list(asked.command), asked.method, asked.port, asked.path, hook.body, hook.key)


def this_host() -> snapshot_key.Host:
    return snapshot_key.Host(os.uname().release, hosts.cpu_line())
