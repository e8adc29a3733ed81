"""Take a line's snapshot: for `snapshot`, or in the background beside a live container."""

import contextlib
import json
import os
import time
from collections.abc import Iterator

from warmcontainer.arguments.run_args import Flag, RunArgs
from warmcontainer.gpu import detect
from warmcontainer.launch import launch
from warmcontainer.launch.before_start import ready_to_start
from warmcontainer.prepare.plan_container import plan_for_args
from warmcontainer.prepare.setup import Setup
from warmcontainer.snapshot import inspection
from warmcontainer.snapshot.line import Line
from warmcontainer.snapshot.restore import pid_of
from warmcontainer.snapshot.restorer import await_containers
from warmcontainer.snapshot.start import TakerRequest, attempts_path
from warmcontainer.snapshot.take import NoSnapshot, refuse_early, take
from warmcontainer.store.attempts import Turn, taking_turn
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.system import nameless, processes
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.server import DEFAULT_TIMEOUT_S, ServerClient, server_for
from warmcontainer.workload.warm_up import cli_runner

_RETRY_AFTER_S = 86400
# A second copy must fit beside the live one, which may still grow.
_MAX_GPU_SHARE = 0.45


def take_snapshot(line: Line, say: Reporter) -> Snapshot:
    """Prepare the line's caches, and take its snapshot. Raises NoSnapshot."""
    refuse_early(line)
    with ready_to_start(line.planned, cli_runner(line.args), say, detached=False) as ready:
        ready.planned.cache.log(FILLS)
        companion = ready.tasks["companion_request"]
        ready.lock_fds.extend(launch.start_companion(companion, line.args.command))
        return take(line._replace(planned=ready.planned), say)


def main() -> None:
    """Wait until the live container is ready, and take its line's snapshot if there is room."""
    request: TakerRequest = json.loads(processes.read_request())
    base = Setup.from_message(request["setup"])
    with base.store.noting_failure("taking a snapshot"), _args_of(request) as args:
        setup = Setup.load(args.image, args.own)._replace(store=base.store, engine=base.engine)
        containers = await_containers(setup, request["token"], None)
        if not containers or not _becomes_ready(setup, args, containers[0]):
            return
        line = Line(args, plan_for_args(setup, args))
        with taking_turn(attempts_path(line)) as turn:
            is_too_soon = turn.last.failures and time.time() < turn.last.ended + _RETRY_AFTER_S
            if not (turn.is_shared or is_too_soon):
                _try_to_take(line, containers[0], turn)


def _try_to_take(line: Line, live_container: str, turn: Turn) -> None:
    """Take the snapshot, and record what went wrong for the next `run` to say."""
    if reason := _lack_of_room(line, live_container):
        turn.record(0, f"{reason}; run `warmcontainer snapshot` while it is stopped")
        return
    turn.record(1, "it was cut short")
    try:
        take_snapshot(line, Reporter(lambda text: None))
        turn.record(0, "")
    except NoSnapshot as error:
        turn.record(1, error.reason)


@contextlib.contextmanager
def _args_of(request: TakerRequest) -> Iterator[RunArgs]:
    """Yield the line. A service's variables go into a nameless file, where `ps` shows none."""
    flags = [Flag(*flag) for flag in request["flags"] if flag[0] != "--pull"]
    own = tuple(Flag(*flag) for flag in request["own"])
    with open(nameless.file(), "w") as file:
        for name, value in request["environment"].items():
            if value.isprintable():
                print(f"{name}={value}", file=file, flush=True)
            else:
                flags.append(Flag("--env", f"{name}={value}"))
        flags.append(Flag("--env-file", f"/proc/{os.getpid()}/fd/{file.fileno()}"))
        yield RunArgs((), (), tuple(request["operands"]), own).with_flags(flags)


def _becomes_ready(setup: Setup, args: RunArgs, container: str) -> bool:
    """Wait for the live container, which fills the caches. It is sent no request."""
    image = setup.engine.image(args.image)
    server = image and server_for(setup, args, image)
    deadline = time.monotonic() + (setup.settings.timeout or DEFAULT_TIMEOUT_S)
    with ServerClient(setup, container, lambda: setup.engine.logs(container)) as client:
        while server and time.monotonic() < deadline and pid_of(setup, container):
            if client.is_ready(server.probe):
                return True
            time.sleep(0.5)
    return False


def _lack_of_room(line: Line, container: str) -> str:
    """Return how a second copy could harm the live container, if it could."""
    setup, inputs = line.planned.setup, line.helper_needs().inputs
    gpus = detect.gpu_memory() if line.planned.has_gpu else []
    if any(gpu.used_bytes > _MAX_GPU_SHARE * gpu.total_bytes for gpu in gpus):
        return "a GPU has no room for a second copy"
    for mount in line.planned.facts.container.input_mounts:
        if not mount.read_only and mount.target in inputs:
            return f"a second copy could write to the mount at {mount.target}"
    pid = pid_of(setup, container)
    size_bytes = inspection.memory_bytes(pid) + inspection.gpu_bytes(pid, gpus)
    return inspection.lack_of_room(setup, size_bytes, size_bytes)
