"""What is known before a container starts. `plan.make_plan` decides from these alone."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from warmcontainer.planner.container import Container, UserMount, covering
from warmcontainer.text.enums import TextEnum


class Gpu(NamedTuple):
    """One GPU, as NVML describes it."""

    name: str
    arch: int
    """90 for sm_90."""
    uuid: str = ""
    memory_bytes: int = 0
    persistence: bool | None = None


class Machine(NamedTuple):
    """The host that containers run on. Empty where it has no GPU, or is out of sight."""

    driver: str = ""
    gpus: tuple[Gpu, ...] = ()
    cpu_model: str = ""
    gpu_problem: str = ""
    """Why a host with a driver lists no GPU."""
    remote: str = ""
    """The engine's address, if it cannot see this host's folders."""
    amd_targets: tuple[str, ...] = ()
    """Such as `gfx942`. Only on a host without NVIDIA's driver, beside which it is mostly idle."""

    @property
    def archs(self) -> list[int]:
        return sorted({gpu.arch for gpu in self.gpus})

    @property
    def arch_names(self) -> str:
        return "+".join([*(f"sm_{arch}" for arch in self.archs), *self.amd_targets])

    @property
    def names_by_arch(self) -> dict[int, str]:
        return {gpu.arch: gpu.name for gpu in self.gpus}

    @property
    def gpu_models(self) -> str:
        return "+".join([*sorted({gpu.name for gpu in self.gpus}), *self.amd_targets])


_CONFIGURATION = ("Env", "User", "WorkingDir", "Entrypoint", "Cmd", "Labels", "Volumes")


class Image(NamedTuple):
    """An image's identity and configuration."""

    id: str = ""
    """The engine's. Behind a `#` follows the platform, for another than the engine would take."""
    tags: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    user: str = ""
    workdir: str = ""
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    labels: Mapping[str, str] = {}
    architecture: str = ""
    size_bytes: int | None = None
    health_check: tuple[str, ...] = ()
    """`CMD` or `CMD-SHELL`, and then its words. Empty if it has none."""
    build: str = ""
    """A digest of its layers and configuration: the same on every engine that lists those."""
    volumes: tuple[str, ...] = ()
    content: str = ""
    """A digest of its files, user, working folder and volumes. Labels do not change it."""

    @classmethod
    def from_inspect(cls, details: Mapping[str, Any]) -> "Image":
        """Read what `docker image inspect` gives."""
        config = details.get("Config") or {}
        layers = (details.get("RootFS") or {}).get("Layers")
        content = [
            layers,
            details.get("Architecture"),
            *(config.get(k) or "" for k in _CONFIGURATION),
        ]
        seen = [*content[:2], *(config.get(k) or "" for k in ("User", "WorkingDir", "Volumes"))]
        health_check = (config.get("Healthcheck") or {}).get("Test") or ["NONE"]
        return cls(
            build=hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest(),
            content=hashlib.sha256(json.dumps(seen, sort_keys=True).encode()).hexdigest(),
            id=details["Id"],
            tags=tuple(details.get("RepoTags") or ()),
            env=dict(line.split("=", 1) for line in config.get("Env") or () if "=" in line),
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "",
            entrypoint=tuple(config.get("Entrypoint") or ()),
            command=tuple(config.get("Cmd") or ()),
            labels=config.get("Labels") or {},
            architecture=details.get("Architecture") or "",
            size_bytes=details.get("Size") or None,
            volumes=tuple(path.rstrip("/") for path in config.get("Volumes") or ()),
            health_check=() if health_check[0] == "NONE" else tuple(health_check),
        )


class Account(NamedTuple):
    """The user that a container runs as, from the image's passwd file."""

    uid: str = "0"
    name: str = "root"
    """Empty if the image's passwd file lacks the uid."""
    home: str = "/root"


class Shipped(TextEnum):
    """What an image holds at a path, where it holds anything."""

    FILES = "files"
    DRIVER_ENTRIES = "driver-entries"
    NOT_A_CACHE = "not-a-cache"


class Facts(NamedTuple):
    """All that a plan is decided from. `prepare.plan_container` gathers it."""

    container: Container
    image: Image = Image()
    machine: Machine = Machine()
    account: Account = Account()
    shipped: Mapping[str, Shipped] = {}
    """Of `plan.paths_to_probe`, those that hold something in the image, and what."""
    frameworks: Mapping[str, str] = {}
    """Versions by framework, once the image has been scanned."""
    miscomputing_libraries: str = ""
    """See `Inventory.miscomputing_libraries`."""
    server_plugin: str = ""
    """See `Inventory.server_plugin`."""
    real_paths: Mapping[str, str] = {}
    """Where the image's links lead, for the paths that have one. Empty for one below a file."""
    filled_by_user: Collection[str] = ()
    """The default places that lie in a mount of the user's, and may hold something there."""
    outdated_bakes: Collection[str] = ()
    """The kinds that were baked in below a later layer, which may have changed their sources."""
    python: str = ""
    """Names the image's Python and C library, which is all that self-checking entries depend on."""
    bytecode_hook: str = ""
    """Where templates/sitecustomize belongs in the standard library, if there is one."""
    interpreter: str = ""
    """The path of the Python whose library that is."""
    may_lack_bytecode: bool = True
    """False once a scan has found that the image ships its .pyc files."""
    holds_library: Mapping[str, bool] = {}
    """By target, whether each mount that can be seen holds one of `safety.PACKAGES`."""
    sources: str = ""
    """A digest of the mounted source files, if there are any and an enabled kind needs it."""
    used_before: Collection[str] = ()
    """The kinds of which the cache shows that this image's containers use them."""
    store_problem: str = ""
    """Why the store can hold only the driver's cache, as a warning."""
    store_is_full: bool = False
    damaged: Collection[str] = ()
    """The kinds with a cut-off file that cannot be removed while other containers run."""

    def real(self, path: str) -> str:
        """Return where a container's path leads, with the image's links followed."""
        return self.real_paths.get(path, path)

    def mount_over(self, path: str) -> UserMount | None:
        """Return the user's mount that a path lies in, with the image's links followed, or None."""
        mounts = (m._replace(target=self.real(m.target)) for m in self.container.mounts)
        return covering(self.real(path), (mount for mount in mounts if mount.target))

    def decides(self, variable: str) -> bool:
        """Return whether the user or the image has set the variable, or has removed it."""
        return variable in self.container.env or variable in self.image.env

    @property
    def env(self) -> dict[str, str]:
        """The container's variables, the image's included."""
        merged = {**self.image.env, **self.container.env}
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def user(self) -> str:
        """The name or number that the container starts as, without a group."""
        return (self.container.user or self.image.user).partition(":")[0] or "0"

    @property
    def workdir(self) -> str:
        return self.container.workdir or self.image.workdir or "/"

    @property
    def argv(self) -> tuple[str, ...]:
        """What the container executes. A new entrypoint also drops the image's command."""
        if self.container.entrypoint is not None:
            return self.container.entrypoint + self.container.command
        return self.image.entrypoint + (self.container.command or self.image.command)


def find_account(user: str, passwd: str) -> Account:
    """Look a user's name or uid up in the text of a passwd file."""
    for line in passwd.splitlines():
        fields = line.split(":")
        if len(fields) >= 6 and user in (fields[0], fields[2]):
            return Account(fields[2], fields[0], fields[5] or "/")
    return Account() if user in ("0", "root") else Account(user, "", "/")
