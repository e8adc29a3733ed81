"""Seed a pod with the caches that fit only some hardware. Its node decides which it takes."""

import re
from collections.abc import Sequence

from warmcontainer.errors import WarmcontainerError
from warmcontainer.generate.deployment import HOOK_VOLUME, Deployment, Folder, Role, Step
from warmcontainer.planner import kinds
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.kind import Scope
from warmcontainer.planner.records import Slot
from warmcontainer.prepare.setup import Setup
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates
from warmcontainer.transfer import cache_image

_BOUND = (Scope.CPU, *kinds.PER_BUILD)


def with_seeds(
    steps: list[Step],
    setup: Setup,
    deployment: Deployment,
    seen: Facts,
    cache_images: Sequence[str],
    say: Reporter,
) -> list[Step]:
    """Return the steps with a seed step for each cache image, in place of the main image's one."""
    main = next((step for step in steps if step.role == Role.SEED), None)
    if main is None:
        return steps
    # A cache of one build can be told from another's only if that build was looked into.
    scopes = _BOUND if seen.image.build else (Scope.CPU,)
    slots = [s for s in deployment.plan.slots if s.kind.scope in scopes and s.kind.path == s.path]
    if slots and len(cache_images) == 1:
        wanted_scopes = {slot.kind.scope for slot in slots}
        cache_images = [*cache_images, *_siblings(setup, seen, cache_images[0], wanted_scopes, say)]
    folders = [*main.folders, *(_bound_folder(deployment, slot, seen) for slot in slots)]
    if deployment.plan.hook_slot:
        folders.append(Folder("hook", cache_image.HOOK, HOOK_VOLUME))
    *shell, script, name = main.command
    command = (*shell, Templates().read("fits_node.sh") + script, name) if slots else main.command
    seeds = [
        Step(Role.SEED, image, command, tuple(folders), number=number)
        for number, image in enumerate(cache_images)
    ]
    return [*(step for step in steps if step is not main), *seeds]


def _bound_folder(deployment: Deployment, slot: Slot, seen: Facts) -> Folder:
    """Return a folder that templates/fits_node.sh must allow. Its kind names the key and build."""
    key = f"{cache_image.KEYS}{slot.mount_target}.key"
    return Folder(
        f"{slot.kind.name}:{key}:{seen.image.build}", slot.path, deployment.place_of(slot)
    )


def _siblings(setup: Setup, seen: Facts, main: str, scopes: set[Scope], say: Reporter) -> list[str]:
    """Find the images that were pushed with the main one, if that was from a host like this."""
    from warmcontainer.transfer.cache_access import Wanted
    from warmcontainer.transfer.registry import Timeouts
    from warmcontainer.transfer.repository import Repository

    name, tag = cache_image.parse_reference(main.partition("@")[0])
    problem = "it was not pushed for this host and image"
    try:
        wanted = Wanted.here(setup, seen.container.image) if seen.image.id else None
        if wanted and re.sub(r"-g\d+$", "", tag) in wanted.tags(Scope.TAG):
            repository = Repository(setup, name, Timeouts(first_answer_s=10, pauses_s=(1,)))
            heads = [repository.head(wanted.tags(s)[0]) for s in _BOUND if s in scopes]
            for head in (head for head in heads if head.digest):
                repository.signer.verify(repository.reference(head.digest))
            return [repository.pinned(head) for head in heads if head.digest]
    except WarmcontainerError as error:
        problem = error.problem
    say(
        f"note: the images beside {main} were not looked up ({problem}); to seed Inductor's and "
        "vLLM's caches, repeat --cache-image for each image that `cache push` printed"
    )
    return []
