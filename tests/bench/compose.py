"""What `warmcontainer compose` adds to Compose's own time."""

import json
import os
import resource
from pathlib import Path

from tests.bench.folders import folder_for_stores
from tests.bench.timing import PROGRAM, Targets, interleaved, seconds
from tests.support import deploying, images, tools
from tests.support.compose import sleeper

SIDES = {"plain": ["docker"], "ours": PROGRAM}


def measure(folder, services, words, rounds, before=None):
    """The median time of a command on each side. `before` runs first each time, untimed."""
    (folder / "compose.yaml").write_text(json.dumps({"services": services}))

    def run(side, *words):
        options = ("--project-directory", folder, "-p", f"wc-bench-{side}")
        return seconds([*SIDES[side], "compose", *options, *words], folder / "store")

    def timed(side):
        if before:
            before(lambda *words: run(side, *words))
        return run(side, *words)

    try:
        for side in SIDES:
            timed(side)
        medians = interleaved(rounds, **{side: lambda side=side: timed(side) for side in SIDES})
    finally:
        for side in SIDES:
            run(side, "down", "--rmi=local")
    print(f"{len(services)} services, {' '.join(words)}:", medians)
    return medians


def ranks(image, count):
    return {f"s{n}": sleeper(image, environment={"RANK": n}) for n in range(count)}


def measure_build(folder, image):
    images.write_files(folder, {"context/Dockerfile": f"FROM {image}\nCOPY . /context\n"})
    with open(folder / "context/weights", "wb") as file:
        for _ in range(1000):
            file.write(os.urandom(1_000_000))
    app = sleeper(image, build="context")
    del app["image"]

    def forget(run):
        run("down", "--rmi=local")
        images.docker("builder", "prune", "-af")

    return measure(folder, {"app": app}, ["create", "--build"], 3, forget)


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    image, targets = images.busybox_image("warmcontainer-test/overhead:1"), Targets()
    with folder_for_stores() as name:
        folder = Path(name)
        os.environ.update(deploying.with_plugin(folder))
        buildx = Path(os.environ["DOCKER_CONFIG"], "cli-plugins/docker-buildx")
        buildx.symlink_to(tools.conda_program("docker-buildx"))
        five = measure(folder, ranks(image, 5), ["up", "-d"], 81)
        few, many = (
            measure(folder, ranks(image, count), ["create"], 5, lambda run: run("down"))
            for count in (20, 200)
        )
        build = measure_build(folder, image)
    targets.check(
        "an up that changes nothing / Compose", five["ours"] / five["plain"], at_most=1.35
    )
    added = (many["ours"] - many["plain"]) / (few["ours"] - few["plain"])
    targets.check("added time for 200 new containers / for 20", added, at_most=12)
    targets.check("a 1 GB build context / Compose", build["ours"] / build["plain"], at_most=1.2)
    targets.exit()


if __name__ == "__main__":
    main()
