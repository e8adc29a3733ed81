"""Point the Docker CLI at our proxy, with the settings that it would have had for the engine.

Two of those are looked up by the engine's address: the HTTP proxies, and buildx's chosen builder.
A flag names our socket, since a Compose project may read the variable DOCKER_HOST.
"""

import contextlib
import os

from warmcontainer.engine import endpoint
from warmcontainer.engine.proxy import Proxy
from warmcontainer.system.small_files import read_json, write_json


def cli_options(proxy: Proxy) -> list[str]:
    """Return the CLI's options. It gets a config of its own only if its proxies need that."""
    url, path = f"unix://{proxy.path}", endpoint.in_config("config.json")
    match config := read_json(path):
        case {"proxies": dict(proxies)} if proxy.engine.url in proxies:
            proxies[url] = proxies[proxy.engine.url]
            folder, original = f"{proxy.folder}/config", os.path.abspath(os.path.dirname(path))
            os.makedirs(f"{original}/buildx", exist_ok=True)
            os.mkdir(folder)
            for name in os.listdir(original):
                if name != "config.json":
                    os.symlink(f"{original}/{name}", f"{folder}/{name}")
            write_json(f"{folder}/config.json", config)
            return ["--config", folder, "--host", url]
    return ["--host", url]


def builder_variables(engine_url: str) -> dict[str, str]:
    """Name the builder that `docker buildx use` has chosen for the engine, if there is one.

    At another address, buildx would ignore that choice and then forget it.
    """
    folder = os.environ.get("BUILDX_CONFIG") or endpoint.in_config("buildx")
    if not os.path.exists(f"{folder}/current"):
        return {}
    import hashlib

    keys, names = (endpoint.context_name(), engine_url), []
    match read_json(f"{folder}/current"):
        case {"Name": str(name), "Key": key, "Global": is_global} if is_global or key in keys:
            names.append(name)
    for key in keys:
        path = f"{folder}/defaults/{hashlib.sha256(key.encode()).hexdigest()[:20]}"
        with contextlib.suppress(OSError), open(path) as file:
            names.append(file.read())
    existing = [name for name in names if os.path.isfile(f"{folder}/instances/{name}")]
    chosen = os.environ.get("BUILDX_BUILDER") or next(iter(existing), "")
    return {"BUILDX_BUILDER": chosen} if chosen else {}
