"""Why precompiling on this host would be of no use to a container."""

from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.prepare.planned import Planned


def obstacle(planned: Planned) -> str:
    """Return why entries compiled on this host would not reach the container, if they would not."""
    machine = planned.facts.machine
    if not planned.storage.is_on_host:
        return "the engine is on another host"
    if not machine.gpus:
        return machine.gpu_problem or "this host has no NVIDIA driver or GPU"
    if setting := disabling_setting(planned.facts.env):
        return f"{setting} turns the driver's cache off"
    return "" if planned.plan.driver_slot else "the driver's cache is not one that we keep"
