"""What `warmcontainer compose` adds to Compose's own time."""

import json
import os
import resource
import tempfile
from pathlib import Path

from tests.bench.timing import PROGRAM, Targets, interleaved, seconds
from tests.support import deploying, images

SIDES = {"plain": ["docker"], "ours": PROGRAM}


def measure(folder, image, count, words, rounds):
    """The median time of a command that finds its containers made already."""
    service = {"image": image, "command": ["sleep", "999"], "network_mode": "none"}
    service |= {"devices": ["/dev/null:/dev/nvidia0"], "stop_grace_period": "0s"}
    services = {f"s{n}": service | {"environment": {"RANK": n}} for n in range(count)}
    (folder / "compose.yaml").write_text(json.dumps({"services": services}))

    def run(side, *words):
        options = ("--project-directory", folder, "-p", f"wc-bench-{side}")
        return seconds([*SIDES[side], "compose", *options, *words], folder / "store")

    try:
        for side in SIDES:
            run(side, *words)
        medians = interleaved(rounds, **{s: lambda s=s: run(s, *words) for s in SIDES})
    finally:
        for side in SIDES:
            run(side, "down")
    print(f"{count} services, {words[0]}:", {side: round(s, 3) for side, s in medians.items()})
    return medians


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    image, targets = images.busybox_image("warmcontainer-test/overhead:1"), Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(deploying.with_plugin(folder))
        five = measure(folder, image, 5, ["up", "-d"], 81)
        # A stopped container may start, so `create` plans for every service each time.
        few, many = (measure(folder, image, count, ["create"], 7) for count in (20, 200))
    targets.check("an up that changes nothing / Compose", five["ours"] / five["plain"], at_most=1.5)
    added = (many["ours"] - many["plain"]) / (few["ours"] - few["plain"])
    targets.check("added time for 200 services / for 20", added, at_most=12)
    targets.exit()


if __name__ == "__main__":
    main()
