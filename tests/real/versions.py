"""`make test-versions`: the oldest Python with Debian's docker CLI, and the newest of each."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import tools
from tests.support.images import REPO


def main(pytest_options):
    debians = Path("/usr/bin/docker")
    assert debians.exists(), "install Debian's docker.io"
    failed = 0
    for version, cli in (("3.10", debians), ("3.14", tools.conda_program("docker", "docker-cli"))):
        python = tools.conda_environment(f"python={version}") / "bin/python"
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            subprocess.run([python, "-m", "venv", folder], check=True)
            subprocess.run([f"{folder}/bin/pip", "install", "-q", f"{REPO}[dev]"], check=True)
            Path(folder, "bin/docker").symlink_to(cli)
            env = {**os.environ, "PATH": f"{folder}/bin:{os.environ['PATH']}"}
            subprocess.run(["sh", "-c", "python --version; docker --version"], env=env)
            failed |= subprocess.call([f"{folder}/bin/pytest", "-q", *pytest_options], env=env)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
