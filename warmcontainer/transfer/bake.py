"""`bake`: add a cache to an image, as one more layer."""

import os
from collections.abc import Sequence

from warmcontainer.arguments.run_args import RunArgs
from warmcontainer.engine import temporary_images
from warmcontainer.engine.image_files import files_of
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import InputError, UsageError
from warmcontainer.planner import bake_label, kinds
from warmcontainer.planner.container import Container
from warmcontainer.planner.records import Purpose, Slot, Use
from warmcontainer.prepare.plan_container import plan_container, require_image, storage_of
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.ready_cache import Prepared
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import bytecode_part
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import cache_access, cache_image, load_image
from warmcontainer.transfer.layer_writer import Layer, LayerWriter, place_in
from warmcontainer.transfer.read_cache import Outgoing


def check_request(setup: Setup, args: RunArgs, tag: str) -> str:
    """Refuse what can be refused before the long warm. Returns the new image's full name."""
    require_image(args)
    if args.command:
        raise UsageError(
            f"bake takes no command after the image, but got {args.command[0]!r}",
            fix="give the workload as --warm-up 'COMMAND'",
        )
    repository, version = cache_image.parse_reference(tag)
    if ":" in version:
        raise UsageError("--tag cannot be a digest", fix=f"write it like {repository}:warm")
    cache_access.require_local(setup.open())
    temporary_images.sweep(setup.engine, setup.store)
    return cache_image.join_reference(repository, version or "latest")


def bake(warmed: Planned, reference: str, say: Reporter, *, same_hardware: bool = False) -> None:
    """Bake what the store holds for the container that `warmed` was planned for."""
    setup, facts = warmed.setup, warmed.facts
    earlier = _earlier_bakes(warmed)
    # The new image must be warm with no flags, and must carry no value from this command line.
    container = Container(facts.container.image, facts.container.user)
    purpose = Purpose(Use.BAKE, same_hardware=same_hardware)
    planned = plan_container(setup, container, facts.image, purpose)
    for warning in planned.plan.warnings:
        if warning not in warmed.plan.warnings:
            say.warn(warning)
    with Prepared(planned), scratch(setup.store) as space:
        with cache_access.reading(setup, planned.cache, facts.image.id, say) as outgoing:
            slots = _choose(planned, warmed, outgoing, say)
            layer, grown = _layer(planned, slots, outgoing, space.path)
        if not slots:
            setup.engine.tag_image(facts.image.id, *cache_image.parse_reference(reference))
            say.warn(f"{reference} has no cache; {cache_access.ALL_STAYED}")
            return
        if earlier and not grown:
            setup.engine.tag_image(facts.image.id, *cache_image.parse_reference(reference))
            say(f"{facts.container.image} has all of this cache already; tagged it {reference}")
            return
        record = _record(planned, grown or slots)
        load_image.load_on_top(
            setup,
            reference,
            facts.image,
            layer,
            lambda config: bake_label.changed_config(
                config, planned.plan, slots, [*earlier, record]
            ),
        )
    host = f" for {record.arch} with driver {record.driver}" if record.arch else ""
    say(f"baked {reference} ({', '.join(record.kinds)}){host}: {outgoing.tally}")


def _earlier_bakes(planned: Planned) -> list[bake_label.Bake]:
    """Return the bakes that the image has already."""
    try:
        return bake_label.read_label(planned.facts.image.labels)
    except ValueError as error:
        raise InputError(
            f"cannot add to the label {bake_label.LABEL} of {planned.facts.container.image}: "
            f"{error}",
            fix="upgrade warmcontainer, or bake the image that this one was made from",
        ) from error


def _choose(planned: Planned, warmed: Planned, outgoing: Outgoing, say: Reporter) -> list[Slot]:
    """Return the slots that have entries to bake, and say why others are left out."""

    def filled(of: Planned) -> list[Slot]:
        slots = (
            slot
            for slot in of.plan.slots
            if slot.kind != kinds.AOTAUTOGRAD and not slot.part.field("line")
        )
        return [slot for slot in slots if slot.kind.name in outgoing.kinds_in(slot.part)]

    slots = filled(planned)
    left_out = {row.kind: row.reason for row in planned.plan.left_out if not row.is_hint}
    left_out.pop(kinds.BYTECODE.name, "")
    left_out |= {slot.kind.name: "" for slot in planned.plan.slots if slot not in slots}
    for kind, part, path, *_ in filled(warmed):
        if all((slot.kind, slot.part) != (kind, part) for slot in slots):
            elsewhere = f"the image does not look for it at {path}; set {kind.variable} only there"
            if part.field("sources"):
                elsewhere = "it was made from mounted sources; copy those into the image"
            say.warn(f"left out {kind.name}: {left_out.pop(kind.name, '') or elsewhere}")
    if slots and left_out:
        say(f"left out {', '.join(left_out)}: empty; give a --warm-up that fills them")
    if not slots and not outgoing.withheld.summary():
        warmth = storage_of(planned.setup).warmth(planned)
        raise UsageError(
            f"there is no cache to bake{'' if warmth.warm else f' ({warmth.detail})'}",
            fix="give the GPU with --gpus all, and a workload that compiles with --warm-up",
        )
    return slots


def _layer(
    planned: Planned, slots: Sequence[Slot], outgoing: Outgoing, workspace: str
) -> tuple[Layer, list[Slot]]:
    """Write the layer. Return it, and the slots for which it has more than the base."""
    store, engine = planned.setup.store, planned.setup.engine
    with files_of(engine, store, planned.facts.image.id) as below:
        places = [place_in(below, slot.path) for slot in slots]
        hooks = {slot.hook: place_in(below, slot.hook) for slot in slots if slot.hook}
    with open(os.path.join(workspace, "layer.tar"), "wb") as file:
        writer, grown = LayerWriter(file), []
        for slot, place in zip(slots, places, strict=True):
            files = outgoing.files(slot.part, slot.subfolder)
            if slot.hook:
                writer.add_hook(hooks[slot.hook], bytecode_part.hook_files())
                writer.add_unlisted(place, files)
                grown.append(slot)
            elif writer.add_cache(place, files, is_driver=slot.kind == kinds.CUDA):
                grown.append(slot)
        return writer.finish(), grown


def _record(planned: Planned, slots: Sequence[Slot]) -> bake_label.Bake:
    """Return this bake's row of the label."""
    facts, machine = planned.facts, planned.facts.machine
    is_bound = any(slot.kind.is_bound_to_hardware for slot in slots)
    models = (machine.cpu_model, machine.gpu_models)
    return bake_label.Bake(
        base=facts.container.image,
        base_id=facts.image.id,
        driver=machine.driver,
        arch=machine.arch_names,
        kinds=tuple(slot.kind.name for slot in slots),
        hardware=" and ".join(filter(None, models)) if is_bound else "",
    )
