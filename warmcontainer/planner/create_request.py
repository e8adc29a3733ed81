"""The engine's request to create a container, in which the CLI, Compose and the SDK all end."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from warmcontainer.planner import container as containers
from warmcontainer.planner.container import NAMELESS, Container, UserMount, clean_path, parse_volume
from warmcontainer.planner.facts import Image

# What must stay unique to the user's container, or would tie up their terminal.
_IDENTITY = (
    *("Labels", "MacAddress", "AttachStdin", "OpenStdin", "StdinOnce", "Tty", "ConsoleSize"),
    *("PortBindings", "PublishAllPorts", "RestartPolicy", "AutoRemove", "ContainerIDFile"),
)


class CreateRequest(NamedTuple):
    """One container, as the Engine API describes it."""

    body: Mapping[str, Any]
    platform: str = ""

    @classmethod
    def as_sent(cls, body: Mapping[str, Any], query: str) -> "CreateRequest":
        return cls(body, dict(parse_qsl(query)).get("platform", ""))

    @classmethod
    def from_inspect(cls, details: Mapping[str, Any]) -> "CreateRequest":
        """Return the request of an existing container. It includes what its image has set."""
        return cls({**details["Config"], "HostConfig": details["HostConfig"]})

    @property
    def image(self) -> str:
        return str(self.body.get("Image") or "")

    @property
    def host(self) -> Mapping[str, Any]:
        return self.body.get("HostConfig") or {}

    @property
    def labels(self) -> Mapping[str, str]:
        return self.body.get("Labels") or {}

    @property
    def env(self) -> dict[str, str | None]:
        """Its variables. None removes the image's value."""
        pairs = (line.partition("=") for line in self.body.get("Env") or ())
        return {name: value if equals else None for name, equals, value in pairs}

    @property
    def networks(self) -> Mapping[str, Any]:
        return (self.body.get("NetworkingConfig") or {}).get("EndpointsConfig") or {}

    def health_check(self, image: Image) -> list[str]:
        """Return the check that counts, in the form of Docker's `Test`. Empty if there is none."""
        test = (self.body.get("Healthcheck") or {}).get("Test") or image.health_check
        return [] if test and test[0] == "NONE" else list(test)

    def changed(self, host: Mapping[str, Any] = {}, **fields: Any) -> "CreateRequest":
        """Return the request with other fields, and with those of `host` in its HostConfig."""
        return self._replace(body={**self.body, **fields, "HostConfig": {**self.host, **host}})

    def with_variables(self, variables: Mapping[str, str]) -> "CreateRequest":
        env = {**self.env, **variables}
        return self.changed(Env=[k if v is None else f"{k}={v}" for k, v in env.items()])

    def with_labels(self, labels: Mapping[str, str]) -> "CreateRequest":
        return self.changed(Labels={**self.labels, **labels})

    def additions_to(self, original: "CreateRequest") -> dict[str, list[str]]:
        """Return the names of the variables, and the paths of the mounts, that this one adds."""
        targets = [{mount.target for mount, _ in each.mounts()} for each in (self, original)]
        variables = dict(self.env.items() - original.env.items())
        return {"variables": sorted(variables), "mounts": sorted(targets[0] - targets[1])}

    def without(self, additions: Mapping[str, list[str]]) -> "CreateRequest":
        """Take out again what `additions_to` has listed."""
        host, targets = self.host, additions["mounts"]
        lines = self.body.get("Env") or ()
        kept = {
            "Binds": [b for b in host.get("Binds") or () if parse_volume(b).target not in targets],
            "Mounts": [item for item in host.get("Mounts") or () if item["Target"] not in targets],
            "Tmpfs": {k: v for k, v in (host.get("Tmpfs") or {}).items() if k not in targets},
        }
        env = [line for line in lines if line.partition("=")[0] not in additions["variables"]]
        return self.changed(kept, Env=env)

    def anonymous(self, keeps_streams: bool = False) -> "CreateRequest":
        """Return it without its ports, addresses and terminal, so that it can run beside itself."""
        dropped = set(_IDENTITY) - ({"Tty", "OpenStdin"} if keeps_streams else set())
        body = {name: value for name, value in self.body.items() if name not in dropped}
        body["HostConfig"] = {k: v for k, v in self.host.items() if k not in _IDENTITY}
        body["NetworkingConfig"] = {
            "EndpointsConfig": {
                name: {key: (joined or {}).get(key) for key in ("Links", "DriverOpts")}
                for name, joined in self.networks.items()
            }
        }
        return self._replace(body=body)

    def container(self, image: Image = Image()) -> Container:  # noqa: B008
        """Return what it asks of a container of this image."""
        body, host = self.body, self.host
        entrypoint, command = body.get("Entrypoint"), body.get("Cmd") or ()
        if entrypoint == [] and not command:  # Unlike [""], this keeps the image's command.
            command = image.command
        container = Container(
            image=self.image,
            user=body.get("User") or "",
            env=self.env,
            mounts=tuple(mount for mount, _ in self.mounts()),
            workdir=body.get("WorkingDir") or "",
            entrypoint=None if entrypoint is None else tuple(entrypoint if any(entrypoint) else ()),
            command=tuple(command),
            runtime=host.get("Runtime") or "",
            annotates_gpu=any(
                containers.is_gpu_annotation(f"{name}={value}")
                for name, value in (host.get("Annotations") or {}).items()
            ),
            volumes_from=tuple(host.get("VolumesFrom") or ()),
            interactive=bool(body.get("OpenStdin")),
            is_removed_at_exit=bool(host.get("AutoRemove")),
        )
        return containers.with_gpu_requests(container, bool(self.gpu_requests()), self.devices())

    def mounts(self) -> Iterator[tuple[UserMount, Mapping[str, Any]]]:
        """Yield each mount, with its item of `Mounts` if it is given there."""
        has_driver = self.host.get("VolumeDriver") not in (None, "", "local")
        bound = [*map(parse_volume, self.host.get("Binds") or ())]
        for mount in bound:
            yield mount, {}
        for target in map(clean_path, self.body.get("Volumes") or ()):
            if all(mount.target != target for mount in bound):
                yield UserMount(target, NAMELESS if has_driver else ""), {}
        for item in self.host.get("Mounts") or ():
            has_backing = any(
                ((item.get("VolumeOptions") or {}).get("DriverConfig") or {}).values()
            )
            source = item.get("Source") or (NAMELESS if has_backing else "")
            yield UserMount(clean_path(item["Target"]), source, bool(item.get("ReadOnly"))), item
        for target in self.host.get("Tmpfs") or ():
            yield UserMount(clean_path(target)), {}

    def gpu_requests(self) -> list[Mapping[str, Any]]:
        """Return the device requests that `--gpus` makes."""
        return [
            request
            for request in self.host.get("DeviceRequests") or ()
            if (request.get("Count") or request.get("DeviceIDs"))
            and re.search("gpu|nvidia", f"{request.get('Driver')} {request.get('Capabilities')}")
            and request.get("Driver") != "cdi"
        ]

    def devices(self) -> list[str]:
        """Return its other devices as `--device` values: HOST[:CONTAINER][:MODE], or a name."""
        found = []
        for device in self.host.get("Devices") or ():
            paths = dict.fromkeys([device["PathOnHost"], device["PathInContainer"]])
            found.append(":".join([*paths, device["CgroupPermissions"]]).removesuffix(":rwm"))
        for request in self.host.get("DeviceRequests") or ():
            if request not in self.gpu_requests():
                found += request.get("DeviceIDs") or ()
        return found
