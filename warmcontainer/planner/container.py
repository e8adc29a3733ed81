"""What a user asks of a container, whether by flags, a request or a deployment file."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from warmcontainer.arguments.run_args import RunArgs, is_true
from warmcontainer.planner.kind import ROOT

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
NAMELESS = "(nameless)"
"""The source of a volume that has no name, but a device or a driver that gives it content."""
_CDI_GPU = re.compile(r"[\w.-]*nvidia\.com/[\w.-]+=")
_AMD_GPU = re.compile(r"/dev/kfd(:|$)|amd\.com/gpu=")
# The kernel's files, sockets, the driver's libraries, and the usual files of /etc.
_NO_INPUT = re.compile(
    rf"/(dev(?!/shm)|proc|sys|usr/local/nvidia|tmp/\.X11-unix|{ROOT[1:]})(/.*)?|.*\.sock"
    r"|/etc/(passwd|group|hosts|localtime|timezone|resolv\.conf|machine-id|ssl/certs(/.*)?)"
)


class UserMount(NamedTuple):
    """A mount that the user gives the container."""

    target: str
    source: str = ""
    """A host path or a volume's name. Empty for what ends with the container."""
    read_only: bool = False


class Container(NamedTuple):
    """The options of one container that a plan depends on."""

    image: str
    user: str = ""
    env: Mapping[str, str | None] = {}
    """None removes the image's value, as a bare `-e NAME` does when the host lacks NAME."""
    mounts: tuple[UserMount, ...] = ()
    workdir: str = ""
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] = ()
    runtime: str = ""
    asks_for_gpu: bool = False
    volumes_from: tuple[str, ...] = ()
    interactive: bool = False
    gpu_by_hand: bool = False
    """Whether it asks only by device files, which NVIDIA's toolkit knows nothing of."""
    annotates_gpu: bool = False
    asks_for_amd: bool = False
    """The fields above are of NVIDIA's GPUs only."""
    is_removed_at_exit: bool = False
    secrets: tuple[str, ...] = ()
    """The text of each Compose secret that it gets."""

    @property
    def input_mounts(self) -> list[UserMount]:
        """The mounts that can bring in code or data. A tmpfs cannot, since it starts empty."""
        return [m for m in self.mounts if m.source and not _NO_INPUT.fullmatch(m.target)]


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies below it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def clean_path(path: str, workdir: str = "/") -> str:
    """Return a container's path as an absolute one, without `.` and `..`."""
    return "/" + posixpath.normpath(posixpath.join(workdir or "/", path)).lstrip("/")


def covering(path: str, mounts: Iterable[UserMount]) -> UserMount | None:
    """Return the innermost of the mounts that `path` lies in, or None."""
    above = [mount for mount in mounts if is_within(path, mount.target)]
    return max(above, key=lambda mount: len(mount.target), default=None)


def is_gpu_device(device: str) -> bool:
    """Return whether a `--device` value, a CDI name or `HOST[:CONTAINER[:MODE]]`, names a GPU."""
    return (
        device.startswith("/dev/nvidia") or ":/dev/nvidia" in device or bool(_CDI_GPU.match(device))
    )


def is_gpu_annotation(text: str) -> bool:
    """Return whether an annotation, as NAME=VALUE, asks for a GPU by its CDI name."""
    return bool(re.match(r"cdi\.k8s\.io/[^=]*=.*nvidia\.com/", text))


def with_gpu_requests(container: Container, asks: bool, devices: Iterable[str]) -> Container:
    """Return the container with its GPU fields set.

    `asks` is whether it has `--gpus`, or the like.
    """
    devices = list(devices)
    gpus = list(filter(is_gpu_device, devices))
    is_amd = container.runtime == "amd" or any(map(_AMD_GPU.match, devices))
    by_hand = bool(gpus) and not asks and not any(map(_CDI_GPU.match, gpus))
    return container._replace(
        asks_for_gpu=asks or bool(gpus), gpu_by_hand=by_hand, asks_for_amd=is_amd
    )


def with_service_gpus(
    container: Container, gpus: object, reserved: object, devices: Iterable[str]
) -> Container:
    """Set the GPU fields from a Compose service's `gpus`, reservations and `devices`."""
    asks = gpus or re.search("gpu|nvidia", str(reserved).lower())
    return with_gpu_requests(container, bool(asks), devices)


def service_wants_gpu(container: Container) -> bool:
    """Return whether a Compose service asks for a GPU.

    A variable alone does so where NVIDIA's runtime is the engine's default.
    """
    env = {VISIBLE_DEVICES: container.env.get(VISIBLE_DEVICES) or ""}
    return (
        container.asks_for_gpu
        or container.asks_for_amd
        or "nvidia" in container.runtime
        or shows_gpus(env)
    )


def shows_gpus(env: Mapping[str, str]) -> bool:
    """Return whether these variables make NVIDIA's runtime expose a GPU.

    The oldest images ask by CUDA_VERSION alone.
    """
    is_old = env.get("CUDA_VERSION") and not env.get("NVIDIA_REQUIRE_CUDA")
    devices = set(env.get(VISIBLE_DEVICES, "all" if is_old else "").replace(",", " ").split())
    return bool(devices) and not devices & {"void", "none"}


def has_toolkit_gpu(container: Container, env: Mapping[str, str], default_runtime: str) -> bool:
    """Return whether NVIDIA's toolkit will give the container a GPU. `env` includes the image's."""
    if container.asks_for_gpu and not container.gpu_by_hand:
        return True
    is_nvidia = "nvidia" in (container.runtime or default_runtime)
    return is_nvidia and (container.annotates_gpu or shows_gpus(env))


def has_gpu(container: Container, env: Mapping[str, str], default_runtime: str) -> bool:
    """Return whether the container gets a GPU, from the toolkit or by device files."""
    return container.asks_for_gpu or has_toolkit_gpu(container, env, default_runtime)


def from_args(args: RunArgs, env_files: Iterable[str], host_env: Mapping[str, str]) -> Container:
    """Read a `docker run` line. `env_files` holds the text of each `--env-file`, in order."""
    env: dict[str, str | None] = {}
    for text in env_files:
        env |= parse_env_file(text, host_env)
    for assignment in args.values("--env"):
        name, equals, value = assignment.partition("=")
        env[name] = value if equals else host_env.get(name)
    entrypoint = args.last("--entrypoint")
    volumes = [*map(parse_volume, args.values("--volume"))]
    if args.last("--volume-driver") not in (None, "", "local"):
        volumes = [volume._replace(source=volume.source or NAMELESS) for volume in volumes]
    container = Container(
        image=args.image,
        user=args.last("--user") or "",
        env=env,
        mounts=(
            *volumes,
            *map(_parse_mount, args.values("--mount")),
            *(UserMount(clean_path(spec.split(":")[0])) for spec in args.values("--tmpfs")),
        ),
        workdir=args.last("--workdir") or "",
        entrypoint=None if entrypoint is None else tuple(filter(None, [entrypoint])),
        command=args.command,
        runtime=args.last("--runtime") or "",
        annotates_gpu=any(map(is_gpu_annotation, args.values("--annotation"))),
        volumes_from=tuple(args.values("--volumes-from")),
        interactive=args.is_on("--interactive"),
        is_removed_at_exit=args.is_on("--rm"),
    )
    asks = any(
        not re.search(r"(^|,)(count=)?0(,|$)", text) or "device=" in text
        for text in args.values("--gpus")
    )
    return with_gpu_requests(container, asks, args.values("--device"))


def parse_env_file(text: str, host_env: Mapping[str, str]) -> dict[str, str]:
    """Read an env file as Docker does: no quoting, and a bare name takes the host's value."""
    env = {}
    for line in text.removeprefix("\ufeff").split("\n"):
        name, equals, value = line.removesuffix("\r").lstrip().partition("=")
        if name and not name.startswith("#") and (equals or name in host_env):
            env[name] = value if equals else host_env[name]
    return env


def parse_volume(spec: str) -> UserMount:
    """Read `[SOURCE:]TARGET[:OPTIONS]`."""
    fields = spec.split(":")
    if len(fields) == 1:
        return UserMount(clean_path(spec))
    return UserMount(clean_path(fields[1]), fields[0], "ro" in ",".join(fields[2:]).split(","))


def mount_fields(spec: str) -> dict[str, str | None]:
    """Read a `--mount` value, which is one line of CSV, under the fields' main names."""
    import csv

    names = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}
    fields: dict[str, str | None] = {}
    for field in next(csv.reader([spec]), []):
        name, equals, value = field.partition("=")
        fields[names.get(name.lower(), name.lower())] = value if equals else None
    return fields


def _parse_mount(spec: str) -> UserMount:
    """Read a `--mount` value."""
    fields = mount_fields(spec)
    has_backing = "volume-opt" in fields or "volume-driver" in fields
    return UserMount(
        clean_path(fields.get("target") or ""),
        fields.get("source") or (NAMELESS if has_backing else ""),
        "readonly" in fields and is_true(fields["readonly"]),
    )
