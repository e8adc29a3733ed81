"""Read a compose project: its file, those that it extends, and its env files."""

import os
import re
from typing import Any

from warmcontainer.engine import env_files
from warmcontainer.errors import InputError
from warmcontainer.generate import compose_config, compose_services
from warmcontainer.generate.compose_reading import documents_in, with_variables_of
from warmcontainer.generate.compose_services import Service, merged, normalised, without_resets
from warmcontainer.generate.compose_values import interpolate, parse_env_file
from warmcontainer.planner.container import Container, UserMount
from warmcontainer.text import yaml_files
from warmcontainer.text.text_files import read_text
from warmcontainer.text.yaml_nodes import expect

MAX_EXTENDS = 20


class ProjectFiles:
    """A Compose project, read from its files with the variables left in."""

    def __init__(self, path: str, *overrides: str) -> None:
        """Read the project. As in Compose, the paths in later files are relative to the first."""
        self.path, self.given_paths = path, (path, *overrides)
        self.warnings: list[str] = []
        self._files: dict[str, list[dict[str, Any]]] = {}
        self._variables = with_variables_of(os.path.join(os.path.dirname(path), ".env"), os.environ)
        self._own_names: set[str] = set()
        self._files[path] = documents = self._resolved_documents()
        names = (name for document in documents for name in self._services(document, path))
        self.service_names = [n for n in dict.fromkeys(names) if self._definitions(path, n)]
        if any("include" in document for document in documents):
            self.warnings.append(
                f"{path} has `include`, which only a working `docker compose` can follow; "
                "services from there are not covered"
            )
        if not self.service_names:
            raise InputError(
                f"{path} defines no services", fix="give the compose file that has `services:`"
            )
        folder_name = os.path.basename(os.path.dirname(os.path.abspath(path)))
        given = interpolate(
            expect(documents[-1].get("name"), str, f"{path}: name"), self._variables
        )
        name = self._variables.get("COMPOSE_PROJECT_NAME") or given or folder_name
        self.name = re.sub(r"[^a-z0-9_-]", "", name.lower()).lstrip("_-")
        self._variables["COMPOSE_PROJECT_NAME"] = self.name

    def _resolved_documents(self) -> list[dict[str, Any]]:
        """Return the project as Compose resolves it, or if Compose is missing or refuses, the
        files' own.
        """
        try:
            own = [document for given in self.given_paths for document in self._documents(given)]
        except yaml_files.NotYaml:  # Compose's YAML allows a little more than ours.
            if by_compose := compose_config.resolved(self.given_paths):
                self._own_names = set(self._services(by_compose, self.path))
                return [by_compose]
            raise
        self._own_names = {name for document in own for name in self._services(document, self.path)}
        by_compose = compose_config.resolved(self.given_paths)
        return [by_compose] if by_compose else own

    def is_in_one_file(self, name: str) -> bool:
        """Return whether the project is one file, which defines the service itself."""
        return name in self._own_names and not self.given_paths[1:]

    def service(self, name: str) -> Service:
        """Return one service, with `extends` and `!reset` applied."""
        values = without_resets(self._resolved(self.path, name, ()))
        return Service(name, f"{self.path}: service {name}", values, self._variables)

    def container_of(self, service: Service) -> tuple[Container, dict[str, str]]:
        """Return the service's container, and the file's spelling of each cache path with a
        variable.
        """
        from_files: dict[str, str | None] = {}
        for path, is_raw, is_required in service.items("env_file"):
            if os.path.isfile(path):
                from_files |= parse_env_file(read_text(path, env_files.MAX_BYTES), path, is_raw)
            elif is_required:
                self.warnings.append(
                    f"{service.where}: the env file {path} is not here; if it sets a cache "
                    "variable, remove that variable from the override"
                )
        borrowed: list[UserMount] = []
        for name, _, mode in (spec.partition(":") for spec in service.texts("volumes_from")):
            for mount in self.service(name).asked.mounts if name in self.service_names else ():
                borrowed.append(mount._replace(read_only=mount.read_only or mode == "ro"))
        return compose_services.container_of(service, from_files, borrowed)

    def _documents(self, path: str) -> list[dict[str, Any]]:
        if path not in self._files:
            self._files[path] = documents_in(path)
        return self._files[path]

    def _services(self, document: dict[str, Any], path: str) -> dict[str, Any]:
        return dict(expect(document.get("services"), dict, f"{path}: services"))

    def _definitions(self, path: str, name: str) -> list[Any]:
        """Return what each document of a file says of a service, from its last `!reset` on."""
        found: list[Any] = []
        for document in self._documents(path):
            services = expect(document.get("services"), dict, f"{path}: services")
            tag = getattr(services, "tags", {}).get(name)
            if tag or "services" in getattr(document, "tags", {}):
                found = []
            if name in services and tag != "!reset":
                found.append(services[name])
        return found

    def _resolved(self, path: str, name: str, seen: tuple[str, ...]) -> dict[str, Any]:
        """Return a service's values, merged with those of the service that it extends."""
        where = f"{path}: service {name}"
        if where in seen or len(seen) > MAX_EXTENDS:
            raise InputError(
                f"{where} extends itself, or more than {MAX_EXTENDS} services in a row",
                fix="break the chain of `extends`",
            )
        definitions = self._definitions(path, name)
        if not definitions:
            raise InputError(f"{where} is extended but not defined", fix="correct the `extends`")
        values: dict[str, Any] = {}
        tags: dict[str, str] = {}
        for definition in definitions:
            own, own_tags = normalised(definition, where), getattr(definition, "tags", {})
            if "env_file" in own:
                listed = expect(own["env_file"], list, f"{where}: env_file")
                own["env_file"] = [self._env_file(item, path, where) for item in listed]
            values, tags = merged(values, own, own_tags), tags | own_tags
        extends = values.pop("extends", None)
        if extends is None:
            return values
        if isinstance(extends, str):
            extends = {"service": extends}
        extends = expect(extends, dict, f"{where}: extends")
        file, base = (
            self._text(extends.get(key), f"{where}: extends") for key in ("file", "service")
        )
        base_values = self._resolved(self._beside(path, file), base, (*seen, where))
        return dict(merged(base_values, values, tags))

    def _env_file(self, item: Any, path: str, where: str) -> tuple[str, bool, bool]:
        """Return an `env_file` item's path, whether it is raw, and whether it is required."""
        entry = item if isinstance(item, dict) else {"path": item}
        keys = ("path", "format", "required")
        name, form, required = (self._text(entry.get(key), f"{where}: env_file") for key in keys)
        return self._beside(path, name), form == "raw", required.lower() != "false"

    def _text(self, value: Any, where: str) -> str:
        """Return a single value with its variables filled in."""
        return interpolate(expect(value, str, where), self._variables)

    def _beside(self, path: str, name: str) -> str:
        """Return the path of a file that another names. No name means that file itself."""
        if "\0" in name:
            raise InputError(f"{path}: {name!r} is not a file name", fix="correct it")
        found = os.path.join(os.path.dirname(path) or ".", os.path.expanduser(name))
        return found if name else path
