"""Snapshots of real GPU processes. With no network, set WARMCONTAINER_SNAPSHOT_IMAGE."""

import os
import urllib.request
import uuid

import pytest

from tests.support import current_servers, stacks
from tests.support.gpu_images import GPU_FLAGS
from tests.support.images import docker
from tests.support.stand_in import wait_for

# Read now, since every test starts without warmcontainer's variables.
HELPER = {k: v for k, v in os.environ.items() if k == "WARMCONTAINER_SNAPSHOT_IMAGE"}
pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("way", [(), ("--runtime=nvidia",)], ids=["as given", "nvidia runtime"])
def test_a_compiled_server_answers_on_a_published_port(wc, way):
    network = f"wc-{uuid.uuid4().hex[:8]}"
    if way and "nvidia" not in docker("info", "-f", "{{json .Runtimes}}"):
        pytest.skip("the engine lacks NVIDIA's runtime")
    if not docker("network", "create", network, check=False):
        pytest.skip("this host allows no bridge")
    flags = " ".join(GPU_FLAGS).replace("--network none", f"--network={network}").split()
    server, image = current_servers.torch_server([*flags, *way]), os.environ["VLLM_IMAGE"]
    server.command[-1] = server.command[-1].replace("127.0.0.1", "0.0.0.0")
    line = [*server.flags, image, *server.command, "8000"]

    def answer(*options):
        done = wc("run", *options, "-d", "-p127.0.0.1::8000", *line, env=HELPER)
        url = f"http://{docker('port', done.stdout.strip(), '8000')}/"

        def ask():
            try:
                return (
                    urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    .open(url, b"[1]")
                    .read()
                )
            except OSError:
                return None

        try:
            return wait_for(ask, 600), docker("top", done.stdout.strip())
        finally:
            docker("rm", "-f", done.stdout.strip())

    try:
        wc("snapshot", *server.asking(image, "body"), env=HELPER)
        restored, processes = answer("--warm-snapshot")
        assert "init parent" in processes and restored == answer()[0]
    finally:
        docker("network", "rm", network)


def test_mxnet_resumes_past_its_convolution_search(wc):
    (stack,) = [stack for stack in stacks.STACKS if stack.name == "mxnet"]
    point = (
        "\nimport os, subprocess; subprocess.call(os.environ.get('WARMCONTAINER_POINT', 'true'))\n"
    )
    again = "print(network(mx.nd.array(picture, ctx=devices[0])).asnumpy().shape)"
    script = (stacks.JOBS / "mxnet_job.py").read_text() + point + again
    line = [*GPU_FLAGS, stack.image(), "python3", "-u", "-c", script]
    wc("snapshot", *line, env=HELPER)
    done = wc("run", "--warm-snapshot", *line, env=HELPER)
    assert done.stdout == "(1, 1000)\n" and "performance tests" not in done.stderr
