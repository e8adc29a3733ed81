"""Decide which kinds are off because they could serve stale code, and which to suggest."""

import re

from warmcontainer.planner.container import UserMount, covering, is_within
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.kind import Kind, Safety
from warmcontainer.planner.kinds import AOTAUTOGRAD
from warmcontainer.planner.server_command import users_program
from warmcontainer.text.units import version_tuple

PACKAGES = ("vllm", "sglang", "flashinfer", "humming", "cudnn", "b12x", "torch", "transformers")
"""The Python packages whose sources the packaged kinds compile."""

# The options and variables by which vLLM and SGLang load code that is not their own. A file of
# options may hold any of them.
_LOADS_CODE = re.compile(
    r"trust[-_]remote|--worker[-_](extension[-_])?cls|--model[-_]class[-_]overrides"
    r"|--config[= ]|VLLM_PLUGINS=\w|SGLANG_(PLUGINS|EXTERNAL_\w+)=\w",
    re.IGNORECASE,
)
_TORCH_WITH_HELPERS_PER_PYTHON = (2, 8)
_SWITCHED_OFF = ("", "0", "false", "no")


def why_off(kind: Kind, facts: Facts) -> str:
    """Return why a kind is off unless the user enables it, or nothing if it is on."""
    if kind.safety is Safety.UNCHECKED:
        return "it would not notice changed code"
    if kind.safety is Safety.CHECKED:
        return ""
    if mount := mount_over_packages(facts) or _mount_over_library(facts):
        return f"your mount at {mount.target} may replace the library's sources"
    if kind.compiles_models and (source := _outside_code(facts)):
        return f"it would not notice a change in the code from {source}"
    return ""


def shows_use(kind: Kind, facts: Facts) -> bool:
    """Return whether there is a sign that this workload would fill the kind."""
    if kind.name in facts.used_before or facts.decides(kind.variable):
        return True
    words = re.split(r"[^a-z0-9]+", " ".join([facts.container.image, *facts.argv]).lower())
    return kind != AOTAUTOGRAD and kind.name in words


def mount_over_packages(facts: Facts) -> UserMount | None:
    """Return a mount that may stand in for the image's Python packages."""
    mounts = facts.container.input_mounts
    searched = f"{facts.env.get('PATH', '')}:{facts.env.get('PYTHONPATH', '')}".split(":")
    found = [m for m in mounts if "-packages" in m.target]
    found += filter(None, (covering(f, mounts) for f in searched if f and "nvidia" not in f))
    return next(iter(found), None)


def _mount_over_library(facts: Facts) -> UserMount | None:
    """Return a mount that may hold a checkout of one of PACKAGES, or shadow it."""
    for mount in facts.container.input_mounts:
        hides_files = mount.target in facts.shipped
        if hides_files and set(mount.target.split("/")) & set(PACKAGES):
            return mount
        holds_library = facts.holds_library.get(mount.target)
        if holds_library is None:  # It is out of sight, so only its place can tell.
            holds_library = hides_files or is_within(facts.workdir, mount.target)
        if holds_library:
            return mount
    return None


def _outside_code(facts: Facts) -> str:
    """Name the plug-in, option or program that can bring the user's code into a server."""
    if facts.server_plugin and facts.env.get("VLLM_PLUGINS") != "":
        return f"the plug-in {facts.server_plugin}"
    variables = [
        f"{name}={value}" for name, value in facts.env.items() if value.lower() not in _SWITCHED_OFF
    ]
    line = " ".join(facts.argv)
    if match := _LOADS_CODE.search(" ".join([line, *variables])):
        is_remote = match[0].lower().startswith("trust")
        return "--trust-remote-code" if is_remote else re.split("[= ]", match[0])[0]
    program = users_program(facts.argv)
    return f"your own program, {program[:60]}" if program else ""


def may_mix_triton_helpers(facts: Facts) -> bool:
    """Return whether the image's Triton may load a helper that another Python has built."""
    return version_tuple(facts.frameworks.get("pytorch", "")) < _TORCH_WITH_HELPERS_PER_PYTHON
