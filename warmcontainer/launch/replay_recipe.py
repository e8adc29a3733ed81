"""Leave the recipe from which `replay` repeats a run that had nothing to prepare."""

import contextlib
import marshal
import os
import sys
from collections.abc import Sequence

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.config import config_files
from warmcontainer.engine import endpoint
from warmcontainer.engine.connection import quote
from warmcontainer.engine.env_files import read_env_files
from warmcontainer.gpu import amd, detect
from warmcontainer.launch import replay
from warmcontainer.prepare import container_mounts, mounted_files, repairs, store_facts
from warmcontainer.prepare.image_facts import places_on_host
from warmcontainer.start.before_start import Ready
from warmcontainer.store import (
    bytecode_part,
    driver_cache,
    fingerprints,
    paths,
    scan_summary,
)
from warmcontainer.system import trace
from warmcontainer.system.small_files import write_atomically

_LIFETIME_S = 3600
# File times lag the clock by a tick.
_CLOCK_SLACK_S = 0.02


def record(
    ready: Ready, args: RunArgs, words: list[str], command: Sequence[str], said: bytes, began: float
) -> None:
    """Write a recipe, if nothing keeps this run from being repeated.

    `words` is the user's line, and `began` when this run started reading its inputs.
    """
    planned = ready.planned
    store, engine, settings = planned.setup.store, planned.setup.engine, planned.setup.settings
    cache, facts = planned.cache, planned.facts
    if not (
        ready.is_settled and planned.storage.is_on_host and detect.is_remembered(facts.machine)
    ):
        return
    if mounted_files.are_part_of_a_key(planned.setup, facts) or trace.is_on():
        return
    exact = [n for n in replay.name_positions(words) if not _may_vary(n, words, args, command)]
    with contextlib.suppress(OSError):
        inputs = (_paths(ready, args, command[0]), detect.IDENTITY_FILES, _borrowed_variables(args))
        observed = replay.observe(*inputs)
        # What changed while this run was deciding may not be part of its decision.
        if any(_changed_at(path) > began - _CLOCK_SLACK_S for path in inputs[0]):
            return
        inspect = f"/v{engine.api_version}/images/{quote(args.image)}/json"
        parts = planned.plan.mounts.values()
        secrets_locks = [fingerprints.lock_path(cache, name) for name in planned.labels().values()]
        recipe: replay.Recipe = {
            "made": began,
            "expires": min(began + _LIFETIME_S, store.tidy_due_at(settings.max_size)),
            "inputs": inputs,
            "observed": observed,
            "exact": exact,
            "exact_words": replay.fingerprint([words[n] for n in exact]),
            "limits": paths.limits_of(store.root),
            "socket": engine.endpoint.socket_path or "",
            "inspect": f"GET {inspect} HTTP/1.0\r\n\r\n".encode(),
            "image_id": b'"Id":"%s"' % facts.image.id.partition("#")[0].encode(),
            "locks": [cache.lock_path, *map(cache.part_lock_path, parts), *secrets_locks],
            "used": [*map(cache.description_path, parts), planned.image_record_path],
            "tasks": ready.tasks,
            "said": said,
            "command": [words.index(word) if word in words else word for word in command],
        }
        key = replay.key_for(words)
        write_atomically(replay.recipe_path(store.root, key), key + marshal.dumps(dict(recipe)))


def _may_vary(position: int, words: list[str], args: RunArgs, command: Sequence[str]) -> bool:
    """Return whether the word is the container's name or label, and stands nowhere else in the
    line.
    """
    word = words[position]
    values = [*args.values("--name"), *args.values("--label")]
    is_option = position < len(words) - len(args.operands)
    is_name = word in values or (word.startswith("--") and word.partition("=")[2] in values)
    return is_option and is_name and words.count(word) == 1 and list(command).count(word) == 1


def _paths(ready: Ready, args: RunArgs, cli_path: str) -> list[str]:
    """Return every file and folder that the run's decisions depended on."""
    planned = ready.planned
    store, engine, settings = planned.setup.store, planned.setup.engine, planned.setup.settings
    cache, facts = planned.cache, planned.facts
    found = [
        *(str(m.__file__) for name, m in sys.modules.items() if name.startswith("warmcontainer.")),
        *(cli_path, str(engine.endpoint.socket_path), store.format_path, cache.path),
        store.memo_path(scan_summary.memo_key(facts.image.build)),
        *config_files.possible_files(),
        *endpoint.context_files(),
        amd.NODES,
        *args.values("--env-file"),
        *store_facts.signs_of_use(facts, cache, bool(settings.name)).values(),
        *(path for markers in mounted_files.library_markers(facts).values() for path in markers),
        *(fingerprints.record_path(cache, name) for name in planned.labels().values()),
        container_mounts.links_path(cache),
        *filter(None, places_on_host(planned.facts, settings.selected_kinds()).values()),
    ]
    for slot in planned.plan.slots:
        data = cache.data_path(slot.part)
        folder = os.path.join(data, slot.subfolder)
        found += [data, folder]
        if slot == planned.plan.driver_slot and planned.ledger:
            found.append(os.path.join(data, driver_cache.INDEX))
            found += [planned.ledger.state_path, planned.ledger.shortfall_path]
        if slot.kind.leftovers:
            watched = repairs.leftovers_watch(cache, slot).paths
            found += [os.path.join(folder, path) for path in watched]
    if view := planned.bytecode_view:
        folder = view.hook_folder(facts.account.uid)
        found += [folder, view.entries_folder, view.matched_path]
        for name, template in bytecode_part.HOOK_TEMPLATES.items():
            found += [template, os.path.join(folder, name)]
    return list(dict.fromkeys(found))


def _borrowed_variables(args: RunArgs) -> list[str]:
    """Return the names given with no value, which take this host's."""
    lines = [line for text in read_env_files(args) for line in text.lstrip("\ufeff").splitlines()]
    return [name.strip() for name in (*args.values("--env"), *lines) if name.strip().isidentifier()]


def _changed_at(path: str) -> float:
    try:
        return os.stat(path).st_ctime
    except OSError:
        return 0
