"""Read the configuration of an image that the engine can run but will not describe.

The containerd image store does not download a layer that it has unpacked already. Docker 28 then
leaves the image's layers, configuration and architecture out of `inspect` (moby/moby#51566).
A container of that image still gets its configuration.
"""

import contextlib
import functools
from typing import Any

from warmcontainer.engine.calls import Calls, ImageGone
from warmcontainer.engine.scratch import LABEL, idle_container
from warmcontainer.errors import BadRequest
from warmcontainer.store.root import Store


def missing_details(engine: Calls, store: Store, image_id: str) -> dict[str, Any] | None:
    """Return the fields that `inspect` left out, or None if the image cannot be run either."""
    with contextlib.suppress(ImageGone):
        container = _container_details(engine, store, image_id)
        config, manifest = container["Config"], container.get("ImageManifestDescriptor") or {}
        labels = {name: value for name, value in config["Labels"].items() if name != LABEL}
        return {
            "Config": config | {"Labels": labels},
            "Architecture": manifest.get("platform", {}).get("architecture", ""),
            # No call lists the layers. The manifest's digest changes whenever they do.
            "RootFS": {"Layers": [manifest.get("digest", image_id)]},
        }
    return None


@functools.lru_cache(maxsize=32)
def _container_details(engine: Calls, store: Store, image_id: str) -> dict[str, Any]:
    """Return what `docker inspect` shows of a container that has the image's own command."""
    with (
        contextlib.suppress(BadRequest),
        idle_container(engine, store, image_id, has_own_command=True) as container,
    ):
        return engine.container(container)
    # Only the entrypoint differs in this request. So if it works, the image has no command.
    with idle_container(engine, store, image_id) as container:
        details = engine.container(container)
    details["Config"]["Entrypoint"] = None
    return details
