"""Judge the files that a container wrote outside every cache: were they compiled, and by what?"""

import json
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from warmcontainer.planner import kinds, places
from warmcontainer.planner.container import is_within
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.kind import Kind, Scope
from warmcontainer.planner.records import CachePlan

_COMPILED = re.compile(r"\.(so|o|cubin|ptx|fatbin|hsaco|co|spv|engine|plan|trt|mxr|nbc|gch|u?kdb)$")
_CACHE_FOLDER = re.compile(r".*?/\.cache/[^/]+(?=/)|.*?/[^/]*cache[^/]*(?=/)", re.IGNORECASE)
# Downloads, installed packages, and caches of things other than code.
_NOT_COMPILED = re.compile(
    r"/(etc|lib\w*|run|var/(lib|log|cache/(apt|debconf|dnf|ldconfig|man))|usr/(lib\w*|share|s?bin))/"
    r"(?!.*-packages/)|.*-packages/(?!.*\b(jit|build)\b)|.*/(__pycache__|\.git|torch/hub)/"
    r"|.*[/.](huggingface|modelscope|whisper|pip|uv|npm|conda|fontconfig|matplotlib|wandb)/"
)


class Stray(NamedTuple):
    """A folder outside the caches into which a workload compiled."""

    name: str
    """The kind that it belongs to, or else a name for the folder."""
    folder: str
    cure: str
    config: str = ""
    """The line of warmcontainer.yaml that would keep it, if one would."""


def group_by_folder(paths: Iterable[str], facts: Facts) -> dict[tuple[str, str], list[str]]:
    """Return the paths that look compiled, by their cache folder and its kind's name, if any."""
    patterns = [(kind, _folders_of(kind, facts)) for kind in kinds.KINDS if kind.variable]
    groups: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        known = next(((m[0], k) for k, pattern in patterns if (m := pattern.match(path))), None)
        if known and known[1].scope != Scope.DOWNLOADS:
            groups.setdefault((known[0], known[1].name), []).append(path)
        elif not known and (folder := _unknown_cache(path)):
            groups.setdefault((folder, ""), []).append(path)
    # The subfolders of one unknown cache are one cache.
    for folder, kind in sorted(groups, key=lambda key: -len(key[0])):
        above = [f for f, k in groups if not k and f != folder and is_within(folder, f)]
        if not kind and above:
            groups[above[0], ""] += groups.pop((folder, kind))
    return groups


def explain(folder: str, kind_name: str, facts: Facts, plan: CachePlan) -> Stray:
    """Say why the folder was not kept, and what would keep it."""
    kind = kinds.BY_NAME.get(kind_name)
    if kind is None:
        name = re.sub(r"[^a-z0-9]+", "-", posixpath.basename(folder).lower()).strip("-") or "own"
        cure = f"no kind keeps {folder}, and its files look compiled"
        return Stray(name, folder, cure, _config_line(name, folder))
    if any(slot.kind == kind for slot in plan.slots):
        cure = (
            f"it was written to {folder}, so the program did not get {kind.variable}; pass that "
            "on where the entrypoint clears the environment, as `su -p` and `sudo -E` do"
        )
        return Stray(kind.name, folder, cure, _config_line(kind.name, folder))
    return Stray(kind.name, folder, why_not_kept(kind.name, plan))


def why_not_kept(kind_name: str, plan: CachePlan) -> str:
    """Return why the plan leaves a kind out, with the way to keep it."""
    reasons = {row.kind: row.reason for row in plan.left_out}
    return f"it is off: {reasons.get(kind_name, f'--warm-enable {kind_name} keeps it')}"


def _folders_of(kind: Kind, facts: Facts) -> re.Pattern[str]:
    """Return a pattern for the folders in which the library may cache, under any user's home."""
    known = (places.own_path(kind, facts), places.default_place(kind, facts))
    choices = [re.escape(folder) for folder in known if folder]
    if kind.default_place:
        anywhere = re.escape(kind.default_place.format(home="HOME", user="USER"))
        choices.append(anywhere.replace("HOME", ".*?").replace("USER", "[^/]+"))
    return re.compile(f"({'|'.join(choices) or '(?!)'})(?=/)")


def _unknown_cache(path: str) -> str:
    """Return the folder to keep for a file that looks compiled, or nothing for any other file."""
    if _NOT_COMPILED.match(path):
        return ""
    if named := _CACHE_FOLDER.match(path):
        is_shared = posixpath.basename(named[0]) in (".cache", "cache")
        if not is_shared or named[0].count("/") > 2:
            return named[0]
        if deeper := re.match(rf"{re.escape(named[0])}/[^/]+(?=/)", path):
            return deeper[0]
    return posixpath.dirname(path) if _COMPILED.search(path) else ""


def _config_line(name: str, folder: str) -> str:
    """Return a kind of the user's own for the folder. Its name must not replace one of ours."""
    own_name = f"own-{name}" if name in kinds.BY_NAME else name
    return f"kinds: {{{own_name[:60]}: {{path: {json.dumps(folder)}}}}}"
