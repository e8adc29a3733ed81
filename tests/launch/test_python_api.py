"""The public Python API."""

import docker
import pytest

import warmcontainer
from tests.support.caches import RUN, read, write
from tests.support.proxy import engine_url

TRITON = "TRITON_CACHE_DIR"
OPTIONS = {"network_mode": "none", "remove": True}
# On Podman, the SDK now and then loses what a container prints just as it exits.
LINGER = "; sleep 1"
READ = ["sh", "-c", read(TRITON)[2] + LINGER]


def test_run_returns_what_the_sdk_returns_and_shares_the_commands_cache(wc, image):
    wc(*RUN, image, *write(TRITON))
    assert warmcontainer.run(image, READ, **OPTIONS) == b"compiled\n"
    container = warmcontainer.run(image, "sh -c 'exit 3'", detach=True, network_mode="none")
    assert container.wait()["StatusCode"] == 3
    with pytest.raises(docker.errors.ContainerError):
        warmcontainer.run(image, "false", **OPTIONS)


@pytest.mark.parametrize("as_lists", [True, False])
def test_the_callers_environment_and_volumes_are_kept(image, tmp_path, as_lists):
    (tmp_path / "entry").write_text("mine\n")
    given = {
        "environment": [f"{TRITON}=/in"] if as_lists else {TRITON: "/in"},
        "volumes": [f"{tmp_path}:/in"] if as_lists else {str(tmp_path): {"bind": "/in"}},
    }
    before = repr(given)
    assert warmcontainer.run(image, READ, **given, **OPTIONS) == b"mine\n"
    assert repr(given) == before


def test_a_plan_serves_callers_of_the_sdk(image):
    client = docker.DockerClient(engine_url())
    options = {"user": 1234, **OPTIONS}
    plan = warmcontainer.plan(image, client=client, warm_up=write(TRITON)[2], **options)
    assert plan.environment["CUDA_CACHE_MAXSIZE"] == "4294967296"
    assert client.containers.run(image, READ, **plan.apply(**options)) == b"compiled\n"


def test_a_broken_store_stops_plan_but_not_run(image, store_path, caplog):
    store_path.write_text("a file")
    assert warmcontainer.run(image, f"sh -c 'echo ran{LINGER}'", **OPTIONS) == b"ran\n"
    assert "running without a cache" in caplog.text
    with pytest.raises(warmcontainer.WarmcontainerError, match="WARMCONTAINER_HOME"):
        warmcontainer.plan(image)


def test_a_fault_is_one_warning_and_with_strict_an_error(image, monkeypatch, caplog):
    monkeypatch.setenv("WARMCONTAINER_HOME", "/proc/nowhere")
    assert warmcontainer.run(image, READ, **OPTIONS) == b"missing\n"
    assert caplog.text.count("running without a cache") == 1
    monkeypatch.setenv("WARMCONTAINER_STRICT", "1")
    with pytest.raises(warmcontainer.WarmcontainerError):
        warmcontainer.run(image, READ, **OPTIONS)
