"""`doctor IMAGE` and `doctor --path`: gather what is examined, and the GPUs to judge it for."""

from collections.abc import Callable, Sequence

from warmcontainer.cuda.compatibility import cuda_for_driver
from warmcontainer.doctor.diagnosis import GpuTarget, Subject
from warmcontainer.errors import UsageError
from warmcontainer.scan.path_scan import scan_path

OnProgress = Callable[[int, int | None], None]
"""Gets the bytes read so far, and the total if it is known."""


def choose_targets(archs: Sequence[int], driver: str) -> list[GpuTarget]:
    """This host's GPUs, unless `archs` names some. Those may be anywhere, with any driver."""
    if archs:
        return [
            GpuTarget(arch, cuda_for_driver(driver), 0, driver) for arch in dict.fromkeys(archs)
        ]
    from warmcontainer.gpu import detect
    from warmcontainer.store.root import Store

    machine = detect.machine(Store.locate())
    if not machine.gpus:
        raise UsageError(
            f"there is no GPU to judge for: {machine.gpu_problem or 'this host has none'}",
            fix="name one, such as --arch sm_86 or --arch H100",
        )
    driver = driver or machine.driver
    cuda = cuda_for_driver(driver)
    return [GpuTarget(arch, cuda, len(machine.gpus), driver) for arch in machine.archs]


def examine_path(path: str, on_progress: OnProgress) -> Subject:
    return Subject("path", path, scan_path(path, lambda done: on_progress(done, None)))
