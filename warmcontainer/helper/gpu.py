"""Move processes off the GPU and back, by the driver's checkpoint calls. Both leave them stopped.

The driver is loaded in a process of its own, which starts while the container does.
"""

import ctypes
import glob
import json
import os
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from warmcontainer.helper import proc, threads
from warmcontainer.helper.protocol import Failure

_LOCK_TIMEOUT_MS = 60_000
_ARGUMENT_BYTES = 64
_CANNOT_SAVE = "; it cannot save managed memory, nor before 610 memory that is shared by CUDA IPC"


class Gpu:
    """The helper's side. Each method calls the `Driver` method of the same name."""

    def __init__(self) -> None:
        self._worker = subprocess.Popen(
            [sys.executable, "-S", "-X", f"pycache_prefix={sys.pycache_prefix}", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Where a driver that is mounted by hand lies.
            env={"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64:/usr/local/nvidia/lib"},
        )

    def checkpoint(self, pids: Sequence[int]) -> tuple[list[int], list[str]]:
        on_gpu, uuids = self._call("checkpoint", pids)
        return on_gpu, uuids

    def restore(self, pids: Sequence[int], old_uuids: Sequence[str]) -> None:
        self._call("restore", pids, old_uuids)

    def _call(self, *request: object) -> Any:
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        answer = json.loads(self._worker.stdout.readline() or '{"error": "the driver crashed"}')
        if "error" in answer:
            raise Failure(answer["error"])
        return answer["result"]


class Driver:
    """The worker's side."""

    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._check("cuInit", 0)
        count, device = ctypes.c_int(), ctypes.c_int()
        self._check("cuDeviceGetCount", ctypes.byref(count))
        self._uuids = []
        for ordinal in range(count.value):
            uuid = ctypes.create_string_buffer(16)
            self._check("cuDeviceGet", ctypes.byref(device), ordinal)
            self._check("cuDeviceGetUuid", uuid, device)
            self._uuids.append(uuid.raw.hex())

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

    def restore(self, pids: Sequence[int], old_uuids: Sequence[str]) -> None:
        """Move processes back, onto this container's GPUs if those are others."""
        if len(old_uuids) != len(self._uuids):
            raise Failure(f"it had {len(old_uuids)} GPUs, and this container {len(self._uuids)}")
        pairs = "".join(old + new for old, new in zip(old_uuids, self._uuids, strict=True))
        table = ctypes.create_string_buffer(bytes.fromhex(pairs))
        remap = struct.pack("PI", ctypes.addressof(table), len(old_uuids))
        with threads.running_alone(self._driver_threads(pids), pids):
            self._for_each(pids, "Restore", b"" if list(old_uuids) == self._uuids else remap)
            self._for_each(pids, "Unlock")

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


def device_files() -> list[str]:
    """Return the files of a container's GPUs. This runs in `Container.inside`."""
    return sorted(glob.glob("/dev/nvidia[0-9]*"))


def _driver_names(pid: int) -> set[str]:
    """Return the file names, which hold the version, of the libcuda that a process has loaded."""
    names = map(os.path.basename, proc.mapped_paths(pid))
    return {name for name in names if name.startswith("libcuda.so")}


def _serve() -> None:
    """Load the driver at once, and then answer one request."""
    try:
        try:
            driver = Driver()
        finally:
            request = sys.stdin.readline()
        method, *arguments = json.loads(request)
        print(json.dumps({"result": getattr(driver, method)(*arguments)}))
    except (Failure, OSError, AttributeError, ValueError) as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    _serve()
