"""The agent's image for Kubernetes: the helper's, with our program in it."""

import io
import subprocess
import tarfile

from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import EngineError
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import helper_image
from warmcontainer.snapshot.helper import PACKAGE_FOLDER
from warmcontainer.text.reporter import Reporter


def build(setup: Setup, name: str, say: Reporter) -> None:
    """This uses no builder, since one of Buildx may not see the engine's images."""
    base = helper_image.for_a_new_snapshot(setup, say)
    with scratch(setup.store, setup.engine) as space:
        container = setup.engine.create(
            {"Image": base, "Cmd": ["true"], "Labels": {**space.labels}}
        )
        _docker(setup, ["cp", "-", f"{container}:/"], _program())
        unlabelled = [f'--change=LABEL {label}=""' for label in space.labels]
        _docker(setup, ["commit", "--change=WORKDIR /program", *unlabelled, "--", container, name])


def _program() -> bytes:
    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid, member.gid, member.uname, member.gname, member.mode = 0, 0, "", "", 0o755
        return None if "__pycache__" in member.name else member

    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.add(PACKAGE_FOLDER, "program/warmcontainer/helper", filter=as_roots)
    return data.getvalue()


def _docker(setup: Setup, words: list[str], data: bytes = b"") -> None:
    done = subprocess.run(setup.engine.endpoint.command(*words), input=data, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise EngineError(f"the agent's image could not be made: {said}", fix="correct that")
