"""`make test-podman`: the engine tests on a private Podman 5, by its CLI and then by its socket."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import images, tools
from tests.support.images import REPO
from tests.support.stand_in import wait_for

SUITES = """
    run_parity run_caches safe_defaults cache_commands precompile bake archive_in_use registry fleet
    privacy python_api listing
"""
SAMPLE = "run_caches python_api listing"
DOCKER_ONLY = (
    "fetches_only_what_each_commit_adds",  # Podman downloads a whole image to learn its digest.
    "no_way_out_takes_a_secret and file",  # It takes an env file's BOM as part of the first name.
    "a_rate_limit_is_left_alone",  # It tries a 429 again by itself, for longer than `run` waits.
)


def configure(folder, prefix):
    conmon = next(prefix.rglob("conmon"))
    files = {
        "containers.conf": f"""
            [containers]
            default_ulimits = []
            netns = "host"
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            lock_type = "file"
            runtime = "runc"
            conmon_path = ["{conmon}"]
            tmp_dir = "{folder}/tmp"
        """,
        "storage.conf": f"""
            [storage]
            driver = "overlay"
            graphroot = "{folder}/data"
            runroot = "{folder}/run"
        """,
        ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
    }
    # conda-forge's build reads this one file from its own folder, whatever the environment says.
    loopback_only = '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n'
    (prefix / "etc/containers/registries.conf").unlink()  # It may be a hard link.
    (prefix / "etc/containers/registries.conf").write_text(loopback_only)
    images.write_files(folder, files)
    (folder / "bin").mkdir()
    (folder / "bin/docker").symlink_to(prefix / "bin/podman")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")},
        "CONTAINERS_CONF": f"{folder}/containers.conf",
        "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
        "HOME": str(folder),
        "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
        "XDG_RUNTIME_DIR": str(folder),
    }


def main(pytest_options):
    prefix = tools.conda_environment("podman=5")
    podman = prefix / "bin/podman"
    is_a_sample = "--sample" in pytest_options
    options = [option for option in pytest_options if option != "--sample"]
    pytest, suites = (
        [sys.executable, "-m", "pytest", "-q", *options],
        SAMPLE if is_a_sample else SUITES,
    )
    compose = [*pytest, str(REPO / "tests/parity/test_compose_differential.py")]
    pytest += ["-k", " and ".join(f"not ({test})" for test in DOCKER_ONLY)]
    pytest += [str(next(REPO.glob(f"tests/*/test_{name}.py"))) for name in suites.split()]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        env = configure(folder, prefix)
        subprocess.run([podman, "--version"], check=True)
        try:
            as_cli = {**env, "PATH": f"{folder}/bin:{env['PATH']}"}
            failed = subprocess.call([*pytest, "-m", "not docker_cli"], env=as_cli)
            url = f"unix://{folder}/api.sock"
            service = [podman, "system", "service", "--time=0", url]
            with subprocess.Popen(service, env=env, stderr=subprocess.DEVNULL) as api:
                try:
                    wait_for((folder / "api.sock").exists)
                    failed |= subprocess.call(pytest, env={**env, "DOCKER_HOST": url})
                    for each in () if is_a_sample else (as_cli, env):
                        failed |= subprocess.call(compose, env={**each, "DOCKER_HOST": url})
                finally:
                    api.terminate()
        finally:
            subprocess.run([podman, "rm", "-af", "-t0"], env=env, capture_output=True)
            subprocess.run(["umount", f"{folder}/data/overlay"], capture_output=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
