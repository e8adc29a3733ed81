"""What the values that earlier containers were given add to an export."""

import os
import uuid
from pathlib import Path

from tests.bench.folders import folder_for_stores
from tests.bench.timing import PROGRAM, Targets, interleaved, seconds
from tests.support import images
from tests.support.caches import RUN, WARM
from tests.support.stand_in import helpers_of, wait_for

RUNS, VALUES_PER_RUN = 200, 10
FILL = "head -c 7000000 /dev/urandom | base64 > $TRITON_CACHE_DIR/$0"


def fill(store, image, has_values):
    """19 MB of text, half of it from before the runs and half from after them."""
    seconds([*PROGRAM, *WARM, image, "sh", "-c", FILL, "before"], store)
    for _ in range(RUNS if has_values else 0):
        values = [f"-eJOB_ID{n}={uuid.uuid4()}" for n in range(VALUES_PER_RUN)]
        seconds([*PROGRAM, *RUN, *values, image, "true"], store)
    wait_for(lambda: not helpers_of(store))
    seconds([*PROGRAM, *WARM, image, "sh", "-c", FILL, "after"], store)


def main():
    image, targets = images.busybox_image("warmcontainer-test/overhead:1"), Targets()
    with folder_for_stores() as folder:
        stores = {"none": Path(folder, "none"), "many": Path(folder, "many")}
        for name, store in stores.items():
            fill(store, image, name == "many")

        def export(name):
            line = [*PROGRAM, "cache", "export", image, "-o", os.path.join(folder, "archive")]
            return seconds(line, stores[name])

        first = {name: export(name) for name in stores}
        later = interleaved(9, **{name: lambda name=name: export(name) for name in stores})
    print("the first export:", first, "later ones:", later)
    for what, took in (("the first export", first), ("a later export", later)):
        ratio = took["many"] / took["none"]
        targets.check(f"{what} after {RUNS * VALUES_PER_RUN} values / none", ratio, at_most=1.5)
    targets.exit()


if __name__ == "__main__":
    main()
