"""The bytes that one commit of a real `torch.compile` service moves, against its new entries."""

import uuid
from pathlib import Path

from tests.bench.folders import folder_for_stores
from tests.bench.timing import PROGRAM, Targets, seconds
from tests.support import week
from tests.support.images import docker
from tests.support.registry import Registry
from tests.support.strict_registry import StrictRegistry


def entries(store):
    files = (path for path in store.glob("caches/*/*/data/**/*") if path.is_file())
    return {path: path.stat().st_size for path in files if "precompiled_headers" not in path.parts}


def main():
    targets, name = Targets(), f"warmcontainer-bench/fleet-{uuid.uuid4().hex[:8]}"
    with (
        folder_for_stores() as folder,
        Registry(Path(folder, "registry")) as real,
        StrictRegistry(real) as registry,
    ):
        ci, host = Path(folder, "ci"), Path(folder, "host")
        flags = ["--network=none", week.weights(folder)]
        run = [*PROGRAM, "run", "--rm", "--warm-from", registry.repository, *flags]
        for number in (1, 2):
            image, before = week.commit(f"{name}:{number}", folder, number), entries(ci)
            registry.uploaded = registry.downloaded = 0
            push = ["--include-private", "--push", registry.repository]
            seconds([*PROGRAM, "warm", *push, *flags, image, *week.COMMAND], ci)
            by_ci, registry.downloaded = registry.uploaded + registry.downloaded, 0
            seconds([*run, image], host, prints=f"{number + 1} hits, 0 misses\n")
        new = sum(size for path, size in entries(ci).items() if path not in before)
        print(f"of {sum(entries(ci).values()):,} bytes, {new:,} are new")
        targets.check(f"CI moved {by_ci:,} / new", by_ci / new, at_most=1.2)
        targets.check(
            f"a host moved {registry.downloaded:,} / new", registry.downloaded / new, at_most=1.2
        )
        asked = len(real.requests())
        seconds([*run, image], host)
        targets.check("requests of a repeated run", len(real.requests()) - asked, at_most=0)
    docker("rmi", f"{name}:2", f"{name}:1")
    targets.exit()


if __name__ == "__main__":
    main()
