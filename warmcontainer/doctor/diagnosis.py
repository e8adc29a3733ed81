"""The verdict on a whole image or folder for one GPU, and what compiling it would cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warmcontainer.cuda import alternatives, compatibility, toolkit
from warmcontainer.cuda.compatibility import PTX_BYTES_PER_CORE_SECOND, VERDICTS, Judgement, Verdict
from warmcontainer.cuda.inventory import CompatDriver, Inventory
from warmcontainer.cuda.library_choice import likely_libraries

# Measured with cuBLAS 10.1.
CACHE_BYTES_PER_PTX_BYTE = 1.6


@dataclass(frozen=True)
class Subject:
    """What is examined: an image with its configuration, or a path."""

    kind: Literal["image", "path"]
    name: str
    inventory: Inventory
    image_id: str = ""
    command: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str = "/"
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GpuTarget:
    """The GPU that it is to run on."""

    arch: int
    driver_cuda: tuple[int, ...] = ()
    """The newest CUDA version that the driver supports; () if unknown."""
    gpu_count: int = 0
    """In the whole host; 0 if unknown."""
    driver: str = ""
    """Its version; empty if unknown."""


class Estimate(NamedTuple):
    """What compiling would cost."""

    ptx_bytes: int
    core_seconds: float
    cache_bytes: int

    @property
    def is_slight(self) -> bool:
        """Whether it is too little to explain a slow start."""
        return self.core_seconds < 1


@dataclass(frozen=True)
class Diagnosis:
    """The judgement of each library of a subject, for one GPU."""

    subject: Subject
    target: GpuTarget
    counted: tuple[Judgement, ...]
    """The libraries behind the verdict, worst first."""
    others: tuple[Judgement, ...]
    """Those that neither the command nor a framework is known to load."""
    passed_over: tuple[Judgement, ...] = ()
    """Those of alternative builds that the program would not pick."""

    @property
    def verdict(self) -> Verdict:
        return compatibility.worst(map(self.verdict_of, self.counted))

    @property
    def estimate(self) -> Estimate:
        ptx_bytes = sum(map(all_ptx_bytes, self.with_verdict(Verdict.JIT)))
        return Estimate(
            ptx_bytes,
            ptx_bytes / PTX_BYTES_PER_CORE_SECOND,
            round(ptx_bytes * CACHE_BYTES_PER_PTX_BYTE),
        )

    def with_verdict(self, verdict: Verdict) -> list[Judgement]:
        """Return the libraries behind the verdict that have this one."""
        return [judgement for judgement in self.counted if self.verdict_of(judgement) == verdict]

    def is_too_new(self, judgement: Judgement) -> bool:
        """Return whether a library's PTX is newer than the host's driver."""
        return _is_too_old(self.target.driver_cuda, judgement)

    @property
    def compat_driver(self) -> CompatDriver | None:
        """The image's own libcuda, if it replaces the host's under `--gpus`."""
        subject = self.subject
        return toolkit.compat_in_use(subject.inventory, subject.env, self.target.driver, True)

    def verdict_of(self, judgement: Judgement) -> Verdict:
        """Return a library's verdict, taking the driver's version into account."""
        if self.is_too_new(judgement):
            own = self.compat_driver
            if not own or _is_too_old(compatibility.cuda_for_driver(own.version), judgement):
                return Verdict.CANNOT_RUN
        return judgement.verdict


def _is_too_old(driver_cuda: tuple[int, ...], judgement: Judgement) -> bool:
    """Return whether a driver is known not to support the CUDA version of a library's PTX."""
    return bool(driver_cuda) and driver_cuda < judgement.needs_cuda


def all_ptx_bytes(judgement: Judgement) -> int:
    """Return the PTX that the driver compiles of a library, its `-rdc` code included."""
    return judgement.modules.ptx_bytes + judgement.relocatable.ptx_bytes


def diagnose(subject: Subject, target: GpuTarget) -> Diagnosis:
    """Judge each library for a GPU.

    Images hold libraries that nothing loads, so all count only where none is known to.
    """
    inventory = subject.inventory
    likely = likely_libraries(inventory, subject.command, subject.env, subject.workdir)
    paths = {library.path for library in likely or inventory.libraries}
    judgements = sorted(
        (compatibility.judge(library, target.arch) for library in inventory.libraries),
        key=lambda judgement: (-VERDICTS.index(judgement.verdict), -all_ptx_bytes(judgement)),
    )
    whole = Diagnosis(subject, target, tuple(judgements), ())
    unused = _passed_over(whole)
    used = [j for j in judgements if j.library.path not in unused]
    return Diagnosis(
        subject,
        target,
        counted=tuple(j for j in used if j.library.path in paths),
        others=tuple(j for j in used if j.library.path not in paths),
        passed_over=tuple(j for j in judgements if j.library.path in unused),
    )


def _passed_over(whole: Diagnosis) -> set[str]:
    """Return the paths in alternative builds, but for the newest of each that can run."""
    broken = {j.library.path for j in whole.with_verdict(Verdict.CANNOT_RUN)}
    unused = set()
    for builds in alternatives.families(whole.subject.inventory.libraries):
        usable = [build for build in builds if not any(lib.path in broken for lib in build)]
        if usable:
            unused |= {lib.path for build in builds if build is not usable[0] for lib in build}
    return unused
