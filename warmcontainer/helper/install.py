"""Fill the volume from which a container gets its first process.

Usage, as a pod's init container: python3 -m warmcontainer.helper.install
"""

import hashlib
import os
import shutil
from pathlib import Path

from warmcontainer.helper import criu, format
from warmcontainer.helper.protocol import SNAPSHOT, VOLUME

_SCRIPTS = Path(__file__).with_name("scripts")
_KEPT = {
    "busybox": Path("/usr/bin/busybox"),
    "parent": _SCRIPTS / "parent",
    "point": _SCRIPTS / "point",
}
_VLLM_PLUGIN = {
    "python/warmcontainer_vllm.py": Path(__file__).with_name("vllm_plugin.py"),
    "python/warmcontainer_vllm-1.dist-info/METADATA": _SCRIPTS / "vllm-plugin-metadata",
    "python/warmcontainer_vllm-1.dist-info/entry_points.txt": _SCRIPTS / "vllm-plugin-entry",
}
_PACKAGES_NOTE = Path("/etc/packages-from")


def install() -> dict[str, str]:
    """Give a new snapshot its own tools, and copy those to the volume. Return our versions."""
    folder = Path(SNAPSHOT)
    if not any(folder.iterdir()):
        for name, source in _KEPT.items():
            shutil.copyfile(source, folder / f"{format.TOOL_PREFIX}{name}")
    tools = {
        p.name.removeprefix(format.TOOL_PREFIX): p for p in folder.glob(f"{format.TOOL_PREFIX}*")
    }
    _fill(tools | {"docker-init": Path("/sbin/docker-init")})
    packages = _PACKAGES_NOTE.read_text().strip() if _PACKAGES_NOTE.exists() else ""
    return {"criu": criu.version(), "packages": packages}


def digest() -> str:
    """Return `Record.tools` for a pod's snapshot."""
    parts = [path.read_bytes() for path in (*_KEPT.values(), *_VLLM_PLUGIN.values())]
    return hashlib.sha256(b"\0".join([criu.version().encode(), *parts])).hexdigest()[:16]


def _fill(tools: dict[str, Path]) -> None:
    # No dumped process has these open, so they are always today's.
    tools = {**tools, **_VLLM_PLUGIN, "pid1": _SCRIPTS / "pid1"}
    for name, source in tools.items():
        installed = Path(VOLUME, name)
        installed.parent.mkdir(0o755, exist_ok=True)
        if not installed.is_file():
            if installed.is_dir():  # The engine has made it, while the file was missing.
                installed.rmdir()
            partial = installed.with_suffix(f".{os.urandom(4).hex()}")
            shutil.copyfile(source, partial)
            partial.chmod(0o755)
            partial.rename(installed)


if __name__ == "__main__":
    _fill(_KEPT)
