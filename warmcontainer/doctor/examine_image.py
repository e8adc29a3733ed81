"""`doctor IMAGE`: the part that needs an engine."""

import os
from collections.abc import Sequence

from warmcontainer.doctor.diagnosis import GpuTarget, Subject
from warmcontainer.doctor.examine_path import OnProgress, choose_targets
from warmcontainer.engine import scratch
from warmcontainer.errors import EngineError, UsageError
from warmcontainer.prepare.setup import Setup
from warmcontainer.scan.image_scan import scan_image


def examine_image(
    name: str, archs: Sequence[int], driver: str, on_progress: OnProgress
) -> tuple[Subject, list[GpuTarget]]:
    store, engine, _ = Setup.load()
    if (image := engine.image(name)) is None:
        raise EngineError(
            f"the engine has no image named {name}",
            fix=f"use `--path {name}` for a file or folder"
            if os.path.exists(name)
            else f"check the name, or run `docker pull {name}` first",
        )
    if not archs and not engine.endpoint.socket_path:
        raise UsageError(
            f"the GPUs of the engine at {engine.endpoint.url} cannot be seen from here",
            fix="name one, such as --arch sm_86 or --arch H100",
        )
    targets = choose_targets(archs, driver)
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
