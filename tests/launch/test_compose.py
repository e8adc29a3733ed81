"""`warmcontainer compose`. tests/parity compares it with Compose on drawn projects."""

import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import images, leaks
from tests.support.caches import RUN, read, repository, write
from tests.support.compose import GPU, project, service, sleeper
from tests.support.images import docker
from tests.support.proxy import engine_proxy
from tests.support.registry import Registry
from tests.support.stand_in import LIB, entries, helpers_of, wait_for

pytestmark = pytest.mark.docker_cli
TRITON = "TRITON_CACHE_DIR"


@pytest.fixture
def filled(wc, image):
    wc(*RUN, image, *write(TRITON))
    return image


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


def test_a_rocm_service_gets_caches(compose, filled):
    project("compose.yaml", app=service(filled, "true", devices=["/dev/kfd"]))
    compose("create")  # It could not start without the device.
    assert TRITON in docker("inspect", compose("ps", "-aq", "app").stdout.strip())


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
    assert (done.stdout, "running without a cache" in done.stderr) == ("ran\n", True)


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


@pytest.mark.parametrize("change", ["scale", "typo", "deleted store", "enable", "stdin"])
def test_a_running_container_survives(compose, image, store_path, change):
    project("compose.yaml", app=sleeper(image))
    compose("up", "-d")
    first = compose("ps", "-q").stdout.strip()
    words, options = ["up", "-d"], {}
    if change == "scale":
        words = ["scale", "app=2"]
    elif change == "typo":
        Path("warmcontainer.yaml").write_text("jbos: 2\n")
    elif change == "deleted store":
        options = {"env": {"WARMCONTAINER_HOME": "/proc/nowhere"}}
    elif change == "enable":
        words.append("--warm-enable=numba")
    else:
        words, options = ["-f", "-", *words], {"input": Path("compose.yaml").read_text()}
    compose(*words, **options)
    containers = compose("ps", "-q").stdout.split()
    assert first in containers
    assert all(TRITON in docker("exec", container, "env") for container in containers)


def test_plain_compose_recreates_nothing_of_ours(compose, image):
    project("compose.yaml", app=sleeper(image))
    compose("up", "-d")
    docker("compose", "exec", "app", "touch", "/rows")
    docker("compose", "up", "-d")
    assert TRITON in docker("compose", "exec", "app", "sh", "-c", "ls /rows && env")


def test_a_folder_that_is_reached_through_a_link(compose, image, tmp_path, monkeypatch):
    monkeypatch.delenv("COMPOSE_PROJECT_NAME")
    (tmp_path / "release1").mkdir()
    link = tmp_path / f"current{os.urandom(4).hex()}"
    link.symlink_to("release1")
    monkeypatch.chdir(link)
    monkeypatch.setenv("PWD", str(link))
    db = service(image, "sleep", "99", volumes=["data:/v", "./d:/d"], stop_grace_period="0s")
    document = {"services": {"gpu": sleeper(image), "db": db}, "volumes": {"data": {}}}
    Path("compose.yaml").write_text(json.dumps(document))
    docker("compose", "up", "-d", "db")
    docker("compose", "exec", "db", "touch", "/rows", "/v/rows")
    compose("up", "-d")
    docker("compose", "exec", "db", "ls", "/rows", "/v/rows")
    assert TRITON in docker("compose", "exec", "gpu", "env")
    compose("down", "-v")
    assert not docker("ps", "-aq", f"--filter=name={link.name}")


@pytest.mark.parametrize("fault", ["store", "config"])
def test_strict_refuses_a_container_without_its_caches(compose, image, fault):
    project("compose.yaml", app=sleeper(image))
    env = {"WARMCONTAINER_STRICT": "1"}
    if fault == "store":
        env["WARMCONTAINER_HOME"] = "/proc/nowhere"
    else:
        Path("warmcontainer.yaml").write_text("jbos: 2\n")
    done = compose("up", "-d", env=env, status=1)
    assert "warmcontainer: " in done.stderr and "Fix:" in done.stderr
    assert not compose("ps", "-aq").stdout


def test_a_stopped_container_is_prepared_and_counted_when_it_starts(wc, compose, image):
    project("compose.yaml", app=sleeper(image, user="1000"))
    compose("up", "-d")
    compose("exec", "app", *write(TRITON))
    compose("stop")
    said = compose("up", "-d").stderr
    assert "app: warm" in said and "warning" not in said and "left out" not in said
    assert json.loads(wc("cache", "ls", "--json").stdout)["caches"][0]["runs"] == 2


def test_a_project_in_a_pipe_runs_unchanged(compose, image, program):
    project("compose.yaml", app=service(image, "echo", "ran", devices=GPU))
    line = ["bash", "-c", '"$@" compose -f <(cat compose.yaml) run --rm app', "-", *program]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.stdout == "ran\n" and "in a pipe" in done.stderr


def test_a_service_that_only_its_name_turns_on(compose, filled):
    project("compose.yaml", app=service(filled, *read(TRITON), devices=GPU, profiles=["x"]))
    assert compose("run", "--rm", "app").stdout == "compiled\n"


def test_plain_composes_containers_stay_until_they_are_replaced(compose, image):
    Path("app.env").write_text("A=1\n")
    project("compose.yaml", app=sleeper(image, env_file="app.env"))
    docker("compose", "up", "-d")
    first = compose("ps", "-q").stdout
    compose("stop")
    assert "--force-recreate" in compose("up", "-d").stderr
    assert compose("ps", "-q").stdout == first
    Path("app.env").write_text("A=2\n")
    compose("up", "-d")
    assert TRITON in compose("exec", "app", "env").stdout
    compose("up", "-d", "--force-recreate", "--warm-enable", "numba")
    assert "NUMBA_CACHE_DIR" in compose("exec", "app", "env").stdout


def test_a_container_of_release_3cfa368_stays(compose, image, store_path):
    mount = {"type": "bind", "bind": {"create_host_path": True}}
    mount |= {"source": f"{store_path}/old", "target": "/var/cache/warmcontainer/tag"}
    added = {"environment": {TRITON: "/old"}, "volumes": [mount]}
    (store_path / "memos").mkdir(parents=True)
    project(override := store_path / "memos/compose-0123", app=added)
    project("compose.yaml", app=sleeper(image))
    docker("compose", "-f", "compose.yaml", "-f", override, "up", "-d")
    first = compose("ps", "-q").stdout
    assert "--force-recreate app" in compose("up", "-d", status=1).stderr
    assert compose("ps", "-q").stdout == first


def test_watch_recreates_nothing_and_has_no_cache_of_one_build(compose, image, program):
    Path("src").mkdir()
    develop = {"watch": [{"action": "sync", "path": "src", "target": "/src"}]}
    project("compose.yaml", app=sleeper(image, develop=develop))
    compose("up", "-d")
    first = compose("ps", "-q").stdout
    with open("log", "w") as log:
        words = [*program, "compose", "watch"]
        watch = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for(lambda: "Watch enabled" in Path("log").read_text())
    finally:
        os.killpg(watch.pid, signal.SIGTERM)  # Docker 20.10's CLI passes no signal on.
        watch.wait()
    assert compose("ps", "-q").stdout == first
    variables = compose("exec", "app", "env").stdout
    assert TRITON in variables and "VLLM_CACHE_ROOT" not in variables


def test_the_working_folders_env_file_still_counts(compose, filled):
    Path(".env").write_text("COMPOSE_FILE=deploy/compose.yaml\nDATA=prod\n")
    Path("deploy").mkdir()
    app = service(filled, "sh", "-c", f"echo $DATA; {read(TRITON)[2]}", devices=GPU)
    project("deploy/compose.yaml", app=app | {"environment": {"DATA": "${DATA:-dev}"}})
    assert compose("run", "--rm", "app").stdout == "prod\ncompiled\n"


COUNT = ("sh", "-c", "cat $VLLM_CACHE_ROOT/version; cp /version $VLLM_CACHE_ROOT")


def test_an_image_that_another_service_builds(compose, image, new_tag):
    Path("Dockerfile").write_text(f"FROM {image}\nCOPY version /\n")
    shared = new_tag()
    worker = service(shared, *COUNT, devices=GPU, pull_policy="never")
    project("compose.yaml", web=service(shared, "true", build="."), worker=worker)
    said = []
    for version in ("first", "first", "second"):
        Path("version").write_text(f"{version}\n")
        done = compose("up", "--build", "--no-log-prefix", env={"DOCKER_BUILDKIT": "0"})
        said.append("first" in done.stdout.split())
    assert said == [False, True, False]


def test_an_image_that_a_timed_policy_pulls(compose, make_image, new_tag, tmp_path):
    with Registry(tmp_path / "registry") as registry:
        tag = new_tag(repository=registry.repository)
        old = make_image(files={"version": "first"})
        docker("push", make_image(files={"version": "second"}, tag=tag))
        docker("tag", old, tag)
        project("compose.yaml", app=service(tag, *COUNT, devices=GPU, pull_policy="daily"))
        assert [compose("run", "--rm", "app").stdout for _ in range(2)] == ["", "first"]
        project("compose.yaml", app=service(tag, *COUNT, devices=GPU, pull_policy="every_1s"))
        assert [compose("run", "--rm", "app").stdout for _ in range(2)] == ["", "second"]


def test_a_flags_value_is_no_service(compose, filled):
    model = service(filled, *read(TRITON), devices=GPU)
    needs = {"model": {"condition": "service_completed_successfully"}}
    project("compose.yaml", model=model, tests=service(filled, "true", depends_on=needs))
    compose("--workdir", ".", "create", "--scale", "tests=1", "--pull", "never")
    assert TRITON in docker("inspect", compose("ps", "-aq", "model").stdout.strip())
    assert "unknown flag" in compose("up", "--no-such", "tests", status=None).stderr


def test_exit_code_from_leaves_the_other_services_their_caches(compose, filled):
    model = service(filled, "sleep", "99", devices=GPU, stop_grace_period="0s")
    project("compose.yaml", model=model, tests=service(filled, "true"))
    compose("up", "--exit-code-from", "tests")
    assert TRITON in docker("inspect", compose("ps", "-aq", "model").stdout.strip())


def test_our_flags_stand_anywhere_but_in_a_command(compose, image):
    project("compose.yaml", app=service(image, "true", profiles=["run"]))
    words = ["--profile", "run", "run", "-T", "-u", "0", "--warm-service", "app", "--rm", "app"]
    done = compose(*words, "sh", "-c", f'echo ${TRITON} "$@"', "-", "--warm-enable", "x")
    assert done.stdout.split() == ["/var/cache/warmcontainer/tag/triton", "--warm-enable", "x"]
    assert "no service 'ap', only app" in compose("up", "app", "--warm-service=ap").stderr
    assert "needs a value" in compose("up", "--warm-service", status=2).stderr


@pytest.mark.parametrize("config", [{"file": "code"}, {"content": "inline"}])
def test_both_commands_see_configs_as_mounts(wc, compose, image, config):
    Path("code").write_text("")
    app = service(
        image, "env", devices=GPU, configs=[{"source": "c", "target": "/site-packages/x"}]
    )
    document = {"services": {"app": app}, "configs": {"c": config}}
    Path("compose.yaml").write_text(json.dumps(document))
    variables = compose("run", "--rm", "app").stdout
    app["image"] = f"app@sha256:{'0' * 64}"
    Path("pinned.yaml").write_text(json.dumps(document))
    for text in (variables, wc("generate", "compose", "--from=pinned.yaml").stdout):
        assert TRITON in text and "FLASHINFER" not in text


@pytest.mark.parametrize("secret", [{"file": "token"}, {"environment": "TOKEN"}])
def test_a_secret_does_not_leave(wc, compose, image, secret):
    Path("token").write_text("hunter2-Zx81\r\n")
    Path(".env").write_text("TOKEN=hunter2-Zx81\r\n")
    script = "cp /run/secrets/token $VLLM_CACHE_ROOT; echo GRAPH > $VLLM_CACHE_ROOT/graph"
    script += "; echo DERIVED > $JAX_COMPILATION_CACHE_DIR/entry"
    app = service(image, "sh", "-c", script, devices=GPU, secrets=["token"])
    document = {"services": {"app": app}, "secrets": {"token": secret}}
    Path("compose.yaml").write_text(json.dumps(document))
    compose("up")
    assert b"DERIVED" not in leaks.exported(wc, image)
    archive = leaks.exported(wc, image, "--include-private")
    assert b"GRAPH" in archive and b"hunter2" not in archive


def test_a_colon_in_the_stores_path(compose, image, tmp_path):
    project("compose.yaml", app=service(image, "true", devices=GPU))
    env = {"WARMCONTAINER_HOME": str(tmp_path / "job:12")}
    compose("run", "--rm", "app", *write(TRITON), env=env)
    assert compose("run", "--rm", "app", *read(TRITON), env=env).stdout == "compiled\n"


def test_a_remote_engine_gets_the_line_unchanged(compose, image, store_path):
    project("compose.yaml", app=service(image, "true", devices=GPU))
    with engine_proxy() as url:
        assert "another host" in compose("up", env={"DOCKER_HOST": url}).stderr
    assert repository(image) not in docker("volume", "ls")
    assert not list(store_path.glob("caches/*"))


def test_services_with_one_plan_are_prepared_once(compose, image, store_path):
    ranks = {
        f"s{n}": service(image, "true", devices=GPU, environment={"RANK": n}) for n in range(40)
    }
    project("compose.yaml", **ranks)

    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))

    said = compose("create", preexec_fn=few_descriptors).stderr
    assert said.count("warmcontainer:") == 1 and len(helpers_of(store_path)) <= 1
    assert docker("inspect", *compose("ps", "-aq").stdout.split()).count(f'"{TRITON}=') == 40


def test_create_after_two_dashes_starts_nothing(wc, image):
    container = wc("--", "create", "--network=none", image, "echo", "ran").stdout.strip()
    assert docker("inspect", "-f{{.State.Status}}", container) == "created"


def test_a_wrapper_named_docker_is_not_bypassed(compose, tmp_path):
    images.write_files(tmp_path, {"bin/docker": "#!/bin/sh\necho wrapped $@"})
    (tmp_path / "bin/docker").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert compose("ps", env=env).stdout == "wrapped compose ps\n"
    assert compose("up", "--help").stdout.strip() == docker("compose", "up", "--help")
