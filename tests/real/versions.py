"""`make test-versions`: the tests on an old host and on a new one. Arguments go to pytest.

The old host has the oldest Python, and Debian's own CLI and engine with the classic image store.
The new one has the newest Python and CLI, and a current engine with containerd's store.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import tools
from tests.support.images import BUILD, REPO


def run_on(version, cli, store, options, measures=False):
    """Install the project afresh, and run the tests with an engine of their own."""
    python = tools.conda_environment(f"python={version}") / "bin/python"
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        subprocess.run([python, "-m", "venv", folder], check=True)
        subprocess.run([f"{folder}/bin/pip", "install", "-q", f"{REPO}[dev]"], check=True)
        Path(folder, "bin/docker").symlink_to(cli)
        env = {**os.environ, "PATH": f"{folder}/bin:{os.environ['PATH']}", "STORE": store}
        subprocess.run(["sh", "-c", "python --version; docker --version"], env=env)
        pytest = ["coverage", "run", "-m", "pytest"] if measures else ["pytest"]
        status = subprocess.call([REPO / ".ci/with-engine", *pytest, "-q", *options], env=env)
        if measures:
            subprocess.run(["coverage", "combine", "-q"], env=env, check=True)
    return status


def empty_coverage_folder():
    """Drop an earlier run's data. Some tests run us as another user, who must write here too."""
    folder = BUILD / "coverage"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    folder.chmod(0o1777)


def main(arguments):
    subprocess.run([REPO / ".ci/need", "dockerd:docker.io"], check=True)
    options, measures = [a for a in arguments if a != "--coverage"], "--coverage" in arguments
    if measures:
        empty_coverage_folder()
    newest_cli = tools.conda_program("docker", "docker-cli")
    old = run_on("3.10", "/usr/bin/docker", "classic", options)
    new = run_on("3.14", newest_cli, "containerd", options, measures)
    return old or new


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
