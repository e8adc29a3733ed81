"""`doctor IMAGE` and `doctor --path`: gather what is examined, and the GPUs to judge it for."""

import os
from collections.abc import Callable, Sequence

from warmcontainer.cuda.compatibility import cuda_for_driver
from warmcontainer.doctor.diagnosis import GpuTarget, Subject
from warmcontainer.engine import scratch
from warmcontainer.errors import EngineError
from warmcontainer.gpu import detect
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan.image_scan import scan_image
from warmcontainer.scan.path_scan import scan_path
from warmcontainer.store.root import Store

OnProgress = Callable[[int, int | None], None]
"""Gets the bytes read so far, and the total if it is known."""


def choose_targets(archs: Sequence[int], driver: str) -> list[GpuTarget]:
    """Return this host's GPUs, unless `archs` names some.

    Those may be anywhere, with any driver.
    """
    if archs:
        return [
            GpuTarget(arch, cuda_for_driver(driver), 0, driver) for arch in dict.fromkeys(archs)
        ]

    machine = detect.machine(Store.locate())
    driver = driver or machine.driver
    cuda = cuda_for_driver(driver)
    return [GpuTarget(arch, cuda, len(machine.gpus), driver) for arch in machine.archs]


def examine_path(path: str, on_progress: OnProgress) -> Subject:
    """Scan a file or folder of this host."""
    return Subject("path", path, scan_path(path, lambda done: on_progress(done, None)))


def examine_image(
    name: str, archs: Sequence[int], driver: str, on_progress: OnProgress
) -> tuple[Subject, list[GpuTarget]]:
    """Scan an image, and return it with the GPUs to judge it for."""
    setup = Setup.load()
    store, engine = setup.store, setup.engine
    if (image := engine.image(name)) is None:
        raise EngineError(
            f"the engine has no image named {name}",
            fix=f"use `--path {name}` for a file or folder"
            if os.path.exists(name)
            else f"check the name, or run `docker pull {name}` first",
        )
    targets = choose_targets(archs, driver) if archs or engine.endpoint.socket_path else []
    scratch.sweep(store, engine)
    inventory = scan_image(
        engine, store, image.id, lambda done: on_progress(done, image.size_bytes)
    )
    subject = Subject(
        "image",
        name,
        inventory,
        image.id,
        command=image.entrypoint + image.command,
        env=image.env,
        workdir=image.workdir or "/",
        labels=image.labels,
    )
    return subject, targets
