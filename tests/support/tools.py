"""Real programs for the tests, fetched once from conda-forge into .build/."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.images import BUILD, one_at_a_time

_PLUGINS = "libexec/docker/cli-plugins"
_PLUGIN_FOLDERS = [
    f"{prefix}/docker/cli-plugins"
    for prefix in ("/usr/local/lib", "/usr/local/libexec", "/usr/lib", "/usr/libexec")
]


def _conda():
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def conda_environment(*packages):
    """The folder of an environment that holds `packages`."""
    name = f"{packages[0].split('=')[0]}-{hashlib.sha256(repr(packages).encode()).hexdigest()[:8]}"
    prefix = BUILD / "conda" / name
    with one_at_a_time(f"conda-{name}"):
        # An environment cannot be renamed into place, because its files name their own folder.
        if not (prefix / "complete").exists():
            assert _conda(), f"install micromamba, mamba or conda, to fetch {' '.join(packages)}"
            shutil.rmtree(prefix, ignore_errors=True)
            words = ["create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"]
            done = subprocess.run([_conda(), *words, *packages], capture_output=True, text=True)
            assert done.returncode == 0, f"cannot fetch {packages}: {done.stdout}{done.stderr}"
            (prefix / "complete").touch()
    return prefix


def conda_program(name, *packages):
    """The program `name` from `packages` (by default its namesake), or else the installed one."""
    packages = packages or (name,)
    if _conda():
        prefix = conda_environment(*packages)
        folders = [prefix / folder for folder in ("bin", "sbin", "lib/cni", _PLUGINS)]
    else:
        folders = [Path.home() / ".docker/cli-plugins", *_PLUGIN_FOLDERS, *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    assert found, f"install {name}, or micromamba so that the tests can fetch {' '.join(packages)}"
    return Path(found)
