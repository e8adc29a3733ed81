"""A process that prints what NVML knows, as JSON. A first run waits for it: import little."""

import contextlib
import json
import os
from typing import Any

import pynvml

_NO_DRIVER = (9, 12)  # NVML_ERROR_DRIVER_NOT_LOADED and NVML_ERROR_LIBRARY_NOT_FOUND


def main() -> None:
    """Print the driver's version and the GPUs, or the problem, and exit at once."""
    try:
        pynvml.nvmlInit()
        gpus = [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
        answer = {"driver": pynvml.nvmlSystemGetDriverVersion(), "gpus": gpus}
    except pynvml.NVMLError as error:
        is_loaded = os.path.isdir("/proc/driver/nvidia")
        has_no_driver = getattr(error, "value", None) in _NO_DRIVER and not is_loaded
        answer = {} if has_no_driver else {"problem": f"NVML failed: {error}"}
    print(json.dumps(answer), flush=True)
    os._exit(0)  # Spares the wait for the interpreter to take pynvml apart.


def memory() -> None:
    """Print the fields of a `detect.GpuMemory` for each GPU."""
    pynvml.nvmlInit()
    devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    print(json.dumps([_memory_of(device) for device in devices]))


def _memory_of(device: object) -> dict[str, Any]:
    whole = pynvml.nvmlDeviceGetMemoryInfo(device)
    holders = []
    with contextlib.suppress(pynvml.NVMLError):
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
        holders = [(process.pid, process.usedGpuMemory or 0) for process in running]
    return {"used_bytes": whole.used, "total_bytes": whole.total, "holders": holders}


def _describe(index: int) -> dict[str, Any]:
    """Return the fields of a `planner.facts.Gpu`."""
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
    fields = {"name": pynvml.nvmlDeviceGetName(device), "arch": major * 10 + minor}
    # Each of these is unsupported on some GPU.
    with contextlib.suppress(pynvml.NVMLError, AttributeError):
        fields["uuid"] = pynvml.nvmlDeviceGetUUID(device)
    with contextlib.suppress(pynvml.NVMLError, AttributeError):
        fields["memory_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(device).total
    with contextlib.suppress(pynvml.NVMLError, AttributeError):
        fields["persistence"] = bool(pynvml.nvmlDeviceGetPersistenceMode(device))
    return fields
