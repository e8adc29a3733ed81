"""Real Compose and buildx, and images that stand for baked ones and for pushed caches."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import images, tools
from warmcontainer.engine import endpoint
from warmcontainer.planner.kinds import ROOT
from warmcontainer.store import driver_cache

ODD_TEXT = "a b 'c' \"d\" $HOME ${X:-y} $$ $(id) #e \\n \\ é 日本 😀 {{ x }}: [f], - !g\ttab"
# Fails unless the driver would use the cache as this user: see `driver_cache.prepare`.
CHECK_DRIVER_CACHE = (
    'cd "$CUDA_CACHE_PATH" && test -w . && test -w index && test "$(wc -c <index)" -ge 16 && '
    'test "$(find ?/? -maxdepth 0 -type d -perm 777 | wc -l)" = 256'
)


def compose_program(package="docker-compose=2"):
    program = tools.conda_program("docker-compose", package)
    version = subprocess.run([program, "version"], capture_output=True, text=True).stdout
    assert "Docker Compose" in version, "install Docker Compose 2.24.4 or later, or micromamba"
    return program


def with_buildx(folder):
    """The environment in which the docker CLI has buildx, and still finds the same engine."""
    plugins = Path(folder, "docker-config/cli-plugins")
    plugins.mkdir(parents=True)
    (plugins / "docker-buildx").symlink_to(tools.conda_program("docker-buildx"))
    return {**os.environ, **_with_config(plugins.parent)}


def build(text, tag, folder, buildkit):
    env = with_buildx(folder) | {"DOCKER_BUILDKIT": buildkit}
    output = images.docker(
        "build", "--network=none", "--force-rm", "-t", tag, "-", input=text, env=env
    )
    # The classic builder leaves the first stage behind, as an image with no name.
    for stage in re.findall(r"---> (\w{12})\nStep \S+ : FROM", output):
        images.docker("rmi", stage, check=False)
    return tag


def cache_files(entries, root=ROOT):
    """The files of a driver cache that holds `entries` (path: text)."""
    files = {f"{root}/cuda/{path}": text for path, text in entries.items()}
    return files | {f"{root}/cuda/index": driver_cache.index_bytes()}


def bare_image(tag, files, *changes):
    """An image with nothing but `files`: no shell, and no passwd."""
    with tempfile.TemporaryDirectory() as root:
        images.write_files(root, files)
        Path(root).chmod(0o755)
        return images.import_folder(root, tag, *changes)


def image_without_shell(tag, files, *changes):
    """Its one program is /app/busybox, which is not on the PATH."""
    return bare_image(tag, {"app/busybox": Path(shutil.which("busybox")), **files}, *changes)


def with_plugin(folder, package="docker-compose=2"):
    """The variables under which `docker compose` is this package's."""
    plugins = folder / "docker-config/cli-plugins"
    plugins.mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(compose_program(package))
    return _with_config(plugins.parent)


def _with_config(folder):
    """The variables that give the CLI another config folder, and the same engine.

    A DOCKER_HOST that is set comes first: under Podman, `locate` names a service that is only
    there while our own commands need it.
    """
    url = os.environ.get("DOCKER_HOST") or endpoint.locate().url
    return {"DOCKER_HOST": url, "DOCKER_CONFIG": str(folder)}
