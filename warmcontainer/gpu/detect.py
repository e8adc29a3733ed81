"""This host's driver, GPUs and CPU. NVML is asked in a child process, because it can hang."""

import contextlib
import json
import os
import re
import time
from typing import Any, NamedTuple

from warmcontainer.gpu import amd
from warmcontainer.planner.facts import Gpu, Machine
from warmcontainer.store.root import Store
from warmcontainer.system import processes
from warmcontainer.system.resources import read_text

NVML_TIMEOUT_S = 10
_NVML_RETRY_S = 60
_PROC = "/proc/driver/nvidia"
IDENTITY_FILES = (f"{_PROC}/version", "/proc/sys/kernel/random/boot_id")
"""While these read the same, so does NVML."""


class GpuMemory(NamedTuple):
    """One GPU's memory at this moment."""

    used_bytes: int
    total_bytes: int
    holders: list[tuple[int, int]]
    """The PID and the bytes of each process. Outside the host's PID namespace they may be wrong."""


class _RememberedMachine(NamedTuple):
    """NVML's answer, with the boot and driver that gave it and when."""

    identity: list[Any]
    answer: dict[str, Any]
    asked_at: float


def machine(store: Store | None = None) -> Machine:
    """Return this host's driver, GPUs and CPU.

    Never fails. With a `store`, NVML is asked once a boot, driver and set of GPUs.
    """
    if store is None:
        return _from_json(_ask_nvml())
    identity = [
        read_text(IDENTITY_FILES[0]),
        sorted(os.listdir(f"{_PROC}/gpus")) if os.path.isdir(f"{_PROC}/gpus") else [],
        read_text(IDENTITY_FILES[1]),
        # These decide which NVML is loaded.
        [os.environ.get(name, "") for name in ("LD_LIBRARY_PATH", "PYTHONPATH")],
    ]
    memo = store.recall_record("machine", _RememberedMachine)
    known = None
    with contextlib.suppress(TypeError, KeyError):
        known = _from_json(memo.answer) if memo else None
    if memo and known and memo.identity == identity:
        failed_lately = known.gpu_problem and abs(time.time() - memo.asked_at) < _NVML_RETRY_S
        if is_remembered(known) or failed_lately:
            return known
    answer = _ask_nvml()
    # The same driver a moment ago had these GPUs; a hiccup must not change the cache's key.
    if answer["problem"] and memo and known and identity[0] and memo.identity[:2] == identity[:2]:
        answer["gpus"] = [gpu._asdict() for gpu in known.gpus]
    store.remember("machine", _RememberedMachine(identity, answer, time.time()))
    return _from_json(answer)


def is_remembered(found: Machine) -> bool:
    """Return whether a remembered answer can be trusted until the next boot or driver.

    It cannot under WSL, where nothing but NVML shows that the driver has changed.
    """
    return not found.gpu_problem and (not found.driver or os.path.exists(IDENTITY_FILES[0]))


def gpu_memory() -> list[GpuMemory]:
    """Return the memory of each GPU, or nothing if NVML does not tell."""
    import subprocess

    command = processes.python_command("warmcontainer.gpu.nvml_report", "memory")
    with contextlib.suppress(subprocess.SubprocessError, ValueError):
        done = subprocess.run(command, capture_output=True, timeout=NVML_TIMEOUT_S)
        return [GpuMemory(**fields) for fields in json.loads(done.stdout)]
    return []


def _from_json(answer: Any) -> Machine:
    gpus = tuple(Gpu(**fields) for fields in answer["gpus"])
    amd_targets = () if answer["driver"] else amd.gfx_targets()
    return Machine(answer["driver"], gpus, answer["cpu"], answer["problem"], "", amd_targets)


def _ask_nvml() -> dict[str, Any]:
    """Return what NVML says, from a child process. A hang or a crash becomes its `problem`."""
    import subprocess

    loaded = re.search(r"\s(\d{3,}\.\d+(\.\d+)?)\s", read_text(f"{_PROC}/version"))
    answer: dict[str, Any] = {"driver": loaded[1] if loaded else "", "gpus": [], "problem": ""}
    answer["cpu"] = _cpu_model()
    child = subprocess.Popen(
        processes.python_command("warmcontainer.gpu.nvml_report", "main"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        return answer | dict(json.loads(child.communicate(timeout=NVML_TIMEOUT_S)[0]))
    except subprocess.TimeoutExpired:
        child.kill()  # No wait: a process stuck in the driver may never end.
        return answer | {"problem": f"NVML did not answer within {NVML_TIMEOUT_S} s"}
    except ValueError:
        return answer | {"problem": "NVML crashed"}


def _cpu_model() -> str:
    """Return the CPU's model.

    Hypervisors give different CPUs one name, so the family and model numbers are added.
    """
    first = read_text("/proc/cpuinfo").partition("\n\n")[0]
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", first))
    names = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return " ".join(fields[name] for name in names if name in fields) or os.uname().machine
