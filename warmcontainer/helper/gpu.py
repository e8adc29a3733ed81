"""Move processes off the GPU and back, by the driver's checkpoint calls. Both leave them stopped.

The driver is loaded in a process of its own, which is started ahead and answers once.
"""

import contextlib
import ctypes
import functools
import glob
import json
import os
import select
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from warmcontainer.helper import hosts, linux, proc, threads
from warmcontainer.helper.container import Container
from warmcontainer.helper.protocol import Cause, Failure

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ROOM_TIMEOUT_S = 15
_LOCK_TIMEOUT_MS = 60_000
_ARGUMENT_BYTES = 64
_CANNOT_SAVE = "; it cannot save managed memory, nor before 610 memory that is shared by CUDA IPC"


class Gpu:
    """The helper's side. Each method calls the `Driver` method of the same name."""

    def __init__(self, visible: Sequence[str] = ()) -> None:
        """It has the GPUs of these UUIDs, or else all of ours."""
        # Where a driver that is mounted by hand lies.
        env = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64:/usr/local/nvidia/lib"}
        self._worker = subprocess.Popen(
            [sys.executable, "-S", "-X", f"pycache_prefix={sys.pycache_prefix}", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env | ({_VISIBLE: ",".join(visible)} if visible else {}),
        )
        self._pidfd = os.pidfd_open(self._worker.pid)

    @property
    def is_alive(self) -> bool:
        return not select.select([self._pidfd], [], [], 0)[0]

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def let_go(self) -> None:
        """Close this process's ends. `subprocess` reaps the worker as it starts the next."""
        assert self._worker.stdin and self._worker.stdout
        self._worker.stdin.close()
        self._worker.stdout.close()
        os.close(self._pidfd)

    def checkpoint(self, pids: Sequence[int]) -> tuple[list[int], list[str]]:
        on_gpu, uuids = self._call("checkpoint", pids)
        return on_gpu, uuids

    def restore(self, pids: Sequence[int], old_uuids: Sequence[str], size_bytes: int) -> None:
        self._call("restore", pids, old_uuids, size_bytes)

    def _call(self, *request: object) -> Any:
        assert self._worker.stdin and self._worker.stdout
        with contextlib.suppress(BrokenPipeError):  # It has said why it ended.
            print(json.dumps(request), file=self._worker.stdin, flush=True)
        answer = json.loads(self._worker.stdout.readline() or '{"error": "the driver crashed"}')
        if "error" in answer:
            raise Failure(answer["error"], Cause(answer.get("cause", Cause.FAULT.value)))
        return answer["result"]


class Driver:
    """The worker's side."""

    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        if status := self._cuda.cuInit(0):
            raise Failure(f"the driver's cuInit failed with status {status}", Cause.CONTAINER)
        self._nvml = _load_nvml()

    @functools.cached_property
    def _uuids(self) -> list[str]:
        count, device, found = ctypes.c_int(), ctypes.c_int(), []
        self._check("cuDeviceGetCount", ctypes.byref(count))
        for ordinal in range(count.value):
            uuid = ctypes.create_string_buffer(16)
            self._check("cuDeviceGet", ctypes.byref(device), ordinal)
            self._check("cuDeviceGetUuid", uuid, device)
            found.append(uuid.raw.hex())
        return found

    def checkpoint(self, pids: Sequence[int]) -> tuple[list[int], list[str]]:
        """Move the CUDA processes among `pids` to host memory. Return them, and the GPUs."""
        state = ctypes.byref(ctypes.c_int())
        ours = _driver_names(os.getpid())
        for other in {name for pid in pids for name in _driver_names(pid)} - ours:
            raise Failure(f"the program uses {other}, which is not the host's driver")
        pids = [pid for pid in pids if self._cuda.cuCheckpointProcessGetState(pid, state) == 0]
        self._for_each(pids, "Lock", struct.pack("I", _LOCK_TIMEOUT_MS))
        with threads.running_alone(self._driver_threads(pids), pids):
            self._for_each(pids, "Checkpoint")
        return pids, self._uuids

    def restore(self, pids: Sequence[int], old_uuids: Sequence[str], size_bytes: int) -> None:
        """Move processes back, onto this container's GPUs if those are others."""
        self._await_room(size_bytes)
        if len(old_uuids) != len(self._uuids):
            raise Failure(f"it had {len(old_uuids)} GPUs, and this container {len(self._uuids)}")
        pairs = "".join(old + new for old, new in zip(old_uuids, self._uuids, strict=True))
        table = ctypes.create_string_buffer(bytes.fromhex(pairs))
        remap = struct.pack("PI", ctypes.addressof(table), len(old_uuids))
        with threads.running_alone(self._driver_threads(pids), pids):
            self._for_each(pids, "Restore", b"" if list(old_uuids) == self._uuids else remap)
            self._for_each(pids, "Unlock")

    def _await_room(self, size_bytes: int) -> None:
        """Give a program that has just been stopped the time to let go of the GPU."""
        deadline = time.monotonic() + _ROOM_TIMEOUT_S
        while self._nvml and (free_bytes := _free_bytes(self._nvml)) < size_bytes:
            if time.monotonic() > deadline:
                problem = (
                    f"it needs {size_bytes >> 20:,} MiB of the GPU, which has {free_bytes >> 20:,}"
                )
                raise Failure(problem, Cause.CONTAINER)
            time.sleep(0.02)

    def _driver_threads(self, pids: Sequence[int]) -> list[int]:
        """Return the thread of each process through which the driver moves it."""
        found, thread = [], ctypes.c_int()
        for pid in pids:
            self._check("cuCheckpointProcessGetRestoreThreadId", pid, ctypes.byref(thread))
            found.append(thread.value)
        return found

    def _for_each(self, pids: Sequence[int], action: str, arguments: bytes = b"") -> None:
        for pid in pids:
            buffer = ctypes.create_string_buffer(arguments, _ARGUMENT_BYTES)
            self._check(f"cuCheckpointProcess{action}", pid, buffer)

    def _check(self, function: str, *arguments: object) -> None:
        if status := getattr(self._cuda, function)(*arguments):
            hint = _CANNOT_SAVE if function == "cuCheckpointProcessCheckpoint" else ""
            raise Failure(f"the driver's {function} failed with status {status}{hint}")


def for_container(ready: Gpu | None, container: Container, old_uuids: Sequence[str]) -> Gpu:
    """Return a driver that sees just the container's GPUs: the `ready` one, if that does."""
    uuids = {gpu.get("Device Minor", ""): gpu.get("GPU UUID", "") for gpu in hosts.gpus()}
    if len(uuids) <= len(old_uuids):
        return ready if ready and ready.is_alive else Gpu()
    minors = container.inside(lambda: [os.minor(os.stat(p).st_rdev) for p in device_files()])
    return Gpu([uuids.get(str(minor), "") for minor in minors])


def _load_nvml() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        return None if nvml.nvmlInitWithFlags(0) else nvml
    return None


def _free_bytes(nvml: ctypes.CDLL) -> int:
    """Return the free memory of our GPUs. A call that fails counts as plenty."""
    count, device, free_bytes = ctypes.c_uint(), ctypes.c_void_p(), 0
    uuid, memory = ctypes.create_string_buffer(96), (ctypes.c_uint64 * 3)()
    status = nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        status |= nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
        status |= nvml.nvmlDeviceGetUUID(device, uuid, len(uuid))
        if uuid.value.decode() in os.environ.get(_VISIBLE, uuid.value.decode()).split(","):
            status |= nvml.nvmlDeviceGetMemoryInfo(device, memory)
            free_bytes += memory[1]
    return sys.maxsize if status else free_bytes


def device_files() -> list[str]:
    """Return the files of a container's GPUs. This runs in `Container.inside`."""
    return sorted(glob.glob("/dev/nvidia[0-9]*"))


def _driver_names(pid: int) -> set[str]:
    """Return the file names, which hold the version, of the libcuda that a process has loaded."""
    names = map(os.path.basename, proc.mapped_paths(pid))
    return {name for name in names if name.startswith("libcuda.so")}


def _serve() -> None:
    """Load the driver at once, and then answer one request."""
    linux.end_with_parent()
    try:
        driver = Driver()
        method, *arguments = json.loads(sys.stdin.readline())
        print(json.dumps({"result": getattr(driver, method)(*arguments)}))
    except Failure as failure:
        print(json.dumps({"error": str(failure), "cause": failure.cause.value}))
    except (OSError, AttributeError, ValueError) as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    _serve()
