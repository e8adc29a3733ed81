"""Scan an image on behalf of a command that needs its libraries or frameworks."""

import os
from collections.abc import Callable

from warmcontainer.cuda.inventory import Inventory
from warmcontainer.engine.client import Engine
from warmcontainer.planner.keys import digest
from warmcontainer.scan import image_scan
from warmcontainer.store.root import Store
from warmcontainer.system import locks


def inventory_of(
    engine: Engine, store: Store, image_id: str, on_progress: Callable[[int], None] | None = None
) -> Inventory:
    """Containers that start together share one scan."""
    store.open()
    with locks.holding(os.path.join(store.memos_path, f"scan-{digest(image_id)}.lock")):
        return image_scan.scan_image(engine, store, image_id, on_progress)
