"""A store of 1,000 caches and 1,000,000 files, against smaller ones."""

import os
from pathlib import Path

from tests.bench.folders import folder_for_stores
from tests.bench.timing import PROGRAM, Targets, interleaved, seconds
from tests.support import images
from tests.support.caches import RUN, write
from warmcontainer.planner.keys import Part
from warmcontainer.store.cache_folder import RUNS, CacheFolder
from warmcontainer.store.root import Store

FILES_PER_CACHE = 1000


def fill(root, caches):
    store, part = Store(str(root)).open(), Part("tag", (("tag", "1"),))
    for number in range(caches):
        cache = CacheFolder(store, f"team/service-{number}")
        with cache.held():
            cache.prepare(part, ["triton"])
            cache.log(RUNS)
        # Links to one file cost as much to list as separate files, and far less to make.
        first = Path(cache.data_path(part), "triton", "0")
        first.write_text("entry")
        for name in range(1, FILES_PER_CACHE):
            os.link(first, f"{first}{name}")
    return root


def main():
    image, targets = images.busybox_image("warmcontainer-test/scale:1"), Targets()
    with folder_for_stores() as folder:
        empty, hundred, thousand = (fill(Path(folder, str(n)), n) for n in (0, 100, 1000))
        os.sync()
        for store in (empty, thousand):
            seconds([*PROGRAM, *RUN, image, *write("TRITON_CACHE_DIR")], store)
        run, ls = [*PROGRAM, *RUN, image, "true"], [*PROGRAM, "cache", "ls"]
        runs = interleaved(
            60, empty=lambda: seconds(run, empty), full=lambda: seconds(run, thousand)
        )
        lists = interleaved(3, few=lambda: seconds(ls, hundred), many=lambda: seconds(ls, thousand))
    print(f"run: {runs['empty']:.3f} s on an empty store, {runs['full']:.3f} s on 1,000 caches")
    print(f"cache ls: {lists['few']:.2f} s for 100 caches, {lists['many']:.2f} s for 1,000")
    targets.check("run, full / empty", runs["full"] / runs["empty"], at_most=1.05)
    targets.check("cache ls, 1,000 / 100", lists["many"] / lists["few"], at_most=10)
    targets.exit()


if __name__ == "__main__":
    main()
