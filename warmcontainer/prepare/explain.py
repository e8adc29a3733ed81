"""Describe a plan's facts and decisions, for the trace and for `--warm-verbose`."""

from collections.abc import Iterator

from warmcontainer.planner import kinds
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.records import CachePlan, PlanOptions
from warmcontainer.system import trace


def decisions(plan: CachePlan, options: PlanOptions) -> Iterator[tuple[str, str]]:
    """Yield each kind's name, with where it is kept or why it is not."""
    slots = {slot.kind.name: slot for slot in plan.slots}
    reasons = {row.kind: row.reason for row in plan.left_out}
    considered = {kind.name: kind for kind in options.kinds}
    for name, kind in (kinds.BY_NAME | considered).items():
        if name not in considered:
            yield name, "off: it is not enabled" if kind.opt_in else "off: it is disabled"
        elif name in reasons:
            yield name, f"off: {reasons[name]}"
        elif slot := slots.get(name):
            key = ", ".join(f"{field}={value[:40]}" for field, value in slot.part.key if value)
            yield name, f"kept at {slot.path}, in the part {slot.part.folder_name} ({key})"
        elif kind.settings and not kind.variable:
            yield name, f"on: it sets {', '.join(kind.settings)}"
        else:
            yield name, "off: the folder that it lies in is not kept"


def trace_plan(facts: Facts, options: PlanOptions, plan: CachePlan) -> None:
    """Write the facts and each decision to the trace. Of variables, only the names go in."""
    if not trace.is_on():
        return
    container = facts.container
    trace.event(
        "facts",
        image=container.image,
        build=facts.image.build,
        python=facts.python,
        uid=facts.account.uid,
        driver=facts.machine.driver,
        arch=facts.machine.arch_names,
        cpu=facts.machine.cpu_model,
        frameworks=dict(facts.frameworks),
        variables=sorted(container.env),
        mounts=[mount.target for mount in container.mounts],
        stdin=container.interactive,
        sources=facts.sources,
        shipped=dict(facts.shipped),
    )
    for name, decision in decisions(plan, options):
        trace.event("decision", cache=plan.name, kind=name, decision=decision)
