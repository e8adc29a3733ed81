"""Every setting, how its text is read, and which source wins."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Generic, NamedTuple, TypeVar

from warmcontainer.arguments.run_args import Flag
from warmcontainer.config.server_options import parse_probe, parse_request
from warmcontainer.config.warm_up_command import parse_warm_up
from warmcontainer.errors import UsageError
from warmcontainer.planner import kinds
from warmcontainer.planner.keys import split_reference
from warmcontainer.planner.kind import Kind, Scope
from warmcontainer.text.units import parse_duration, parse_size

_T = TypeVar("_T")
_ALSO_ENABLE = "also_enable"
"""The key of `--warm-enable`, which adds to the `enable` setting and does not replace it."""
REQUEST_LISTS = ("requests", "before_snapshot", "after_restore")
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def read_switch(text: str) -> bool:
    """Read true or false, in any of the usual spellings."""
    if text.strip().lower() not in _YES + _NO:
        raise ValueError(f"{text!r} is not true or false")
    return text.strip().lower() in _YES


def _read_count(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,6}\s*", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _read_name(text: str) -> str:
    if len(text) > 255 or not text.isprintable():
        raise ValueError(f"{text!r} is not one line of at most 255 characters")
    return text.strip()


def _read_folder(text: str) -> str:
    path = os.path.expanduser(text.strip())
    if path and not (os.path.isabs(path) and path.isprintable()):
        raise ValueError(f"{text!r} is not an absolute path")
    return path and os.path.normpath(path)


def _read_command(text: str) -> str:
    if text.strip():
        parse_warm_up(text)
    return text.strip()


def _read_probe(text: str) -> str:
    if text.strip():
        parse_probe(text)
    return text.strip()


def _read_requests(text: str) -> list[str]:
    parse_request(text)
    return [text.strip()]


def _read_seconds(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError(f"{text!r} is no time at all")
    return seconds


def _read_repository(text: str) -> str:
    if not re.fullmatch(r"([\w.:\[\]-]+/)?[a-z0-9][a-z0-9._/-]{0,254}|", text.strip()):
        raise ValueError(f"{text!r} is not a repository without a tag")
    return text.strip()


def _read_engine(text: str) -> str:
    if text.strip().lower() not in ("auto", "docker", "podman"):
        raise ValueError(f"{text!r} is not auto, docker or podman")
    return text.strip().lower()


def read_kind_names(text: str) -> list[str]:
    """Read a list of kinds, separated by commas or spaces."""
    return text.lower().replace("_", "-").replace(",", " ").split()


class Setting(Generic[_T]):
    """One setting, as an attribute of `Settings`.

    `read` raises ValueError, and is None for a setting that only a file can give.
    """

    def __init__(
        self,
        read: Callable[[str], _T] | None,
        default: _T,
        *,
        per_image: bool = True,
        harmless: bool = False,
    ) -> None:
        """Define a setting. A project's file may give a `harmless` one before it is trusted."""
        self.read, self.default, self.per_image, self.harmless = read, default, per_image, harmless

    def __set_name__(self, _owner: type, name: str) -> None:
        self.key = name.rstrip("_")
        SETTINGS[self.key] = self

    def __get__(self, settings: "Settings", _owner: type) -> _T:
        value: _T = settings.with_source(self.key)[0]
        return value


SETTINGS: dict[str, Setting[Any]] = {}

# The options of `run`: the name of the value, if it takes one, and the help.
RUN_HELP = {
    "--warm-up": ("COMMAND", "Run this workload first, to fill the cache. `auto` is built in."),
    "--warm-name": ("NAME", "Use the cache of this name."),
    "--warm-enable": ("KIND", "Also keep this kind of cache, such as numba. Repeatable."),
    "--warm-from": ("REPOSITORY", "For a new build or a cold cache, pull from here first."),
    "--warm-push": ("REPOSITORY", "Publish there, in the background, what the container compiles."),
    "--warm-sign": ("KEY", "Sign each pushed image with this cosign key."),
    "--warm-include-private": (
        "",
        "Also send what your program compiled outside `warm` and `bake`, or with private input.",
    ),
    "--warm-ready": (
        "PROBE",
        "Wait for a server by health, log:REGEX, tcp:PORT or http://localhost:PORT/PATH.",
    ),
    "--warm-request": (
        "REQUEST",
        "Send the ready server this command, or URL and @FILE. Repeatable.",
    ),
    "--warm-timeout": ("DURATION", "Give up on the workload after this. A server gets 30m."),
    "--warm-snapshot": (
        "",
        "Resume a snapshot if one fits.",
    ),
    "--warm-before-snapshot": ("REQUEST", "Send this just before the dump. Repeatable."),
    "--warm-after-restore": ("REQUEST", "Send this to each restored copy. Repeatable."),
    "--warm-jobs": ("N", "Precompile on at most N cores."),
    "--warm-precompile": ("", "On a cold cache, compile on every core beside the container."),
    "--warm-no-precompile": ("", "Do not compile in the background."),
    "--warm-strict": ("", "Fail at once instead of compiling."),
    "--warm-cold": ("", "Use an empty throwaway cache."),
    "--warm-dry-run": ("", "Print the docker command and change nothing."),
    "--warm-verbose": ("", "Print where each kind of cache is kept, or why it is not."),
    "--warm-quiet": ("", "Print warnings only."),
}
RUN_OPTIONS = {flag: bool(value) for flag, (value, _) in RUN_HELP.items()}


class SettingsLayer(NamedTuple):
    """The settings from one source, such as a flag or a file."""

    source: str
    values: Mapping[str, Any]


class Settings:
    """Every setting, each taken from the strongest layer that has it."""

    name = Setting(_read_name, "")
    warm_up = Setting(_read_command, "")
    from_ = Setting(_read_name, "")
    push = Setting(_read_repository, "")
    push_after = Setting(_read_seconds, 10.0, harmless=True)
    sign = Setting(_read_name, "")
    signed_by = Setting(_read_name, "")
    include_private = Setting(read_switch, False)
    ready = Setting(_read_probe, "")
    requests = Setting[list[str]](_read_requests, [])
    timeout = Setting(_read_seconds, 0.0, harmless=True)
    snapshot = Setting(read_switch, False)
    before_snapshot = Setting[list[str]](_read_requests, [])
    after_restore = Setting[list[str]](_read_requests, [])
    snapshot_image = Setting(_read_name, "")
    snapshot_dir = Setting(_read_folder, "", per_image=False)
    snapshot_speedup = Setting(_read_count, 1)
    snapshot_max_size = Setting(parse_size, 100 << 30, per_image=False)
    precompile = Setting(read_switch, True, harmless=True)
    jobs = Setting(_read_count, 0, harmless=True)
    split = Setting(read_switch, True, harmless=True)
    strict = Setting(read_switch, False)
    quiet = Setting(read_switch, False, harmless=True)
    verbose = Setting(read_switch, False, harmless=True)
    enable = Setting[list[str]](read_kind_names, [])
    disable = Setting[list[str]](read_kind_names, [], harmless=True)
    kinds = Setting[dict[str, Any]](None, {})
    max_size = Setting(parse_size, 50 << 30, per_image=False)
    engine = Setting(_read_engine, "auto", per_image=False)

    def __init__(self, layers: Sequence[SettingsLayer] = (), warnings: Sequence[str] = ()) -> None:
        """Take the layers, the strongest first."""
        self.layers, self.warnings = layers, warnings

    def with_source(self, key: str) -> tuple[Any, str]:
        """Return a setting's value, and the name of the source that gave it."""
        found = ((layer.values[key], layer.source) for layer in self.layers if key in layer.values)
        return next(found, (SETTINGS[key].default if key in SETTINGS else [], "default"))

    @property
    def enabled_kinds(self) -> list[str]:
        """The kinds that the `enable` setting and each `--warm-enable` name."""
        return [*self.enable, *self.with_source(_ALSO_ENABLE)[0]]

    def selected_kinds(self) -> tuple[Kind, ...]:
        """Return the kinds that a plan considers.

        Raise UsageError if a setting names an unknown one.
        """
        custom: dict[str, Kind] = {}
        for layer in reversed(self.layers):
            for name, row in layer.values.get("kinds", {}).items():
                scope = Scope.TAG if row.get("self_keyed") else Scope.IMAGE
                variable, folder = row.get("variable", ""), row.get("path", "")
                custom[name] = Kind(name, variable, scope, is_users_own=True, own_folder=folder)
        known = [*(kind.name for kind in kinds.KINDS), *custom]
        for key in ("enable", "disable", _ALSO_ENABLE):
            names, source = self.with_source(key)
            given_by = source if key == _ALSO_ENABLE else f"{source}: {key}"
            for name in sorted(set(names) - set(known)):
                raise UsageError(
                    f"{given_by} names the unknown cache kind {name!r}",
                    fix=f"did you mean {nearest(name, known)!r}?",
                )
        disabled = set(self.disable) - set(self.with_source(_ALSO_ENABLE)[0])
        return kinds.select(self.enabled_kinds, disabled, custom.values())


def nearest(word: str, known: Iterable[str]) -> str:
    """Return the known word that is most like a misspelt one."""
    from difflib import get_close_matches

    return get_close_matches(word[:100], list(known), n=1, cutoff=0)[0]


def flag_layers(flags: Iterable[Flag]) -> list[SettingsLayer]:
    """Return a layer for each of our flags, the last one first."""
    layers = []
    requests: dict[str, list[str]] = {key: [] for key in REQUEST_LISTS}
    enabled: list[str] = []
    for name, value in flags:
        text = "true" if value is None else value
        key = name[2:].removeprefix("warm-").replace("-", "_")
        key = {"up": "warm_up", "request": "requests"}.get(key, key)
        if key == "no_precompile":
            layers.append(SettingsLayer(name, {"precompile": not _read("precompile", text, name)}))
        elif key in requests:
            requests[key] = [*requests[key], *_read(key, text, name)]
            layers.append(SettingsLayer(name, {key: requests[key]}))
        elif key == "enable":
            enabled = [*enabled, *read_kind_names(text)]
            layers.append(SettingsLayer(name, {_ALSO_ENABLE: enabled}))
        elif key in SETTINGS:
            layers.append(SettingsLayer(name, {key: _read(key, text, name)}))
    return layers[::-1]


def environment_layers(environ: Mapping[str, str]) -> list[SettingsLayer]:
    """Return a layer for each WARMCONTAINER_* variable that is set."""
    variables = {f"WARMCONTAINER_{key.upper()}": key for key, s in SETTINGS.items() if s.read}
    return [
        SettingsLayer(variable, {key: _read(key, environ[variable], variable)})
        for variable, key in variables.items()
        if environ.get(variable)
    ]


def file_layers(path: str, document: Mapping[str, Any], image: str) -> list[SettingsLayer]:
    """Return the sections of a config file that apply to `image`, the closest match first."""
    sections = document.get("images", {})
    matching = [pattern for pattern in sections if image and _matches(pattern, image)]
    matching.sort(key=lambda pattern: -len(pattern.replace("*", "")))
    return [
        *(SettingsLayer(f"{path} (images: {pattern})", sections[pattern]) for pattern in matching),
        SettingsLayer(path, {key: value for key, value in document.items() if key in SETTINGS}),
    ]


def _matches(pattern: str, image: str) -> bool:
    """Return whether a section's pattern covers the image. One without a tag covers every tag."""
    repository, tag = split_reference(image)
    wanted_repository, wanted_tag = split_reference(pattern)
    any_tag = wanted_tag == "latest" and not pattern.endswith(":latest")
    return fnmatchcase(repository, wanted_repository) and (any_tag or fnmatchcase(tag, wanted_tag))


def _read(key: str, text: str, source: str) -> Any:
    """Read one setting's text. `source` is named in the error."""
    read = SETTINGS[key].read
    assert read
    return parsed(source, text, read)


def parsed(source: str, text: str, read: Callable[[str], _T]) -> _T:
    """Return `read(text)`, with a ValueError turned into a UsageError that names `source`."""
    try:
        return read(text)
    except ValueError as error:
        raise UsageError(f"{source}: {error}", fix="correct that value") from error
