"""What `doctor` reports, and the advice that an image and a log have in common."""

from collections.abc import Iterable
from dataclasses import dataclass

from warmcontainer.text.enums import TextEnum


class Severity(TextEnum):
    """How much a finding matters, the worst first."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


@dataclass(frozen=True)
class Finding:
    """One thing that `doctor` has found, with its evidence and its fix."""

    code: str
    """Stable: scripts match on it, and docs/doctor.md lists each."""
    severity: Severity
    summary: str
    evidence: tuple[str, ...]
    fix: str
    cache_helps: bool | None = None
    """None where the question does not arise."""
    is_guess: bool = False
    """Whether the summary names a likely cause, and not a certain one."""


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: list(Severity).index(finding.severity)))


def convolution_search(*evidence: str) -> Finding:
    """Return the finding that MXNet searches its algorithms at every start."""
    return Finding(
        "convolution-search",
        Severity.WARNING,
        "MXNet times its convolution algorithms at every start, and for every new input shape. "
        "It keeps the result in memory only, so the search cannot be saved.",
        evidence,
        "Pass -e MXNET_CUDNN_AUTOTUNE_DEFAULT=0 to skip the search. cuDNN then guesses the "
        "algorithms, which may cost throughput: it suits short jobs and varying shapes, so "
        "measure both ways for a long job.",
        cache_helps=False,
    )


def steady_state(*evidence: str) -> Finding:
    """Return the finding that no cache changes the speed of running work."""
    return Finding(
        "steady-state-speed",
        Severity.INFO,
        "Speed once the work is running, such as images a second, is the same with any cache.",
        evidence,
        "If that is what is slow, profile the workload. Float16, larger batches and a faster "
        "input pipeline are the usual gains.",
        cache_helps=False,
    )


def expose_fewer_gpus(why: str, *evidence: str) -> Finding:
    """Return the advice to give a container fewer GPUs."""
    return Finding(
        "expose-fewer-gpus",
        Severity.INFO,
        why,
        evidence,
        "Expose only the GPUs that the container needs: --gpus device=0 instead of --gpus all.",
        cache_helps=False,
    )


def several_gpus(count: int) -> Finding:
    """Return that advice for a host with `count` GPUs."""
    return expose_fewer_gpus(
        "Frameworks may set up every GPU that they can see, which takes seconds for each.",
        f"{count} GPUs in this host",
    )


def counted(number: int, noun: str) -> str:
    """Return a phrase such as `1 file` or `3 files`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
