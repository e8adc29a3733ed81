"""The helper container's program. It does one step, and talks JSON lines on stdin and stdout.

warmcontainer/snapshot/helper.py is the other side. The snapshot's folder is at /snapshot.
"""

import contextlib
import glob
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

import criu
import files
import listeners
import memory
from container import Container, Failure, is_alive, mapped_paths, open_paths
from gpu import Gpu

SNAPSHOT = Path("/snapshot")
ROOT = "/var/cache/warmcontainer"
STATE = Path(ROOT, ".state")
_INIT_FILES = {
    "busybox": Path("/usr/bin/busybox"),
    "init": Path(__file__).with_name("init"),
    "point": Path(__file__).with_name("point"),
}


class Stale(Failure):
    """The snapshot is sound, but no longer fits."""


def ask(question: str) -> Any:
    """Ask the host. If it has gone away, that is a failure."""
    print(json.dumps({"ask": question}), flush=True)
    if not (line := sys.stdin.readline()):
        raise Failure("warmcontainer was stopped")
    return json.loads(line)


def report(part: str) -> None:
    """Tell the host that a part of the step is done, for its trace."""
    print(json.dumps({"done": part}), flush=True)


def load(name: str) -> Any:
    return json.loads((SNAPSHOT / name).read_text())


def save(name: str, value: object) -> None:
    (SNAPSHOT / name).write_text(json.dumps(value))


def install() -> None:
    """Fill the volume at /init. A snapshot keeps its own copies, since it has them mapped."""
    criu.check_version()
    for name, source in _INIT_FILES.items():
        kept, installed = SNAPSHOT / f"init-{name}", Path("/init", name)
        if not kept.exists():
            shutil.copyfile(source, kept)
        if not installed.exists():
            partial = installed.with_suffix(f".{os.urandom(4).hex()}")
            shutil.copyfile(kept, partial)
            partial.chmod(0o755)
            partial.rename(installed)


class Steps:
    """The steps that work on a container."""

    def __init__(self, request: dict[str, Any], gpu: Gpu | None) -> None:
        self._request, self._gpu = request, gpu
        self._container = Container(request["container"], request["pid"])
        self._inside, self._mounts = self._container.inside, self._container.mounts()

    def survey(self) -> None:
        """Record the state of the user's mounts, from before the program that is dumped starts."""
        save("mounts.json", self._survey())

    def dump(self) -> None:
        """Save the program's processes, its GPU memory and the container's own files."""
        container = self._container
        pid_files = self._inside(
            lambda: {n: (STATE / n).read_text() for n in ("parent", "program")}
        )
        tree = container.tree_of(int(pid_files["parent"]))
        _refuse_orphans(container, int(pid_files["parent"]))
        on_gpu, uuids = self._leave_gpu(tree)
        record = {
            "pid_files": pid_files,
            "on_gpu": [inner for inner, pid in container.program_pids().items() if pid in on_gpu],
            "uuids": uuids,
            "devices": self._inside(_gpu_devices),
            "pipes": list(map(os.readlink, container.outputs())),
        }
        words = ["dump", f"--tree={int(pid_files['parent'])}", "--ghost-limit=2000M"]
        criu.run(container, str(SNAPSHOT), words)
        if difference := files.first_difference(load("mounts.json"), self._survey()):
            raise Stale(f"{difference} while the program started")
        record["memory"] = memory.take_over(SNAPSHOT, container.program_pids())
        mapped = {path for pid in tree for path in mapped_paths(pid) if path.startswith(ROOT)}
        record["cache_files"] = self._inside(lambda: files.describe(mapped))
        record["changed"] = ask("changed")
        record["absent"] = self._pack("files.tar", record["changed"], whole=[])
        record["replaced"] = self._inside(lambda: files.other_than_folders(record["changed"]))
        save("processes.json", record)

    def restore(self) -> bool:
        """Resume the program in a waiting container. Return False if the host declined it."""
        # While this is open, the container's `init` waits for the outcome.
        os.open(self._request["gate"], os.O_RDWR)
        record = load("processes.json")
        self._inside(_claim)
        if difference := files.first_difference(load("mounts.json"), self._survey()):
            raise Stale(difference)
        if difference := self._inside(lambda: files.first_replaced(record["cache_files"])):
            raise Stale(difference)
        if not (SNAPSHOT / "originals.json").exists():  # The first restore is the proof.
            absent = self._pack("originals.tar", record["changed"], whole=record["replaced"])
            save("originals.json", absent)
        report("checks")
        self._inside((STATE / "changing").touch)
        try:
            if is_wanted := self._resume(record):
                self._commit(record)
        except BaseException:
            self.undo()
            raise
        return is_wanted

    def undo(self) -> bool:
        """Take back a restore that has not been committed. Return whether it had been."""
        found = self._inside(lambda: os.listdir(STATE))
        if "resumed" in found:
            self._release()
        elif "changing" in found:
            self._container.kill_program()
            self._unpack("originals.tar", load("originals.json"))
            self._inside(_forget_restore)
        return "resumed" in found

    def _resume(self, record: dict[str, Any]) -> bool:
        """Bring back the files, the processes and the GPU's state, and let the host look."""
        container = self._container
        self._unpack("files.tar", record["absent"])
        report("files")
        pipes = [os.open(path, os.O_WRONLY) for path in container.outputs()]
        inherited = [f"--inherit-fd=fd[{fd}]:{old}" for fd, old in zip(pipes, record["pipes"])]
        criu.run(container, str(SNAPSHOT), ["restore", "--restore-detached", *inherited], pipes)
        for fd in pipes:
            os.close(fd)
        report("processes")
        # Without hooks, a client that comes early can simply wait in the port's queue.
        guarded = list(container.program_pids().values()) if self._request["has_hooks"] else []
        with listeners.on_loopback_only(guarded) as sockets:
            self._put_memory_back(record)
            if not self._request["asks"]:
                return True
            listeners.drop_queued(sockets)
            container.signal_program(signal.SIGCONT)
            return bool(ask("confirm"))

    def _put_memory_back(self, record: dict[str, Any]) -> None:
        """Give the stopped processes their memory, on the host and on the GPU."""
        pids = self._container.program_pids()
        memory.fill(SNAPSHOT, record["memory"], pids)
        report("memory")
        if self._gpu and record["on_gpu"]:
            self._inside(lambda: _alias_gpu_devices(record["devices"]))
            self._gpu.restore([pids[inner] for inner in record["on_gpu"]], record["uuids"])
            report("gpu")

    def _commit(self, record: dict[str, Any]) -> None:
        """From here on the container is the program's, and never starts it afresh."""

        def write() -> None:
            for name, text in record["pid_files"].items():
                (STATE / name).write_text(text)
                (STATE / name).chmod(0o644)
            (STATE / "resumed").touch()

        self._inside(write)
        self._release()

    def _release(self) -> None:
        """Let the program go on. It may end the container at once."""
        self._container.signal_program(signal.SIGCONT)
        with contextlib.suppress(Failure):
            self._inside((STATE / "released").touch)

    def _leave_gpu(self, tree: list[int]) -> tuple[list[int], list[str]]:
        """Move the processes that use a GPU off it. Return them, and the GPUs' UUIDs."""
        users = [pid for pid in tree if any(p.startswith("/dev/nvidia") for p in open_paths(pid))]
        if not (users and self._gpu):
            return [], []
        on_gpu, uuids = self._gpu.checkpoint(users)
        return on_gpu, uuids

    def _survey(self) -> Any:
        return self._inside(lambda: files.survey(self._request["inputs"], self._mounts))

    def _files(self) -> files.Files:
        return files.Files(self._mounts, self._request["own_folders"])

    def _pack(self, name: str, changed: list[str], whole: list[str]) -> Any:
        with open(SNAPSHOT / name, "wb") as archive:
            return self._inside(lambda: self._files().pack(changed, archive, whole))

    def _unpack(self, name: str, absent: list[str]) -> None:
        with open(SNAPSHOT / name, "rb") as archive:
            self._inside(lambda: self._files().unpack(archive, absent))


def _refuse_orphans(container: Container, parent: int) -> None:
    """Fail if a process of the program's is not below `parent`, and so would be left out."""
    before = container.program_pids().values()
    tree = container.tree_of(parent)
    for pid in filter(is_alive, set(before) - set(tree)):
        name = Path(f"/proc/{pid}/comm").read_text().strip()
        raise Failure(f"the process {name} has left the program's tree, as a daemon does")


def _claim() -> None:
    """Take the container for a restore, unless its `init` has started the program afresh."""
    while not (STATE / "doorbell").exists():
        time.sleep(0.005)
    try:
        (STATE / "claimed").mkdir()
    except FileExistsError:
        raise Failure("the program has started already") from None


def _forget_restore() -> None:
    (STATE / "status").unlink(missing_ok=True)
    (STATE / "changing").unlink()


def _gpu_devices() -> list[str]:
    return sorted(glob.glob("/dev/nvidia[0-9]*"))


def _alias_gpu_devices(old: list[str]) -> None:
    """Give this container's GPUs the file names that the program knows, too."""
    for name, device in zip(old, _gpu_devices()):
        if not os.path.lexists(name):
            os.symlink(device, name)


def _hand_over() -> None:
    """Make the snapshot's files private to the owner of its folder."""
    owner = SNAPSHOT.stat()
    for path in SNAPSHOT.iterdir():
        path.chmod(0o600)
        os.chown(path, owner.st_uid, owner.st_gid)


def main() -> None:
    gpu = Gpu() if "--gpu" in sys.argv else None
    try:
        request = ask("request")
        name = request["step"]
        step = install if name == "install" else getattr(Steps(request, gpu), name)
        answer = {"result": step()}
        if os.access(SNAPSHOT, os.W_OK):
            _hand_over()
    except Exception as error:
        answer = {"error": str(error) or repr(error), "is_stale": isinstance(error, Stale)}
    print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
