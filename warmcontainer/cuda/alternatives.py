"""Find builds of one program that lie side by side, of which it loads the one that fits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from warmcontainer.cuda.inventory import Library

# As in Ollama's `cuda_v12/` and `cuda_jetpack6/`, and in `libbitsandbytes_cuda118.so`.
_PLATFORM = r"(?:jetpack|jetson|jp|l4t|tegra|sbsa)"
_VARIANT = re.compile(
    rf"(?<![a-z])(?:(?:cuda|cu|sm)[-_]?(?:{_PLATFORM}[-_]?)?|{_PLATFORM}[-_]?)"
    rf"v?(\d+(?:\.\d+)?)[af]?(?:[-_]{_PLATFORM}\d*)?(?![a-z0-9])"
)
# Each framework loads its own toolkit, so two of those are no alternatives.
_TOOLKITS_OWN = re.compile(r"lib(cu|nv|npp|nccl)")

Build = list[Library]


def families(libraries: Iterable[Library]) -> Iterator[list[Build]]:
    """Yield each set of alternative builds, the newest first."""
    found: dict[str, dict[tuple[float, str], Build]] = defaultdict(lambda: defaultdict(list))
    for library in libraries:
        variant = next(reversed(list(_VARIANT.finditer(library.path))), None)
        # Two virtual environments are chosen between by the user, and not by the program.
        if variant and "-packages/" not in (rest := library.path[variant.end() :]):
            name = library.path[: variant.start()] + "*" + rest.partition("/")[0]
            found[name][float(variant[1]), variant[0]].append(library)
    for builds in found.values():
        own_names = [
            {_VARIANT.sub("*", lib.name) for lib in build if not _TOOLKITS_OWN.match(lib.name)}
            for build in builds.values()
        ]
        if len(builds) > 1 and set.intersection(*own_names):
            yield [builds[version] for version in sorted(builds, reverse=True)]
