"""The dev containers CLI from npm, with the stand-in as its `docker`."""

import json
import subprocess
from pathlib import Path

from tests.support import images, tools
from tests.support.caches import RUN, read, write


def test_what_run_cached_is_a_hit(wc, own_program, image, tmp_path, monkeypatch):
    node = tools.conda_program("npm", "nodejs").parent
    monkeypatch.setenv("PATH", str(node), prepend=":")
    prefix = images.BUILD / "devcontainers"
    subprocess.run(["npm", "install", "--prefix", prefix, "@devcontainers/cli"], check=True)
    wc(*RUN, image, *write("TRITON_CACHE_DIR"))
    (tmp_path / "docker").symlink_to(own_program[0])
    Path("project").mkdir()
    description = {"image": image, "runArgs": ["--network=none"]}
    Path("project/.devcontainer.json").write_text(json.dumps(description))
    cli = prefix / "node_modules/.bin/devcontainer"
    options = ["--workspace-folder=project", f"--docker-path={tmp_path}/docker"]
    subprocess.run([cli, "up", *options], check=True)
    assert (
        subprocess.check_output([cli, "exec", *options, *read("TRITON_CACHE_DIR")]) == b"compiled\n"
    )
