"""Compose, `create`, and the stand-in for `docker`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import deploying
from tests.support.caches import RUN, read, repository, write
from tests.support.images import docker
from tests.support.stand_in import LIB, entries, wait_for
from warmcontainer.engine import endpoint

pytestmark = pytest.mark.docker_cli
TRITON = "TRITON_CACHE_DIR"
GPU = ["/dev/null:/dev/nvidia0"]


@pytest.fixture
def compose(wc, tmp_path, monkeypatch):
    plugins = tmp_path / "docker-config/cli-plugins"
    plugins.mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(deploying.compose_program())
    monkeypatch.setenv("DOCKER_HOST", endpoint.locate().url)
    monkeypatch.setenv("DOCKER_CONFIG", str(plugins.parent))
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", f"wc-test-{os.urandom(4).hex()}")
    yield lambda *words, **options: wc("compose", *words, **options)
    docker("compose", "--profile=*", "down", "-t0", "--remove-orphans", check=False)


@pytest.fixture
def filled(wc, image):
    wc(*RUN, image, *write(TRITON))
    return image


def project(name, **services):
    Path(name).write_text(json.dumps({"services": services}))


def service(image, *command, **more):
    words = [word.replace("$", "$$") for word in command]
    return {"image": image, "network_mode": "none", "command": words, **more}


def test_compose_finds_its_own_files_and_only_gpu_services_get_caches(compose, filled):
    Path(".env").write_text(f"IMAGE={filled}\n")
    plain = service("${IMAGE}", *read(TRITON))
    project(
        "compose.yaml", app=plain, web=plain, idle=service("absent", devices=GPU, profiles=["x"])
    )
    project("compose.override.yaml", app={"devices": GPU})
    assert compose("up", "--no-log-prefix", "app").stdout.count("compiled") == 1
    assert compose("run", "--rm", "-T", "app").stdout == "compiled\n"
    assert compose("run", "--rm", "-u", "7", "app").stdout == "missing\n"
    assert compose("run", "--rm", "web").stdout == "missing\n"
    assert (
        compose("--warm-service=web", "-f", "compose.yaml", "run", "--rm", "web").stdout
        == "compiled\n"
    )
    compose("run", "--rm", "app", "sh", "-c", "exit 7", status=7)
    assert compose("config").stdout.strip() == docker("compose", "config")


def test_compose_and_generate_choose_the_same_services(wc, compose, image):
    def reserving(**device):
        return {"deploy": {"resources": {"reservations": {"devices": [device]}}}}

    asking = {
        "all": {"gpus": "all"},
        "capability": reserving(capabilities=["gpu"]),
        "driver": reserving(driver="nvidia", capabilities=["compute"]),
        "variable": {"environment": {"NVIDIA_VISIBLE_DEVICES": "${NOT_SET:-all}"}},
    }
    others = {
        "tpu": reserving(capabilities=["tpu"]),
        "hidden": {"environment": {"NVIDIA_VISIBLE_DEVICES": "void"}},
        "version": {"environment": {"CUDA_VERSION": "12.4"}},
    }
    every = {name: service(image, "true", **more) for name, more in (asking | others).items()}
    project("compose.yaml", **every)
    compose("create")
    made = json.loads(docker("inspect", *compose("ps", "-aq").stdout.split()))
    cached = [each["Config"] for each in made if TRITON in str(each["Config"]["Env"])]
    assert {config["Labels"]["com.docker.compose.service"] for config in cached} == set(asking)
    override = yaml.safe_load(wc("generate", "compose", "--from=compose.yaml").stdout)
    assert set(override["services"]) & set(every) == set(asking)


def test_a_second_up_recreates_nothing(wc, compose, make_image):
    image = make_image(files={"lib/site-packages/tensorflow-2.18.1.dist-info/METADATA": ""})
    project("compose.yaml", app=service(image, "sleep", "100", devices=GPU))
    compose("up", "-d")
    first = compose("ps", "-q").stdout
    wc("doctor", image, "--arch=H100")  # A scan, after which a new plan has more variables.
    compose("up", "-d")
    assert compose("ps", "-q").stdout == first != ""


def test_compose_runs_unchanged_if_the_caches_cannot_be_set_up(compose, image):
    project("compose.yaml", app=service(image, "echo", "ran", devices=GPU))
    done = compose("run", "--rm", "app", env={"WARMCONTAINER_HOME": "/proc/nowhere"})
    assert (done.stdout, "running without caches" in done.stderr) == ("ran\n", True)


def test_compose_and_create_precompile(wc, compose, gpu, with_modules, store_path):
    image = with_modules("a", "b")
    project(
        "compose.yaml",
        app=service(
            image,
            "sleep",
            "100",
            devices=GPU,
            entrypoint=["sh", "-c", f"sleep 100; workload {LIB}"],
        ),
    )
    compose("up", "-d")
    wait_for(lambda: len(entries(store_path)) == 2)
    words = [*gpu.flags, with_modules("c", "d"), "sh", "-c", f"sleep 100; workload {LIB}"]
    docker("start", wc("create", *words).stdout.strip())
    wait_for(lambda: len(entries(store_path)) == 4)


def test_a_created_container_is_warm_and_still_starts_after_a_prune(wc, filled):
    script = f"{read(TRITON)[2]}; {write(TRITON)[2]}"
    made = wc("create", "--network=none", filled, "sh", "-c", script).stdout.strip()
    assert docker("start", "-a", made) == "compiled"
    wc("cache", "prune", "--max-size=0")
    assert [docker("start", "-a", made) for _ in range(2)] == ["missing", "compiled"]


OTHERS = """--version;-v;config --help;stats --no-stream absent;version -f x;--help
images NAME;image ls -q NAME;inspect -f{{.Id}} NAME;ps -aq -fname=absent;rm absent;logs absent
exec absent run;container ls -q -fname=absent;network inspect absent;volume inspect absent;nonsense
history -q NAME;run --help;container create --help;-l error context show;tag;help run;port absent"""


def test_the_stand_in(wc, own_program, filled, tmp_path):
    (tmp_path / "docker").symlink_to(own_program[0])
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def both(*words):
        done = [subprocess.run(["docker", *words], env=e, capture_output=True) for e in (env, None)]
        return [(each.returncode, each.stdout) for each in done]

    for line in OTHERS.replace("\n", ";").replace("NAME", filled).split(";"):
        ours, real = both(*line.split())
        assert ours == real, line
    for words in (RUN, ("container", *RUN), ("-l", "error", *RUN)):
        assert both(*words, filled, *read(TRITON)) == [(0, b"compiled\n"), (0, b"missing\n")]
    name = repository(filled)
    wc("docker", "container", "create", f"--name={name}", "--network=none", filled, *read(TRITON))
    assert wc("docker", "start", "-a", name).stdout == "compiled\n"
