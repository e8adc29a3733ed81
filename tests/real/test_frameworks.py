"""The built-in warm-ups on the real CPU builds of each framework, through `run` and Compose."""

import subprocess
from pathlib import Path

import pytest

from tests.support import deploying
from tests.support.framework_images import BUILDERS
from tests.support.images import REPO

pytestmark = pytest.mark.timeout(1800)
WARMED = {
    "tensorflow-1": "warmed TensorFlow 1.15.0 on the CPU",
    "tensorflow-2": "warmed TensorFlow 2.",
    "mxnet": "warmed MXNet 1.6.0 on the CPU",
    "pytorch": "warmed PyTorch 2.",
    "jax": "warmed JAX 0.",
}


@pytest.mark.parametrize("name", BUILDERS)
def test_run_detects_the_framework_and_warms_it_once(wc, name):
    flags = ["--rm", "--pull=never", "--network=none", "--user=1234", "--read-only", "--tmpfs=/tmp"]
    words = ["run", "--warm-up=auto", *flags, BUILDERS[name](), "echo", "started"]

    first, second = wc(*words), wc(*words)

    assert WARMED[name] in first.stderr and "exited with status" not in first.stderr
    assert "warmed" not in second.stderr
    assert first.stdout == second.stdout == "started\n"


def test_every_python_workload_is_valid_python_2(wc):
    sources = [path.read_text() for path in REPO.glob("templates/*/warm_up.py")]
    script = "import sys; print len([compile(text, 'x', 'exec') for text in sys.argv[1:]])"
    words = ["--rm", "--network=none", BUILDERS["mxnet"](), "python", "-c", script, *sources]
    done = wc("run", "--warm-up=auto:cuda", *words)
    assert done.stdout == "5\n" and "this container has no GPU" in done.stderr


@pytest.mark.parametrize("name", BUILDERS)
def test_the_warm_up_service_of_a_generated_file(wc, name, tmp_path):
    wc("generate", "compose", BUILDERS[name](), "--warm-up=auto", "-o", "compose.yaml")
    changes = "{deploy: !reset null, network_mode: none}"
    Path("compose.override.yaml").write_text(
        f"services: {{app: {changes}, app-warm-up: {changes}}}"
    )
    compose = [deploying.compose_program(), "-p", f"wc-test-warm-up-{name}"]
    try:
        done = subprocess.run(
            [*compose, "run", "--rm", "app-warm-up"], capture_output=True, text=True
        )
    finally:
        subprocess.run([*compose, "down", "--volumes"], capture_output=True)
    assert done.returncode == 0 and WARMED[name] in done.stdout, done.stdout + done.stderr
