"""cuDNN 7 gives wrong numbers on GPUs that came after it. docs/limits.md has the experiment."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence

from warmcontainer.binary.fatbin import PTX, Module
from warmcontainer.binary.region import Region
from warmcontainer.core import kinds
from warmcontainer.core.facts import Machine

FIRST_AFFECTED_ARCH = 80
# cuDNN's small modules name its namespace, which shows even in their compressed PTX.
_NAMESPACE, _SMALL_BYTES = b"ZN5cudnn", 16 << 10
_OPT_INS = {"tensorflow": kinds.TENSORFLOW_NO_AUTOTUNE}


def is_in(path: str, file: Region, modules: Sequence[Module]) -> bool:
    """MXNet's wheels hold cuDNN inside their own library."""
    entries = [(module, entry) for module in modules for entry in module.entries]
    if not entries or any(entry.arch >= FIRST_AFFECTED_ARCH for _, entry in entries):
        return False
    return posixpath.basename(path).startswith("libcudnn") or any(
        _NAMESPACE in file.read(module.offset + entry.offset, entry.stored_size, "a module")
        for module, entry in entries
        if entry.kind == PTX and entry.stored_size < _SMALL_BYTES
    )


def opt_ins(frameworks: Mapping[str, str]) -> list[kinds.Kind]:
    """The kinds that keep all these frameworks away from the broken algorithm, if any do."""
    return [_OPT_INS[name] for name in frameworks] if set(frameworks) <= set(_OPT_INS) else []


def warnings(
    library: str, machine: Machine, frameworks: Mapping[str, str], env: Mapping[str, str]
) -> Iterator[str]:
    """`library` is `Inventory.old_cudnn`. Nothing is said if `env` already avoids the fault."""
    gpu = next((gpu for gpu in machine.gpus if gpu.arch >= FIRST_AFFECTED_ARCH), None)
    remedies = opt_ins(frameworks)
    missing = [kind.name for kind in remedies if not kind.settings.items() <= env.items()]
    if library and gpu and (missing or not remedies):
        opt_in = f"set WARMCONTAINER_ENABLE={','.join(missing)}, or " if missing else ""
        yield (
            f"the cuDNN in {library} predates the {gpu.name}, and its convolutions can be wrong "
            f"there, with or without a cache; {opt_in}use an image with cuDNN 8 or later"
        )
