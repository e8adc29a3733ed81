"""Whether the code that a container runs is known to be the code that filled its cache."""

import re

from warmcontainer.planner.container import UserMount, covering, is_within
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.keys import digest
from warmcontainer.planner.kinds import ROOT, Kind

# The kernel's files, sockets, the driver's libraries, and the usual files of /etc.
_NEVER_CODE = re.compile(
    rf"/(dev|proc|sys|usr/local/nvidia|tmp/\.X11-unix|{ROOT[1:]})(/.*)?|.*\.sock"
    r"|/etc/(passwd|group|shadow|hosts|localtime|timezone|resolv\.conf|machine-id|ssl/.*)"
)


def mounts_of_code(facts: Facts) -> list[UserMount]:
    """Those that could hold some. What ends with the container starts empty."""
    return [m for m in facts.container.mounts if m.source and not _NEVER_CODE.fullmatch(m.target)]


def mount_over_packages(facts: Facts) -> UserMount | None:
    """One that may stand in for the image's Python packages."""
    mounts = mounts_of_code(facts)
    searched = f"{facts.env.get('PATH', '')}:{facts.env.get('PYTHONPATH', '')}".split(":")
    found = [m for m in mounts if "-packages" in m.target]
    found += filter(None, (covering(f, mounts) for f in searched if f and "nvidia" not in f))
    return next(iter(found), None)


def doubt(kind: Kind, facts: Facts) -> str:
    """What could change this kind's sources without changing the image, if anything could."""
    mounts = mounts_of_code(facts)
    if kind.compiles_library_only:
        # A package may also be installed from a checkout, or be shadowed by the working folder.
        hiding = (
            m for m in mounts if m.target in facts.shipped or is_within(facts.workdir, m.target)
        )
        mounts = list(filter(None, [mount_over_packages(facts), *hiding]))
    if mounts:
        return f"your mount at {mounts[0].target}"
    return "an interactive session" if facts.container.interactive else ""


def bytecode_marker(facts: Facts) -> str:
    """Bytecode hides all other, so it serves only where the same packages are mounted."""
    mount = mount_over_packages(facts)
    return f".complete-{digest(mount[:2])}" if mount else ".complete"


def line_key(facts: Facts, *, with_command: bool) -> str:
    """Stands for the code and values that the line itself gives. Empty if there are none."""
    given = [sorted(facts.container.env.items()), facts.argv if with_command else ()]
    return digest(given) if any(given) else ""
