"""What the driver does with a module, and so with a library, on one architecture."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmcontainer.binary.fatbin import CUBIN, PTX, Entry, Module
from warmcontainer.cuda.architectures import format_architecture
from warmcontainer.cuda.inventory import Library
from warmcontainer.text.enums import TextEnum
from warmcontainer.text.units import version_tuple


class Verdict(TextEnum):
    """What the driver does with a library or an image, from best to worst."""

    NO_CUDA = "no-cuda"
    NATIVE = "native"
    JIT = "jit"
    CANNOT_RUN = "cannot-run"


VERDICTS = tuple(Verdict)

# Measured with cuBLAS 10.1 on an H100 host with driver 580. Other code and CPUs differ.
PTX_BYTES_PER_CORE_SECOND = 390_000

# Kernels tuned for particular GPUs span one or two generations. More means "for every GPU".
_GENERAL_PURPOSE_GENERATIONS = 3

# From PTX 7.0 on, the CUDA version is the PTX version plus 4.0, except for these.
_IRREGULAR_PTX_VERSIONS = {
    500: (8, 0),
    600: (9, 0),
    601: (9, 1),
    602: (9, 2),
    603: (10, 0),
    604: (10, 1),
    605: (10, 2),
    806: (12, 7),
    807: (12, 8),
    808: (12, 9),
}

# The first driver branch of each CUDA version.
_DRIVER_BRANCHES = (
    "346=7.0 352=7.5 367=8.0 384=9.0 387=9.1 396=9.2 410=10.0 418=10.1 440=10.2 450=11.0 455=11.1 "
    "460=11.2 465=11.3 470=11.4 495=11.5 510=11.6 515=11.7 520=11.8 525=12.0 530=12.1 535=12.2 "
    "545=12.3 550=12.4 555=12.5 560=12.6 565=12.7 570=12.8 575=12.9 580=13.0 590=13.1 595=13.2"
)


class Counts(NamedTuple):
    """Modules by what the driver does with them, and the PTX that it compiles."""

    native: int = 0
    jit: int = 0
    unusable: int = 0
    ptx_bytes: int = 0


@dataclass(frozen=True)
class Judgement:
    """What the driver does with one library on one architecture."""

    library: Library
    verdict: Verdict
    modules: Counts
    relocatable: Counts
    missing: int
    """The unusable modules that look meant for every GPU, but predate this one."""
    needs_cuda: tuple[int, ...]
    """The CUDA version that a driver needs for the PTX that it would compile; () if none."""


def runs_on(entry: Entry, arch: int) -> bool:
    """Return whether a GPU of this architecture can use the entry."""
    if entry.target == "a":
        return entry.arch == arch
    if entry.kind == CUBIN or entry.target == "f":
        return entry.arch // 10 == arch // 10 and entry.arch <= arch
    return entry.arch <= arch


def is_native(module: Module, arch: int) -> bool:
    """Return whether a module has machine code for the architecture."""
    return any(entry.kind == CUBIN and runs_on(entry, arch) for entry in module.entries)


def jit_entry(module: Module, arch: int) -> Entry | None:
    """Return the PTX that the driver compiles on `arch`, or None if the module is native or
    unusable.
    """
    if is_native(module, arch):
        return None
    fitting = [entry for entry in module.entries if entry.kind == PTX and runs_on(entry, arch)]
    closeness = {"": 0, "f": 1, "a": 2}
    return max(fitting, key=lambda entry: (entry.arch, closeness[entry.target]), default=None)


def cuda_for_ptx(ptx_version: int) -> tuple[int, int]:
    """Return the oldest CUDA version whose driver compiles this PTX version (604 for 6.4)."""
    if ptx_version < 500:
        return (7, 5)
    major, minor = divmod(ptx_version, 100)
    return _IRREGULAR_PTX_VERSIONS.get(ptx_version, (major + 4, minor))


def cuda_for_driver(driver: str) -> tuple[int, ...]:
    """Return the newest CUDA version that a driver supports; () for a driver outside the table."""
    rows = [tuple(map(version_tuple, row.split("="))) for row in _DRIVER_BRANCHES.split()]
    branch = version_tuple(driver)[:1]
    if branch > rows[-1][0]:
        return ()
    return max((cuda for first, cuda in rows if first <= branch), default=())


def judge(library: Library, arch: int) -> Judgement:
    """Count a library's native, compiled and unusable modules, and give the verdict."""
    modules, version = _count(library.modules, arch)
    with_kernels = [module for module in library.modules if not module.is_stub]
    unusable = [module for module in with_kernels if not _is_usable(module, arch)]
    usable = len(with_kernels) - len(unusable)
    missing = sum(_predates_gpu(module, arch) for module in unusable)
    relocatable = Counts()
    # `-rdc` code is linked into one ordinary module, and is only used where that does not fit.
    if unusable or not with_kernels:
        relocatable, relocatable_version = _count(library.relocatable, arch)
        if relocatable.jit:
            version = max(version, relocatable_version)
            usable, missing = usable + 1, max(0, missing - 1)
        elif not with_kernels and not relocatable.unusable:
            usable += relocatable.native
    if usable == 0 or missing > usable:
        verdict = Verdict.CANNOT_RUN
    else:
        verdict = Verdict.JIT if modules.jit or relocatable.jit else Verdict.NATIVE
    needs_cuda = cuda_for_ptx(version) if version else ()
    return Judgement(library, verdict, modules, relocatable, missing, needs_cuda)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index, default=Verdict.NO_CUDA)


def _predates_gpu(module: Module, arch: int) -> bool:
    """Return whether a module was built for every GPU of its day, and this one is newer.

    One that knows newer GPUs skips this one on purpose.
    """
    generations = {entry.arch // 10 for entry in module.entries}
    return len(generations) >= _GENERAL_PURPOSE_GENERATIONS and max(generations) < arch // 10


def _is_usable(module: Module, arch: int) -> bool:
    return any(runs_on(entry, arch) for entry in module.entries)


def _count(modules: Sequence[Module], arch: int) -> tuple[Counts, int]:
    """Return the counts, and the newest PTX version among what is compiled."""
    native = sum(is_native(module, arch) for module in modules)
    compiled = [entry for module in modules if (entry := jit_entry(module, arch))]
    unusable = len(modules) - native - len(compiled)
    counts = Counts(native, len(compiled), unusable, sum(entry.size for entry in compiled))
    return counts, max((entry.version for entry in compiled), default=0)


def built_for(library: Library) -> str:
    """Return the architectures that a library has native code and PTX for, in words."""
    targets = {
        (entry.kind, entry.arch, entry.target)
        for module in library.modules + library.relocatable
        if not module.is_stub
        for entry in module.entries
    }
    parts = []
    for kind, title in (("cubin", "native code"), ("ptx", "PTX")):
        names = [format_architecture(a) + t for k, a, t in sorted(targets) if k == kind]
        parts.append(f"{title} for {', '.join(names)}" if names else f"no {title}")
    return "; ".join(parts)
