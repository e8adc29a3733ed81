"""Find the config files, and decide how far to believe a project's."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from warmcontainer import __version__
from warmcontainer.arguments.run_args import Flag
from warmcontainer.config import settings
from warmcontainer.config.settings import SETTINGS, Settings, SettingsLayer
from warmcontainer.errors import InputError
from warmcontainer.planner.keys import digest
from warmcontainer.store.paths import user_folder
from warmcontainer.store.root import Store
from warmcontainer.system.small_files import read_json, write_json
from warmcontainer.text import text_files

MAX_BYTES = 1 << 20
_NAMES = ("warmcontainer.yaml", "warmcontainer.yml")


class _Parsed(NamedTuple):
    """The memo of a config file that has passed its checks."""

    document: dict[str, Any]
    checksum: str


def load(store: Store, image: str = "", flags: Iterable[Flag] = ()) -> Settings:
    """Return the settings for an image.

    Flags beat the environment, which beats the project's file, which beats the user's.
    """
    layers = [*settings.flag_layers(flags), *settings.environment_layers(os.environ)]
    warnings = []
    for path, is_users_own in _files().items():
        data = text_files.read_bytes(path, MAX_BYTES)
        found = settings.file_layers(path, _document(store, data, path), image)
        held_back = sorted({k for layer in found for k in layer.values if not SETTINGS[k].harmless})
        if held_back and not is_users_own and not _is_trusted(path, data):
            found = [
                SettingsLayer(source, {k: v for k, v in values.items() if k not in held_back})
                for source, values in found
            ]
            warnings.append(
                f"ignoring {', '.join(held_back)} in {path}, which you have not trusted as it is "
                "now; read it, then run `warmcontainer config trust`"
            )
        layers += found
    return Settings(layers, warnings)


def image_patterns(store: Store) -> list[str]:
    """Return the names of the files' per-image sections."""
    documents = (_document(store, text_files.read_bytes(p, MAX_BYTES), p) for p in _files())
    return list(dict.fromkeys(name for found in documents for name in found.get("images", {})))


def _files() -> dict[str, bool]:
    """Return the config files, the strongest first, and whether the user put each there or named
    it.
    """
    named = os.environ.get("WARMCONTAINER_CONFIG")
    found = [(named or project_file(), bool(named)), (user_file(), True)]
    return {path: is_users_own for path, is_users_own in found if path}


def project_file() -> str | None:
    """Return the nearest warmcontainer.yaml, in the working folder or above it."""
    return next(filter(os.path.isfile, _project_places()), None)


def user_file() -> str | None:
    """Return the config file in the user's own config folder, if there is one."""
    return next(filter(os.path.isfile, _user_places()), None)


def possible_files() -> list[str]:
    """Return every path whose presence or content `load` depends on."""
    found = list(_files())
    return [*found, *map(_trust_path, found), *_project_places(), *_user_places()]


def _project_places() -> Iterator[str]:
    """Yield each path at which a project's file could be, the nearest first."""
    with contextlib.suppress(OSError):  # The working folder may be gone.
        names = os.getcwd().rstrip("/").split("/")
        for depth in range(len(names), 0, -1):
            yield from ("/".join([*names[:depth], name]) for name in _NAMES)


def _user_places() -> list[str]:
    return [os.path.join(_config_folder(), name) for name in _NAMES if _config_folder()]


def trust(store: Store, path: str) -> None:
    """Accept this file's present content. Any change to it needs trusting again."""
    data = text_files.read_bytes(path, MAX_BYTES)
    _document(store, data, path)
    if not _config_folder():
        raise InputError(
            "this user has no home folder to record the trust in",
            fix=f"set WARMCONTAINER_CONFIG={path} instead",
        )
    os.makedirs(os.path.dirname(_trust_path(path)), 0o700, exist_ok=True)
    write_json(_trust_path(path), _trust_record(path, data))


def _config_folder() -> str:
    base = user_folder("XDG_CONFIG_HOME", ".config")
    return base and os.path.join(base, "warmcontainer")


def trust_folder() -> str:
    return os.path.join(_config_folder(), "trusted")


def _trust_path(path: str) -> str:
    """Return where the trust in a file is recorded."""
    return os.path.join(trust_folder(), digest(os.path.abspath(path)))


def _trust_record(path: str, data: bytes) -> dict[str, Any]:
    return {"version": 1, "path": os.path.abspath(path), "sha256": hashlib.sha256(data).hexdigest()}


def _is_trusted(path: str, data: bytes) -> bool:
    """Return whether the user has trusted the file with exactly this content."""
    return bool(_config_folder()) and read_json(_trust_path(path)) == _trust_record(path, data)


def _document(store: Store, data: bytes, path: str) -> dict[str, Any]:
    """Return a config file as checked data.

    It is remembered by content, because importing the YAML parser would slow every start.
    """
    key = f"config-{__version__}-{hashlib.sha256(data).hexdigest()}"
    memo = store.recall_record(key, _Parsed)
    if memo and memo.checksum == digest(memo.document):
        return memo.document
    from warmcontainer.config.schema import read_document

    document = read_document(data, path)
    store.remember(key, _Parsed(document, digest(document)))
    return document
