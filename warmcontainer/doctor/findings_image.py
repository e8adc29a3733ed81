"""Findings about an image or a path. To add one, write a check and list it in `_CHECKS`."""

import shlex
from collections.abc import Iterable, Iterator

from warmcontainer.cuda import miscomputing, toolkit
from warmcontainer.cuda.architectures import format_architecture
from warmcontainer.cuda.compatibility import Verdict, built_for
from warmcontainer.cuda.frameworks import describe
from warmcontainer.doctor import findings, findings_bake, findings_left_out
from warmcontainer.doctor.diagnosis import Diagnosis
from warmcontainer.doctor.findings import Finding, Severity, counted
from warmcontainer.doctor.native_releases import first_cudnn, lasting_fix
from warmcontainer.planner.driver_settings import disabling_setting
from warmcontainer.planner.kinds import DRIVER_MAX_BYTES
from warmcontainer.text.units import format_duration, format_size, version_tuple

_DRIVER_DEFAULT_LIMIT_BYTES = 1 << 30


def image_findings(diagnosis: Diagnosis) -> tuple[Finding, ...]:
    """Return the findings of every check, the worst first."""
    return findings.worst_first(finding for check in _CHECKS for finding in check(diagnosis))


def _missing_code(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report libraries and modules with no code at all for the GPU."""
    name = format_architecture(diagnosis.target.arch)
    fix = lasting_fix(diagnosis.subject.inventory.frameworks, diagnosis.target.arch)
    if broken := [j for j in diagnosis.counted if j.verdict == Verdict.CANNOT_RUN]:
        yield Finding(
            "no-kernel-image",
            Severity.ERROR,
            f"There is neither native code nor usable PTX for {name}, so kernels fail with "
            '"no kernel image is available". A cache cannot help.',
            tuple(f"{j.library.path}: {built_for(j.library)}" for j in broken),
            fix,
            cache_helps=False,
        )
    if partial := [j for j in diagnosis.counted if j.missing and j.verdict != Verdict.CANNOT_RUN]:
        yield Finding(
            "kernels-missing",
            Severity.WARNING,
            f"Some modules that were built for many GPUs have no code for {name}. An operation "
            'that needs one fails with "no kernel image is available".',
            tuple(f"{j.library.path}: {counted(j.missing, 'module')}" for j in partial),
            fix,
            cache_helps=False,
        )


def _ptx_too_new(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report PTX that the driver is too old to compile."""
    if too_new := list(filter(diagnosis.is_too_new, diagnosis.counted)):
        needed = _dotted(max(j.needs_cuda for j in too_new))
        has_own_driver = Verdict.CANNOT_RUN not in map(diagnosis.verdict_of, too_new)
        yield Finding(
            "ptx-too-new",
            Severity.WARNING if has_own_driver else Severity.ERROR,
            f"The PTX is newer than the driver, which supports CUDA "
            f"{_dotted(diagnosis.target.driver_cuda)} and cannot compile it. A cache cannot help."
            + (" It runs only if the image's own libcuda is used." if has_own_driver else ""),
            tuple(f"{j.library.path}: needs CUDA {_dotted(j.needs_cuda)}" for j in too_new),
            f"Upgrade the host's driver to one for CUDA {needed} or later, or use a build with "
            f"native code for {format_architecture(diagnosis.target.arch)}.",
            cache_helps=False,
        )


def _jit(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report what the driver compiles at start, and the lasting fix."""
    compiled = diagnosis.with_verdict(Verdict.JIT)
    if not compiled:
        return
    subject, estimate = diagnosis.subject, diagnosis.estimate
    image = shlex.quote(subject.name) if subject.kind == "image" else "IMAGE"
    modules = sum(j.modules.jit + j.relocatable.jit for j in compiled)
    yield Finding(
        "jit-compile",
        Severity.INFO if estimate.is_slight else Severity.WARNING,
        "The driver compiles PTX on one core at start, and every new container does it again.",
        (
            f"{format_size(estimate.ptx_bytes)} of PTX in {counted(modules, 'module')}",
            f"estimate, if all of it is loaded: {format_duration(estimate.core_seconds)} "
            f"on one core, and a cache of {format_size(estimate.cache_bytes)}",
        ),
        f"Use `warmcontainer run` in place of `docker run`, which keeps the result. "
        f"`warmcontainer warm {image}` compiles it beforehand, on every core.",
        cache_helps=True,
    )
    installed = [describe(*item) for item in subject.inventory.frameworks.items()]
    yield Finding(
        "no-native-code",
        Severity.INFO,
        f"The lasting fix is native code for {format_architecture(diagnosis.target.arch)}.",
        (*installed, *(f"{j.library.path}: {built_for(j.library)}" for j in compiled)),
        lasting_fix(subject.inventory.frameworks, diagnosis.target.arch),
    )
    if linked := [j for j in compiled if j.relocatable.jit]:
        yield Finding(
            "relocatable-code",
            Severity.INFO,
            "Code built with `-rdc` is cached part by part, and linked again at every start.",
            tuple(
                f"{j.library.path}: {format_size(j.relocatable.ptx_bytes)} of PTX" for j in linked
            ),
            f"`warmcontainer warm {image}` compiles the parts with the rest.",
            cache_helps=True,
        )


def _baked(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report whether a baked cache fits."""
    target = diagnosis.target
    return findings_bake.findings(diagnosis.subject.labels, target.arch, target.driver)


def _cache_settings(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report variables of the image that disable the driver's cache, or are misspelt."""
    env = diagnosis.subject.env
    if setting := disabling_setting(env):
        yield Finding(
            "cache-disabled",
            Severity.WARNING,
            "The image's environment leaves the driver with no cache, so it compiles at every "
            "start whatever is mounted.",
            (setting,),
            f"Pass -e CUDA_CACHE_DISABLE=0 -e CUDA_CACHE_MAXSIZE={DRIVER_MAX_BYTES}. The size "
            "must be a plain number of bytes.",
        )
    if "CUDA_CACHE_MAX_SIZE" in env:
        yield Finding(
            "cache-variable-misspelled",
            Severity.WARNING,
            "The driver ignores this variable of the image.",
            (f"CUDA_CACHE_MAX_SIZE={env['CUDA_CACHE_MAX_SIZE']}",),
            "Spell it CUDA_CACHE_MAXSIZE.",
        )


def _cache_limit(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report a cache that would outgrow the driver's limit."""
    needed = diagnosis.estimate.cache_bytes
    if disabling_setting(diagnosis.subject.env):
        return
    setting = diagnosis.subject.env.get("CUDA_CACHE_MAXSIZE", "")
    is_set = bool(setting)
    limit = min(int(setting), DRIVER_MAX_BYTES) if is_set else _DRIVER_DEFAULT_LIMIT_BYTES
    if needed <= limit:
        return
    source = "the image's CUDA_CACHE_MAXSIZE" if is_set else "the driver's default"
    fix = f"Pass -e CUDA_CACHE_MAXSIZE={DRIVER_MAX_BYTES}."
    if needed > DRIVER_MAX_BYTES:
        fix = (
            f"The driver keeps {format_size(DRIVER_MAX_BYTES)} at most. Warm only the "
            "libraries that the workload uses, or move to native code."
        )
    elif not is_set:
        fix = f"{fix} `warmcontainer run` raises the limit by itself."
    yield Finding(
        "cache-over-limit",
        Severity.WARNING,
        "The cache would outgrow the driver's limit, and whatever is evicted is compiled again.",
        (f"estimate: {format_size(needed)}", f"limit: {format_size(limit)}, {source}"),
        fix,
    )


def _old_cudnn(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report math libraries that predate the GPU."""
    inventory, arch = diagnosis.subject.inventory, diagnosis.target.arch
    have, wanted = version_tuple(inventory.cudnn_version), first_cudnn(arch)
    # A bare 8, from a file name, may be any 8.x.
    is_older = have and have < version_tuple(wanted)[: len(have)]
    if is_older or (inventory.miscomputing_libraries and arch >= miscomputing.FIRST_AFFECTED_ARCH):
        yield Finding(
            "old-cudnn",
            Severity.WARNING,
            f"Its math libraries predate {format_architecture(arch)}. They may give wrong numbers "
            "or NaNs there, however warm the cache is.",
            (f"cuDNN {inventory.cudnn_version}" if is_older else inventory.miscomputing_libraries,),
            f"Use an image with cuDNN {wanted} or later, or check results against an older GPU.",
            cache_helps=False,
        )


def _compat_driver(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report a libcuda of the image that replaces the host's."""
    if driver := diagnosis.compat_driver:
        yield Finding(
            "compat-libcuda",
            Severity.WARNING,
            "There is a libcuda of its own here. Where it takes the place of the host's, cache "
            "entries compiled outside the container do not match.",
            (f"{driver.path}: driver {driver.version}",),
            "`warmcontainer warm --gpus all IMAGE` compiles inside the container. Check with "
            "`warmcontainer verify`.",
        )


def _requirements(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report NVIDIA_REQUIRE_* variables that the host does not meet."""
    env, target = diagnosis.subject.env, diagnosis.target
    host = {"cuda": target.driver_cuda, "driver": version_tuple(target.driver)}
    if unmet := toolkit.unmet_requirements(env, host | {"arch": divmod(target.arch, 10)}):
        yield Finding(
            "driver-refused",
            Severity.ERROR,
            "The image asks for another driver or GPU, so NVIDIA's toolkit refuses `--gpus`.",
            tuple(f"{name}={env[name][:200]}" for name in unmet),
            "Upgrade the driver, or use an image for an older CUDA. NVIDIA_DISABLE_REQUIRE=1 skips "
            "the check.",
            cache_helps=False,
        )


def _frameworks(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report the start-up costs that each framework has besides the driver's."""
    installed, gpus = diagnosis.subject.inventory.frameworks, diagnosis.target.gpu_count
    on_gpu = diagnosis.verdict != Verdict.NO_CUDA
    searches = diagnosis.subject.env.get("MXNET_CUDNN_AUTOTUNE_DEFAULT") != "0"
    if "mxnet" in installed and searches:
        yield findings.convolution_search(describe("mxnet", installed["mxnet"]))
    if "torch7" in installed:
        yield findings.expose_fewer_gpus(
            "Torch7's cutorch and cudnn set up every visible GPU when they are loaded.",
            "Torch7",
            *([f"{gpus} GPUs in this host"] if gpus > 1 else []),
        )
    elif gpus > 1 and on_gpu:
        yield findings.several_gpus(gpus)
    if compilers := [name for name in ("tensorflow", "pytorch", "jax") if name in installed]:
        yield Finding(
            "framework-compiles",
            Severity.INFO,
            "The framework can also compile code while it runs (XLA, Triton, torch.compile), "
            "which no scan can see.",
            tuple(describe(name, installed[name]) for name in compilers),
            "`warmcontainer run` keeps those caches too, where the version has them. "
            "`warmcontainer bench` shows what they save.",
            cache_helps=True,
        )
    if diagnosis.verdict == Verdict.NATIVE:
        name = format_architecture(diagnosis.target.arch)
        yield findings.steady_state(f"the driver has nothing to compile for {name}")


def _bytecode(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Report Python packages without bytecode."""
    if folders := diagnosis.subject.inventory.uncompiled:
        yield Finding(
            "bytecode-missing",
            Severity.WARNING,
            "Python compiles each module that it imports, in every new container.",
            tuple(f"{folder}: {counted(count, 'module')}" for folder, count in folders.items()),
            f"Add `RUN python3 -m compileall -q -j0 {shlex.join(folders)} || true` to the "
            "Dockerfile. Until then, `warmcontainer warm` caches it.",
            cache_helps=True,
        )


def _dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))


_CHECKS = (
    _missing_code,
    _ptx_too_new,
    _baked,
    _jit,
    _cache_settings,
    _cache_limit,
    _old_cudnn,
    _compat_driver,
    _requirements,
    _frameworks,
    _bytecode,
    findings_left_out.packages,
    findings_left_out.other_libraries,
    findings_left_out.alternative_builds,
    lambda diagnosis: findings_left_out.unreadable(diagnosis.subject.inventory),
)
