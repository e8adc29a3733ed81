"""What a container's program is started with: what we add, and what the kernel shows.

Plain Compose and Kubernetes make containers without us, from files that may have been edited since.
So for those, the agent compares the latter with what the snapshot was made for.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterator

from warmcontainer.helper import proc, streams
from warmcontainer.helper.container import Container
from warmcontainer.helper.protocol import TOOLS

# The engine or the GPU's plug-in sets these anew for each container.
_OWN_VARIABLES = ("HOSTNAME", "NVIDIA_VISIBLE_DEVICES", "WARMCONTAINER_INIT")
_LIMIT_FILES = {
    "": ("memory.max", "cpu.max"),
    "memory": ("memory.limit_in_bytes",),
    "cpu": ("cpu.cfs_quota_us",),
}
# Go's Multipath TCP cannot be dumped, and a restored container has another address.
FOR_PRIVATE_STARTS = {
    "GODEBUG": "multipathtcp=0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
# Inductor's forked workers would hold the GPU's device files. The trial needs them, to compile.
FOR_A_DUMP = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def with_plugin(python_path: str | None) -> str:
    """Return a PYTHONPATH that has vLLM's plug-in too."""
    return ":".join(filter(None, [python_path, f"{TOOLS}/python"]))


def command(pid: int) -> list[str]:
    return proc.text(pid, "cmdline").split("\0")


def environment(pid: int) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in proc.text(pid, "environ").split("\0") if pair)
    return {name: value for name, _, value in pairs}


def variables(pid: int, but: Collection[str] = ()) -> dict[str, str]:
    """Return a digest of each variable, by a phrase that names it."""
    given = {k: v for k, v in environment(pid).items() if k not in (*_OWN_VARIABLES, *but)}
    return {f"the variable {name}": digest(value) for name, value in given.items()}


def view(container: Container, container_id: str) -> dict[str, str]:
    """Return a digest of each thing that `sandbox.read` leaves out, by a phrase that names it."""
    pid = container.pid
    with container.joined("uts"):
        hostname = os.uname().nodename
    devices = container.inside(lambda: sorted(os.listdir("/dev")))
    found = {
        "its command": proc.text(pid, "cmdline"),
        "its working folder": proc.link(pid, "cwd"),
        "its host name": "" if container_id.startswith(hostname) else hostname,
        "its stdin": re.sub(r"\d+", "", streams.stdin_of(pid)),
        "its devices": re.sub(r"nvidia\d+", "nvidia", " ".join(devices)),
        "its limits on memory and CPU": " ".join(_limits(container)),
        "the namespaces that it shares with the host": " ".join(
            name for name in ("net", "ipc", "uts") if _is_the_hosts(pid, name)
        ),
        **dict(_mounts(pid)),
    }
    digests = {name: digest(value) for name, value in found.items() if value}
    return digests | variables(pid)


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _mounts(pid: int) -> Iterator[tuple[str, str]]:
    of_the_host = {line.split()[2] for line in proc.text(1, "mountinfo").splitlines()}
    for line in proc.text(pid, "mountinfo").splitlines():
        fields, _, rest = line.partition(" - ")
        device, _, point, options = fields.split(" ")[2:6]
        filesystem, _, settings = rest.split(" ")[:3]
        if point == "/":
            # The topmost of the lower layers is the engine's, and differs for each container.
            layers = re.findall(r"lowerdir\+?=([^,]*)", settings)
            yield "its image", ":".join(":".join(layers).split(":")[1:])
        if not re.match(r"/(proc|sys|dev/nvidia|etc/(host|resolv))", point):
            is_own = filesystem == "tmpfs" and device not in of_the_host
            size = re.findall(r"size=\w+", settings) if is_own else ""
            yield f"the mount at {point}", f"{options[:2]} {is_own} {size}"


def _limits(container: Container) -> Iterator[str]:
    for line in container.cgroups.splitlines():
        _, controllers, path = line.split(":", 2)
        for name in (n for each in controllers.split(",") for n in _LIMIT_FILES.get(each, ())):
            if os.path.exists(file := f"/sys/fs/cgroup/{controllers}{path}/{name}"):
                with open(file) as limit:
                    yield limit.read()


def _is_the_hosts(pid: int, namespace: str) -> bool:
    return proc.link(pid, f"ns/{namespace}") == proc.link(1, f"ns/{namespace}")
