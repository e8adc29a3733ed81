"""Scan an image on behalf of a command that needs its libraries or frameworks."""

import os
from collections.abc import Callable

from warmcontainer.commands.planning import Setup
from warmcontainer.core.inventory import Inventory
from warmcontainer.core.keys import digest
from warmcontainer.host import image_scan, locks


def inventory_of(
    setup: Setup, image_id: str, on_progress: Callable[[int], None] | None = None
) -> Inventory:
    """Containers that start together share one scan."""
    store = setup.store.open()
    with locks.holding(os.path.join(store.memos_path, f"scan-{digest(image_id)}.lock")):
        return image_scan.scan_image(setup.engine, store, image_id, on_progress)
