"""The helper container, which does one step on a snapshot and then ends.

templates/snapshot/helper.py is the program in it.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from warmcontainer.engine import volumes
from warmcontainer.engine.scratch import Scratch, create_helper, scratch
from warmcontainer.errors import EngineError
from warmcontainer.planner.container import VISIBLE_DEVICES
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot.line import HelperNeeds
from warmcontainer.system import trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.text.templates import Templates, built_in_folder

# Beyond Docker's default ones, which CRIU hands on to the restored processes.
_CAPABILITIES = ("SYS_ADMIN", "SYS_PTRACE", "NET_ADMIN", "DAC_READ_SEARCH", "SYS_NICE", "SYS_TIME")
_APART = {
    "AutoRemove": True,
    "ReadonlyRootfs": True,
    "UsernsMode": "host",
    "SecurityOpt": ["label=disable"],
    "LogConfig": {"Type": "none"},  # Its messages name the user's files, and belong in no log.
}
_ENTERING = {
    "PidMode": "host",
    "CgroupnsMode": "host",
    "Tmpfs": {"/work": ""},
    # Linux lets no process with a seccomp filter of its own suspend another's.
    "SecurityOpt": ["label=disable", "seccomp=unconfined", "apparmor=unconfined"],
}
_STREAMS = ("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr")
_PROGRAM = ("-B", "-S", "/helper/helper.py")


class StepFailed(Exception):
    """A step of the helper's did not work. The text says why."""

    def __init__(self, reason: str, is_stale: bool = False) -> None:
        super().__init__(reason)
        self.is_stale = is_stale
        """Whether a mounted file or a cache file has changed, and the snapshot is not to blame."""


class Helper:
    """A helper container that is starting, and can be given one step."""

    def __init__(self, cli: "subprocess.Popen[str]", errors: IO[bytes]) -> None:
        self._cli, self._errors = cli, errors

    def step(
        self,
        request: Mapping[str, Any],
        timeout_s: float,
        answers: Mapping[str, Callable[[], Any]] = {},
    ) -> Any:
        """Return the step's result, or raise StepFailed. `answers` serve the helper's questions."""
        assert self._cli.stdin and self._cli.stdout
        answers = {"request": lambda: request, **answers}
        timer = threading.Timer(timeout_s, self._cli.kill)
        timer.daemon = True
        timer.start()
        with contextlib.suppress(BrokenPipeError), contextlib.ExitStack() as stack:
            stack.callback(timer.cancel)
            for line in self._cli.stdout:
                match json.loads(line):
                    case {"ask": question}:
                        trace.event("snapshot", step=request["step"], asks=question)
                        answer = json.dumps(answers[question]())
                        print(answer, file=self._cli.stdin, flush=True)
                    case {"done": part}:
                        trace.event("snapshot", step=request["step"], done=part)
                    case {"result": result}:
                        return result
                    case {"error": reason, "is_stale": is_stale}:
                        raise StepFailed(reason, is_stale)
        self._errors.seek(0)
        said = " ".join(self._errors.read()[-400:].decode(errors="replace").split())
        raise StepFailed(f"the helper ended early: {said or 'it was killed, or took too long'}")

    def dismiss(self) -> None:
        """Close the helper's input, on which it takes back an unfinished restore and exits."""
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            self._cli.communicate(timeout=10)
        self._cli.kill()
        self._cli.wait()


def create(
    setup: Setup, space: Scratch, image: str, mounts: Sequence[Mount], needs: HelperNeeds | None
) -> str:
    """Create a helper, and return its ID. With a container's `needs`, it can enter that."""
    request = CreateRequest({}).changed(_APART, User="0", Env=[f"{VISIBLE_DEVICES}=void"])
    mounts = [Mount("/helper", os.path.join(built_in_folder(), "snapshot"), True), *mounts]
    if needs:
        capabilities = {"CapAdd": [*_CAPABILITIES, *needs.host["CapAdd"]]}
        request = request.changed(needs.host | _ENTERING | capabilities, Env=needs.env)
        mounts.append(Mount("/sys/fs/cgroup", "/sys/fs/cgroup"))
    for mount in mounts:
        request = mount.added_to(request, selinux=False)
    program = ["/usr/bin/python3", *_PROGRAM, *(["--gpu"] if needs and needs.has_gpu else [])]
    config = {**request.body, **dict.fromkeys(_STREAMS, True), "Entrypoint": program}
    return create_helper(setup.engine, space, image, config, request.host)


@contextlib.contextmanager
def started(
    setup: Setup, image: str, mounts: Sequence[Mount], needs: HelperNeeds | None
) -> Iterator[Helper]:
    """Create and start a helper, and remove it however the block ends."""
    with (
        scratch(setup.store, setup.engine) as space,
        attached(setup, create(setup, space, image, mounts, needs)) as helper,
    ):
        yield helper


@contextlib.contextmanager
def attached(setup: Setup, container: str) -> Iterator[Helper]:
    """Start a helper that has been created, and end it with the block."""
    with tempfile.TemporaryFile() as errors:
        cli = subprocess.Popen(
            setup.engine.endpoint.command("start", "--attach", "--interactive", container),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        helper = Helper(cli, errors)
        try:
            yield helper
        finally:
            helper.dismiss()
            with contextlib.suppress(EngineError):
                setup.engine.remove_container(container)


def default_image() -> str:
    return f"warmcontainer-snapshot:{digest(Templates().read('Dockerfile.snapshot'))[:8]}"


def get_image(setup: Setup, say: Reporter) -> str:
    """Return the helper's image. Ours is built on first use, and a named one is pulled."""
    name = setup.settings.snapshot_image or default_image()
    if setup.engine.image(name) is None:
        is_ours = not setup.settings.snapshot_image
        say(f"{'building' if is_ours else 'pulling'} the helper image {name}, once")
        words = ["build", f"--tag={name}", "-"] if is_ours else ["pull", "--", name]
        dockerfile = Templates().read("Dockerfile.snapshot").encode()
        if subprocess.run(
            setup.engine.endpoint.command(*words), input=dockerfile, stdout=2
        ).returncode:
            raise EngineError(
                f"the helper image {name} could not be had",
                fix="with no network, load one and name it in the `snapshot_image` setting",
            )
    return name


def init_volume_for(setup: Setup, image: str) -> str:
    """Name the volume that holds this release's `init` and this image's BusyBox."""
    found = setup.engine.image(image)
    scripts = [Templates().read(f"snapshot/{name}") for name in ("init", "point")]
    return f"warmcontainer-init-{digest([setup.store.root, found and found.build, scripts])}"


def install_init(
    setup: Setup, image: str, volume: str, folder: str, new_with: HelperNeeds | None = None
) -> None:
    """Fill the volume from the snapshot in `folder`, unless that is known to be done.

    In a volume, `init` outlasts the store, so a container can always be started again.
    A new snapshot gives its container's needs as `new_with`, so that a host which refuses them does
    so before the slow part.
    """
    labels = {volumes.INIT_LABEL: setup.store.root}
    made = setup.engine.call("POST", "/volumes/create", body={"Name": volume, "Labels": labels})
    if new_with or setup.store.recall(volume) != made["CreatedAt"]:
        mounts = [Mount("/snapshot", folder, not new_with), Mount("/init", volume)]
        with started(setup, image, mounts, new_with) as helper:
            helper.step({"step": "install"}, 120)
        setup.store.remember(volume, made["CreatedAt"])
