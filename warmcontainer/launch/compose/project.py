"""A project as `compose config` prints it, in which each `$` is doubled."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from warmcontainer.engine.client import Engine
from warmcontainer.launch.compose.line import ComposeLine
from warmcontainer.launch.compose.prefetch import Prefetch
from warmcontainer.planner.compose_service import read_service
from warmcontainer.planner.container import Container, UserMount, service_wants_gpu
from warmcontainer.planner.facts import Image

_MAX_SECRET_BYTES = 64 << 10


class Project:
    """The services that a line works on: the named or active ones, and those that they need."""

    def __init__(self, line: ComposeLine, config: str, engine: Engine, prefetch: Prefetch) -> None:
        self.line, self.config, self.engine = line, config, engine
        self._document = json.loads(config)
        self.name: str = self._document["name"]
        self.services: dict[str, Mapping[str, Any]] = dict(self._document.get("services") or {})
        self._all_services = dict(self.services)
        if line.is_on("--no-deps") and line.named_services:
            self.services = {name: self.services[name] for name in line.named_services}
        fetched = prefetch.result(self.name)
        self.containers = fetched.containers
        self._images = {(reference, ""): image for reference, image in fetched.images.items()}

    def reference_of(self, name: str) -> str:
        """Return the name of a service's image.

        Compose names an image that it builds after the project and the service.
        """
        is_old_style = self.line.is_on("--compatibility")
        is_old_style = is_old_style or os.environ.get("COMPOSE_COMPATIBILITY") in ("1", "true")
        built = f"{self.name}{'_' if is_old_style else '-'}{name}"
        return as_text(self._all_services[name].get("image")) or built

    def image_of(self, name: str) -> Image | None:
        """Return the service's image, or None if the engine lacks it."""
        platform = self.services[name].get("platform")
        key = (self.reference_of(name), platform or os.environ.get("DOCKER_DEFAULT_PLATFORM", ""))
        if key not in self._images:
            self._images[key] = self.engine.image(*key)
        return self._images[key]

    def forget_images(self) -> None:
        """Make `image_of` ask the engine again, after a pull or a build."""
        self._images.clear()

    def wants_caches(self, name: str) -> bool:
        """Return whether `--warm-service` names the service, or without that flag, whether it asks
        for a GPU.
        """
        if chosen := self.line.chosen_services:
            return name in chosen
        return service_wants_gpu(self._read(name))

    def replicas_of(self, name: str) -> int:
        """Return how many containers the service asks for."""
        service = self.services[name]
        return int(service.get("scale", service.get("deploy", {}).get("replicas", 1)))

    def networks_of(self, name: str) -> list[str]:
        """Return the engine's names for the networks of a service."""
        defined = self._document.get("networks") or {}
        return [as_text(defined[key]["name"]) for key in self.services[name].get("networks") or ()]

    def container_of(self, name: str) -> Container:
        """Return what the service asks of its container, with borrowed mounts and its secrets."""
        service, container = self.services[name], self._read(name)
        borrowed: list[UserMount] = []
        others = []
        for spec in service.get("volumes_from", ()):
            lender = spec.removeprefix("service:").partition(":")[0]
            if spec.startswith("container:"):
                others.append(spec.removeprefix("container:"))
            elif lender in self._all_services:
                borrowed += self._read(lender).mounts
        secrets = (self._secret(row["source"]) for row in service.get("secrets", ()))
        return container._replace(
            mounts=(*borrowed, *container.mounts),
            volumes_from=tuple(others),
            secrets=tuple(secrets),
        )

    def _read(self, name: str) -> Container:
        """Return what the service's own definition asks of its container."""
        service = self._all_services[name]
        variables = service.get("environment") or {}
        return read_service(service, as_text, self._source_of)._replace(
            image=self.reference_of(name),
            user=as_text(service.get("user")),
            env={
                key: None if value is None else as_text(value) for key, value in variables.items()
            },
            workdir=as_text(service.get("working_dir")),
        )

    def _source_of(self, section: str, name: str) -> str:
        """Return a volume's name on the engine, or the file of a config or secret."""
        definition = (self._document.get(section) or {}).get(name) or {}
        if section == "volumes":
            return as_text(definition.get("name")) or name
        # Content that is given inline has no file, and is a part of the service's own definition.
        return as_text(definition.get("file")) or f"{section}:{name}"

    def _secret(self, name: str) -> str:
        """Return the text of a secret, from its variable or its file."""
        definition = self._document["secrets"][name]
        if variable := definition.get("environment"):
            return os.environ.get(variable) or self._variables.get(variable, "")
        try:
            with open(as_text(definition.get("file")), "rb") as file:
                return os.fsdecode(file.read(_MAX_SECRET_BYTES)).removeprefix("\ufeff")
        except OSError:
            return ""  # It still makes the container's entries private.

    @functools.cached_property
    def _variables(self) -> dict[str, str]:
        return self.line.variables()


def as_text(value: object, _key: str = "") -> str:
    """Return a value of `compose config` as the container gets it."""
    return "" if value is None else str(value).replace("$$", "$")
