"""The manual's commands, page by page and in order, with the stand-in GPU and a real registry."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import cluster, deploying, images, servers, snapshots, stand_in, tools
from tests.support.images import REPO, docker
from tests.support.registry import Registry
from warmcontainer.engine import endpoint

pytestmark = pytest.mark.docker_cli
MANUAL = ("recipes", "deployment", "fleet", "doctor", "snapshots", "scale-to-zero")
PAGES = ["README.md", *(f"docs/{name}.md" for name in MANUAL)]
APPS = r"myapp(:1\.4)?|my-mxnet:1|my-torch7|my-model:1|tensorflow/tensorflow:\S+"
SERVERS = r"myserver|vllm/vllm-openai|tensorflow/serving:[\w.-]+"
# Each of the manual's programs loads the library, and compiles a kernel.
PROGRAM = "#!/bin/sh\ntouch $TRITON_CACHE_DIR/kernel\nexec workload /lib/libcublas.so.10\n"
POD = {"containers": [{"name": "a", "image": "a", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}
SERVING = POD["containers"][0] | {"image": f"a@sha256:{'0' * 64}", "command": ["vllm", "serve"]}
OUTSIDE = """
helm() { cat pods.yaml; }
kubectl() { grep -q warmcontainer "${@: -1}"; }
ssh() { shift; WARMCONTAINER_HOME=$PWD/other "$@"; }
rsync() { cp -a "$2" "$PWD/copy"; }
make() { command make -C "$REPO" --dry-run "$@" >/dev/null; }
pip() { test "$*" = "install ."; }  # `test_an_installed_copy_runs` does it.
"""


@pytest.fixture
def app(gpu, new_tag, tmp_path):
    files = {f"bin/{name}": PROGRAM for name in ("python", "th", "luajit")}
    files["site-packages/mxnet-1.2.0.dist-info/METADATA"] = ""
    return stand_in.image_with_driver(new_tag(), tmp_path / "app", ["one", "two"], files)


@pytest.fixture
def server(new_tag, tmp_path):
    ports = 'exec python3 -c "$(sed s/8080/${PORT:-8080}/ /server.py)"'
    files, start = (
        {
            "server.py": servers.SERVER,
            **dict.fromkeys(("start", "bin/vllm"), f"#!/bin/sh\n{ports}"),
        },
        'ENTRYPOINT ["/start"]',
    )
    return images.derived(
        images.python_image("python"), new_tag(), tmp_path / "server", files, start
    )


def fit_for_snapshots(block, driver_folder):
    """Give a snapshot's server a driver, its port, and a start that is slower than a restore."""
    if "warmcontainer snapshot" not in block:
        return block
    port = re.search(r":(80\d\d)", block)[1]
    block = block.replace("--gpus all", shlex.join(snapshots.driver_flags(driver_folder)))
    flags = f"--network=none -e DELAY=8 -e PORT={port}"
    return re.sub(SERVERS, rf"{flags} \g<0>", block)


@pytest.mark.parametrize("page", PAGES)
def test_every_command_works(wc, own_program, page, gpu, app, server, new_tag, tmp_path):
    service = {"image": app, "network_mode": "none", "devices": ["/dev/null:/dev/nvidia0"]}
    if page == "docs/snapshots.md":
        variables = {"NVIDIA_VISIBLE_DEVICES": "all", "DELAY": "8", "PORT": "8000"}
        service = {"image": server, "network_mode": "none", "environment": variables}
    pod = json.dumps({"kind": "Pod", "spec": POD})
    files = {"ask.json": "[kernel]", "pods.yaml": pod, "deployment.yaml": pod, ".venv/empty": ""}
    files["server.yaml"] = json.dumps(cluster.deployment({"containers": [SERVING]}))
    files |= (
        {"compose.yaml": json.dumps({"services": {"app": service}})} if page != PAGES[1] else {}
    )
    images.write_files(tmp_path, files)
    Path(".docker/cli-plugins").mkdir(parents=True)
    Path(".docker/cli-plugins/docker-compose").symlink_to(deploying.compose_program())
    env = os.environ | {
        "HOME": str(tmp_path),
        "REPO": str(REPO),
        "DOCKER_HOST": endpoint.locate().url,
    }
    env |= {
        "PATH": f"{Path(own_program[0]).parent}:{env['PATH']}",
        "COMPOSE_PROJECT_NAME": os.urandom(4).hex(),
        "COSIGN_PASSWORD": "secret",
    }
    blocks = re.findall(r"```sh\n(.*?)```", (REPO / page).read_text(), re.DOTALL)
    commands = "".join(fit_for_snapshots(block, tmp_path / "driver") for block in blocks)
    if "cosign" in commands:
        env["PATH"] += f":{tools.conda_program('cosign').parent}"
    if re.search("warmcontainer (snapshot|agent image)", commands):
        env["WARMCONTAINER_SNAPSHOT_IMAGE"] = snapshots.helper_image()

    with Registry(tmp_path / "registry") as registry:
        pushed = f"{registry.repository}:main"
        if page == "docs/fleet.md":
            wc("run", *gpu.flags, app, "python")
            pushed = wc("cache", "push", app, pushed).stdout.split()[-1]
        ours = {
            r"(myapp|my-mxnet):(1-|1\.4-)?warm": new_tag(),
            r"registry\S+@sha256:\.\.\.|CACHE_IMAGE": pushed,
            r"registry\S+:\$COMMIT": app,
            r"/weights(?=:/)|/models/qwen": str(tmp_path / ".venv"),
            r"registry\S+-agent:1": f"{registry.repository}:agent",
            r"--name qwen": f"--name {os.urandom(4).hex()}",
            r"registry\.example\.com[\w/]+": registry.repository,
            rf"(?:{APPS})(?![.\w])": app,
            r"vllm/vllm-openai": f"-e PORT=8000 --entrypoint=vllm {server} serve",
            r"tensorflow/serving:[\w.-]+": f"-e PORT=8501 {server}",
            SERVERS: server,
            r"--gpus (all|device=0)": shlex.join(gpu.flags),
            r"-p [\d.:]+ ": "",
            r"docker logs -t web": "date -Is",
        }
        script = re.sub(
            "|".join(f"(?P<n{n}>{pattern})" for n, pattern in enumerate(ours)),
            lambda found: [*ours.values()][int(found.lastgroup[1:])],
            commands,
        )
        shell = ["bash", "-euxo", "pipefail", "-c", OUTSIDE + script]
        done = subprocess.run(
            shell, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        docker("compose", "down", "-t0", env=env, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stderr.count("+ warmcontainer ") >= commands.count("\nwarmcontainer ") > 1
    restores = re.findall("--warm-snapshot|WARMCONTAINER_SNAPSHOT=", commands)
    assert done.stderr.count("restoring the snapshot") == len(restores)
    assert not re.search("without a cache", done.stderr)
    assert done.stderr.count("no cache was pulled") == done.stderr.count("--warm-push")
