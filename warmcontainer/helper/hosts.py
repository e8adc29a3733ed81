"""What a host must have in common with the one that took a snapshot: see docs/fleet.md."""

import glob
import os
import re
from collections.abc import Mapping

from warmcontainer.helper import proc

DRIVER, GPU_MODEL, CPU_FEATURES, KERNEL = FIELDS = ("driver", "gpu_model", "cpu_features", "kernel")
# These give a thread more registers. CRIU, and each library that saves registers, has their size.
_REGISTERS = {"avx", "avx512f", "amx_tile", "apx_f", "mpx", "ospke", "sve", "sme"}
# These tell of the hypervisor, of power management or of mitigations. No program's code needs them.
_NO_INSTRUCTIONS = re.compile(
    r"(ibpb|ibrs|stibp|ssbd|hwp|cqm|cat|cdp|ept|tsc|arch|amd|virt|svm|vmx|sev|intel)(_.*)?"
    r"|md_clear|flush_l1d|pti|hypervisor|ht|x2apic|aperfmperf|nonstop_tsc|constant_tsc|rep_good"
)


def this_one() -> dict[str, str]:
    """Return the fields as the kernel shows them."""
    driver = re.search(r"\d+\.[\d.]+", proc.text("driver", "nvidia/version"))
    models = {gpu.get("Model", "") for gpu in gpus()}
    return {
        DRIVER: driver[0] if driver else "",
        GPU_MODEL: ", ".join(sorted(models)),
        CPU_FEATURES: cpu_line().partition(":")[2].strip(),
        KERNEL: os.uname().release,
    }


def without_gpu(host: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in host.items() if name not in (DRIVER, GPU_MODEL)}


def cpu_line() -> str:
    """Return the line of /proc/cpuinfo that has the features."""
    found = re.search(r"(?m)^(flags|Features)\s*:.*", proc.text(".", "cpuinfo"))
    return found[0] if found else ""


def gpus() -> list[dict[str, str]]:
    """Return what the driver says of each of the host's GPUs."""
    names = glob.glob("driver/nvidia/gpus/*/information", root_dir="/proc")
    return [dict(re.findall(r"(?m)^(.*?):\s*(.*)$", proc.text(".", name))) for name in names]


def other_fields_that_differ(key: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Name all that differs between two keys, apart from the host's fields."""
    return [n for n in {**key, **other} if key.get(n) != other.get(n) and n not in FIELDS]


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Name each field that rules a restore out, with both its values."""
    found = (_difference(name, then[name], now.get(name, "")) for name in FIELDS if name in then)
    return list(filter(None, found))


def _difference(name: str, then: str, now: str) -> str:
    if name == CPU_FEATURES:
        had, has = set(then.split()), set(now.split())
        lost = sorted(each for each in had - has if not _NO_INSTRUCTIONS.fullmatch(each))
        gained = sorted((has - had) & _REGISTERS)
        sides = [f"{_some(lost)} then, and not now"] if lost else []
        sides += [f"{_some(gained)} now, and not then"] if gained else []
        return f"the CPU's features ({'; '.join(sides)})" if sides else ""
    if then == now or (name == KERNEL and _series(then) == _series(now)):
        return ""
    # NVIDIA's toolkit shows the helper only the line's GPUs, and the agent all of the host's.
    if name == GPU_MODEL and then in now.split(", "):
        return ""
    phrase = {DRIVER: "the driver", GPU_MODEL: "the GPU model", KERNEL: "the kernel"}[name]
    return f"{phrase} ({then or 'none'} then, {now or 'none'} now)"


def _series(kernel: str) -> list[str]:
    return re.findall(r"\d+", kernel)[:2]


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
