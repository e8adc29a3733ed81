"""What a compose service asks of its container. Its values are still as the file spells them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmcontainer.generate.compose_values import has_variables, interpolate
from warmcontainer.generate.deployment import GPU_VARIABLE
from warmcontainer.planner import kinds
from warmcontainer.planner.compose_service import read_service
from warmcontainer.planner.container import (
    VISIBLE_DEVICES,
    Container,
    UserMount,
    clean_path,
    service_wants_gpu,
)
from warmcontainer.text.yaml_nodes import expect

_CACHE_VARIABLES = {kind.variable for kind in kinds.KINDS}
_GPU_KEYS = (
    "gpus",
    "runtime",
    "devices",
    "group_add",
    "cpus",
    "cpuset",
    "cpu_quota",
    "cpu_period",
    "mem_limit",
)


class Service(NamedTuple):
    """One service of a project's files."""

    name: str
    where: str
    """For messages."""
    values: Mapping[str, Any]
    """With `extends` applied, in the forms that `normalised` gives."""
    variables: Mapping[str, str]

    def spelled(self, key: str) -> str:
        """Return a single value with its variables left as they are."""
        return str(expect(self.values.get(key), str, f"{self.where}: {key}"))

    def text(self, key: str) -> str:
        """Return a single value with its variables filled in."""
        return interpolate(self.spelled(key), self.variables)

    def texts(self, key: str) -> list[str]:
        """Return a list of values with their variables filled in."""
        return [self._text(item, key) for item in self.items(key)]

    def items(self, key: str) -> list[Any]:
        """Return a list as it stands in the file."""
        return list(expect(self.values.get(key), list, f"{self.where}: {key}"))

    def nested(self, *keys: str) -> Any:
        """Return the value at a path of keys, or None."""
        value: Any = self.values
        for depth, key in enumerate(keys):
            value = expect(value, dict, f"{self.where}: {'.'.join(keys[:depth])}").get(key)
        return value

    def _text(self, value: Any, key: str) -> str:
        return interpolate(expect(value, str, f"{self.where}: an item of {key}"), self.variables)

    @property
    def asked(self) -> Container:
        """The mounts, command, stdin and GPUs that it asks for."""
        lists = {
            key: self.items(key) for key in ("tmpfs", "volumes", "configs", "secrets", "devices")
        }
        self.nested("deploy", "resources", "reservations", "devices")  # This checks their types.
        return read_service({**self.values, **lists}, self._text)

    @property
    def wants_gpu(self) -> bool:
        """Whether it asks for a GPU.

        Env files do not count: one is often shared with services that could run no step.
        """
        env = {
            name: self.variables.get(name) if value is None else self._text(value, "environment")
            for name, value in self.values.get("environment", {}).items()
            if name == VISIBLE_DEVICES
        }
        return service_wants_gpu(self.asked._replace(env=env))

    @property
    def gpu_settings(self) -> dict[str, Any]:
        """What gives another service the same GPU, driver and limits, as the file spells it."""
        found = {key: self.values.get(key) for key in _GPU_KEYS}
        if resources := self.nested("deploy", "resources"):
            found["deploy"] = {"resources": resources}
        env = self.values.get("environment", {})
        found["environment"] = {name: env[name] for name in env if GPU_VARIABLE.fullmatch(name)}
        found["volumes"] = [
            f"{mount.source}:{mount.target}:ro"
            for spec in self.items("volumes")
            for mount in read_service({"volumes": [spec]}, self._text).mounts
            if mount.source.startswith("/")
            and not has_variables(str(spec))
            and re.search("nvidia|cuda", mount.source + mount.target)
        ]
        return {key: value for key, value in found.items() if value}


def normalised(values: Any, where: str) -> dict[str, Any]:
    """Return a service's values in one form for each key that has several, less those that are
    `!reset`.
    """
    tags = getattr(values, "tags", {})
    found = {k: v for k, v in expect(values, dict, where).items() if tags.get(k) != "!reset"}
    for key in ("tmpfs", "env_file"):
        if isinstance(found.get(key), str):
            found[key] = [found[key]]
    for key in ("environment", "networks"):
        if isinstance(found.get(key), list):
            items = (expect(item, str, f"{where}: an item of {key}") for item in found[key])
            pairs = (item.partition("=") for item in items)
            found[key] = {name: value if equals else None for name, equals, value in pairs}
        elif key in found:
            found[key] = expect(found[key], dict, f"{where}: {key}")
    return found


def merged(base: Any, over: Any, tags: Mapping[str, str] | None = None) -> Any:
    """Return `over` laid on `base`.

    Mappings merge and lists grow, but for the keys that `tags` marks.
    """
    if isinstance(base, list) and isinstance(over, list):
        return base + over
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    tags = getattr(over, "tags", {}) if tags is None else tags
    result = {key: value for key, value in base.items() if key not in tags}
    for key, value in over.items():
        if tags.get(key) != "!reset":
            result[key] = merged(result.get(key), value)
    return result


def without_resets(value: Any) -> Any:
    """Return nested mappings without the keys that are `!reset`."""
    if not isinstance(value, dict):
        return value
    tags = getattr(value, "tags", {})
    return {key: without_resets(item) for key, item in value.items() if tags.get(key) != "!reset"}


def container_of(
    service: Service, from_env_files: Mapping[str, str | None], borrowed: list[UserMount]
) -> tuple[Container, dict[str, str]]:
    """Return the container, and the file's own spelling of each cache path that comes from a
    variable.

    Other values that come from variables are None: they are the user's, and unknown to us.
    """
    env: dict[str, str | None] = {}
    spellings = {}
    inline = service.values.get("environment", {})
    workdir_varies = has_variables(service.spelled("working_dir"))
    for name, value in {**from_env_files, **inline}.items():
        if has_variables(name):  # A whole `NAME=VALUE` may be one variable.
            whole = name if value is None else f"{name}={value}"
            env |= {interpolate(whole, v).partition("=")[0]: None for v in (service.variables, {})}
            continue
        env[name] = None
        if value is None:
            continue
        text = interpolate(expect(value, str, f"{service.where}: {name}"), service.variables)
        if not has_variables(value):
            is_relative_to_unknown = (
                workdir_varies and name in _CACHE_VARIABLES and not text.startswith(("/", "-"))
            )
            env[name] = None if is_relative_to_unknown else text
        elif name in _CACHE_VARIABLES:
            # An env file's variables may be ones that only that file defines.
            if name in inline and text.startswith("/"):
                env[name], spellings[clean_path(text)] = text, value
        elif name.startswith("CUDA_CACHE_"):
            env[name] = text or None
    if has_variables(service.spelled("user")):
        env.setdefault("USER", None)
    # Only the file's own defaults count here, so that nothing of this shell is written out.
    asked = service.asked
    container = asked._replace(
        image=service.text("image") or service.name,
        user=interpolate(service.spelled("user"), {}),
        env=env,
        mounts=(*borrowed, *asked.mounts),
        workdir=interpolate(service.spelled("working_dir"), {}),
    )
    return container, spellings
