"""Findings about the host itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from warmcontainer.doctor import findings
from warmcontainer.doctor.findings import Finding, Severity
from warmcontainer.errors import WarmcontainerError
from warmcontainer.housekeeping.outdated import RENEWAL
from warmcontainer.planner.facts import Machine
from warmcontainer.planner.kinds import DRIVER_MAX_BYTES
from warmcontainer.text.enums import TextEnum
from warmcontainer.text.units import format_size


class EngineState(TextEnum):
    """Whether the engine answers, and if not, why."""

    OK = "ok"
    NOT_INSTALLED = "not-installed"
    NOT_RUNNING = "not-running"
    NO_PERMISSION = "no-permission"
    NOT_ANSWERING = "not-answering"
    FAILING = "failing"


@dataclass(frozen=True)
class EngineHealth:
    """The state of the container engine."""

    url: str
    state: EngineState
    version: str = ""
    is_local: bool = True
    error: WarmcontainerError | None = None


@dataclass(frozen=True)
class StoreHealth:
    """The state of the store."""

    path: str
    filesystem: str = ""
    is_on_network: bool = False
    free_bytes: int | None = None
    is_open_to_others: bool = False
    error: WarmcontainerError | None = None


@dataclass(frozen=True)
class Host:
    """All that `doctor` has gathered of this host."""

    engine: EngineHealth
    toolkit: str
    """The sign that the NVIDIA Container Toolkit is installed; empty if there is none."""
    machine: Machine
    store: StoreHealth
    split_faults: tuple[str, ...] = ()
    """For each architecture on which the driver failed the trial of split compiles, how."""
    failures: tuple[str, ...] = ()
    lacks_for_gpus_flag: str = ""
    outdated: tuple[str, ...] = ()
    lacks_for_snapshots: tuple[str, ...] = ()
    stale_snapshots: tuple[str, ...] = ()
    agent_problem: str = ""


def host_findings(host: Host) -> tuple[Finding, ...]:
    """Return the findings about a host, the worst first."""
    found = [*_engine(host), *_gpus(host.machine), *_store(host.store), *_precompiling(host)]
    return findings.worst_first(found)


def _precompiling(host: Host) -> Iterator[Finding]:
    """Report failed background work, outdated caches, and a driver that cannot split compiles."""
    if host.failures:
        summary = "Work in the background failed in the last week. No container was stopped by it."
        fix = "Put right what it names. `warmcontainer warm IMAGE` compiles in the foreground."
        yield Finding("background-failed", Severity.WARNING, summary, host.failures, fix)
    if host.outdated:
        summary = f"The driver is now {host.machine.driver}, so some caches no longer apply."
        yield Finding("caches-outdated", Severity.WARNING, summary, host.outdated, f"{RENEWAL}.")
    if host.stale_snapshots:
        summary = "Some snapshots do not resume, so their containers start from the caches."
        fix = "Take each again with `warmcontainer snapshot`, or `warmcontainer cache rm ID` it."
        yield Finding("snapshots-stale", Severity.WARNING, summary, host.stale_snapshots, fix)
    if host.agent_problem:
        summary = (
            "The agent does not run, so containers wait for it and then start from the caches."
        )
        fix = "Start any with --warm-snapshot to replace it, or run `warmcontainer agent stop`."
        yield Finding("agent-down", Severity.WARNING, summary, (host.agent_problem,), fix)
    if host.split_faults:
        yield Finding(
            "split-compile-off",
            Severity.INFO,
            "This driver cannot compile one module on several cores for the cache, so a first "
            "start takes at least as long as its largest module.",
            host.split_faults,
            "Nothing: modules are compiled plainly, and the next driver is tried afresh.",
        )


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _from_error(code: str, summary: str, error: WarmcontainerError) -> Finding:
    """Return a finding with an error's problem and fix."""
    return Finding(code, Severity.ERROR, summary, (error.problem,), _sentence(error.fix))


def _engine(host: Host) -> Iterator[Finding]:
    """Report an engine that is out of reach or remote, and a missing toolkit."""
    engine = host.engine
    if engine.error:
        yield _from_error(f"engine-{engine.state}", "No container can start.", engine.error)
    if not engine.is_local:
        yield Finding(
            "engine-remote",
            Severity.WARNING,
            "The engine runs elsewhere, so the driver and GPUs listed here may not be its own.",
            (engine.url,),
            "Run `warmcontainer doctor` on the engine's host.",
        )
    elif not host.toolkit and not host.machine.amd_targets:
        yield Finding(
            "toolkit-missing",
            Severity.ERROR if host.machine.gpus else Severity.WARNING,
            "The NVIDIA Container Toolkit is not installed, so `--gpus` fails.",
            ("no nvidia runtime in the engine, no toolkit program and no CDI specification",),
            "Install nvidia-container-toolkit, run `sudo nvidia-ctk runtime configure`, and "
            "restart the engine.",
        )
    elif host.toolkit and host.lacks_for_gpus_flag:
        yield Finding(
            "toolkit-incomplete",
            Severity.WARNING,
            "Only a part of the NVIDIA Container Toolkit is set up, so `--gpus all` alone fails.",
            (f"found {host.toolkit}, but not {host.lacks_for_gpus_flag}",),
            "Install the whole nvidia-container-toolkit package. Or run `sudo nvidia-ctk cdi "
            "generate --output /etc/cdi/nvidia.yaml`, and ask with `--device nvidia.com/gpu=all`.",
        )


def _gpus(machine: Machine) -> Iterator[Finding]:
    """Report a missing or failing driver, persistence mode, and several GPUs."""
    if machine.gpu_problem:
        yield Finding(
            "driver-failing",
            Severity.ERROR,
            "The NVIDIA driver does not answer properly.",
            (machine.gpu_problem,),
            "Check `nvidia-smi`. After a driver upgrade, reboot.",
        )
    elif not machine.gpus and not machine.amd_targets:
        yield Finding(
            "no-gpu" if machine.driver else "driver-missing",
            Severity.WARNING,
            "This host has no usable GPU. Compile caches for the CPU still work.",
            (f"driver {machine.driver} lists no GPU" if machine.driver else "no NVIDIA driver",),
            "If there is a GPU, install its driver and check `nvidia-smi`. To ask about another "
            "host's GPU, use `warmcontainer doctor IMAGE --arch H100`.",
        )
    if off := [f"GPU {n}: {g.name}" for n, g in enumerate(machine.gpus) if g.persistence is False]:
        yield Finding(
            "persistence-off",
            Severity.WARNING,
            "Persistence mode is off, so an idle GPU is set up again for each container. That "
            "takes seconds.",
            tuple(off),
            "Start nvidia-persistenced, or run `sudo nvidia-smi -pm 1`.",
            cache_helps=False,
        )
    if len(machine.gpus) > 1:
        yield findings.several_gpus(len(machine.gpus))


def _store(store: StoreHealth) -> Iterator[Finding]:
    """Report a store that is unusable, on the network, nearly full, or open to others."""
    if store.error:
        yield _from_error("store-unusable", "No cache can be kept.", store.error)
    if store.is_on_network:
        yield Finding(
            "store-on-network",
            Severity.WARNING,
            "The store is on a network filesystem. Each host has its own caches there, and "
            "reads them more slowly than from a local disk.",
            (f"{store.path}: {store.filesystem}",),
            "Set WARMCONTAINER_HOME to a local disk, and move caches between hosts as copies.",
        )
    if store.free_bytes is not None and store.free_bytes < DRIVER_MAX_BYTES:
        yield Finding(
            "store-low-space",
            Severity.WARNING,
            f"One image's driver cache can take {format_size(DRIVER_MAX_BYTES)}, and the store "
            "has less room than that.",
            (f"{store.path}: {format_size(store.free_bytes)} free",),
            "Free some space, or set WARMCONTAINER_HOME to a larger disk.",
        )
    if store.is_open_to_others:
        yield Finding(
            "store-exposed",
            Severity.WARNING,
            "Other users of this host can reach the caches, and so run code in your containers.",
            (store.path,),
            "Run `chmod 700` on that folder.",
        )
