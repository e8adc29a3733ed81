"""This host's AMD GPUs, as the kernel's ROCm driver lists them."""

import contextlib
import os
import re

from warmcontainer.system.resources import read_text

NODES = "/sys/class/kfd/kfd/topology/nodes"


def gfx_targets() -> tuple[str, ...]:
    """Return the distinct targets, such as `gfx90a`. A CPU's node has the version 0."""
    targets = set()
    with contextlib.suppress(OSError):
        for node in os.listdir(NODES):
            found = re.search(r"gfx_target_version (\d+)", read_text(NODES, node, "properties"))
            if found and (version := int(found[1])):
                targets.add(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return tuple(sorted(targets))
