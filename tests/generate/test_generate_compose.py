"""Generated compose files, run by real Docker Compose."""

import json
import shlex
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml

from tests.support import deploying, images
from tests.support.deploying import CHECK_DRIVER_CACHE, ODD_TEXT
from warmcontainer.generate.compose_project import ProjectFiles
from warmcontainer.generate.compose_values import interpolate
from warmcontainer.planner.kinds import ROOT
from warmcontainer.workload.profiles import NAMES

GPU = {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
COUNT_RUNS = (
    f'{CHECK_DRIVER_CACHE} && for cache in f/f "$TRITON_CACHE_DIR" "$TORCHINDUCTOR_CACHE_DIR"; '
    'do echo >>"$cache/runs" && wc -l <"$cache/runs" || exit; done'
)


class Compose:
    def __init__(self, folder):
        self.program = deploying.compose_program()
        self.project = f"wc-test-{uuid.uuid4().hex[:10]}"
        self.env = deploying.with_buildx(folder)
        self.files = ["compose.yaml"]

    def __call__(self, *words, check=True):
        files = [f"--file={name}" for name in self.files]
        command = [self.program, "-p", self.project, "--profile=*", *files, *words]
        done = subprocess.run(command, capture_output=True, text=True, env=self.env)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout

    def config(self):
        return json.loads(self("config", "--format=json"))["services"]

    def without_gpu(self, *services, extra=""):
        """This engine has neither a GPU nor a bridge."""
        changes = f"{{deploy: !reset null, runtime: !reset null, network_mode: none, {extra}}}"
        lines = "".join(f"  {name}: {changes}\n" for name in services)
        Path("no-gpu.yaml").write_text(f"services:\n{lines}")
        self.files.append("no-gpu.yaml")

    def output(self, service):
        container = self("ps", "-aq", service).strip()
        status = images.docker("wait", container)
        done = subprocess.run(["docker", "logs", container], capture_output=True, text=True)
        assert status == "0", done.stdout + done.stderr
        return done.stdout

    def up_and_down(self, service="app"):
        self("up", "-d", "--pull=never")
        output = self.output(service)
        self("down")
        return output


@pytest.fixture
def compose(tmp_path):
    project = Compose(tmp_path)
    yield project
    project("down", "--volumes", "--timeout=0", check=False)


def shell(script):
    return shlex.join(["sh", "-c", script])


@pytest.mark.parametrize(
    ("changes", "flags", "extra"),
    [((), (), ""), (("USER app",), (), ""), ((), ("--user", "1234"), "read_only: true")],
    ids=["root", "image-user", "uid-read-only"],
)
def test_caches_outlive_down(wc, compose, make_image, changes, flags, extra):
    words = [make_image(*changes), *flags, "--command", shell(COUNT_RUNS), "-o", "compose.yaml"]
    wc("generate", "compose", *words)
    compose.without_gpu("app", extra=extra)

    assert compose.up_and_down().split() == ["1", "1", "1"]
    assert compose.up_and_down().split() == ["2", "2", "2"]


def test_an_old_volume_hides_nothing_of_a_new_image_that_has_no_shell(wc, compose, image, new_tag):
    tag = deploying.image_without_shell(new_tag(), deploying.cache_files({"1/2/a": "old "}))
    seed = deploying.bare_image(new_tag(), deploying.cache_files({"3/4/c": "pushed "}))
    script = f"{CHECK_DRIVER_CACHE} && cat ?/?/* && printf 'own ' >1/2/d"
    words = ["--tools-image", image, "--cache-image", seed, "--user", "1234", "-o", "compose.yaml"]
    wc("generate", "compose", tag, *words, "--command", f"/app/busybox {shell(script)}")
    compose.without_gpu("app", extra="read_only: true")
    assert compose.up_and_down() == "old pushed "

    images.docker("rmi", tag)
    deploying.image_without_shell(tag, deploying.cache_files({"1/2/a": "other ", "1/2/b": "new "}))
    assert compose.up_and_down() == "old new own pushed "


def test_text_stays_text_and_a_failed_warm_up_stops_nothing(wc, compose, make_image):
    path = '/odd dir/it\'s "q" $HOME #é:日本'
    quoted = path.replace('"', '\\"').replace("$", "\\$")
    image = make_image(f'ENV CUDA_CACHE_PATH="{quoted}"')
    texts = [ODD_TEXT, "", "two\n  lines $x\n", " padded \n\n", "no", "1e3", "\r\x1b\u2028"]
    show = ["sh", "-c", 'printf "%s|" "$CUDA_CACHE_PATH" "$@" | base64', "sh", *texts]
    script = f'{CHECK_DRIVER_CACHE} && "$@" >warmed; exit 3'
    wc(
        *("generate", "compose", image, "--service", "true", "-o", "compose.yaml"),
        *("--warm-up", shlex.join(["sh", "-c", script, "sh", *show])),
        *(
            "--command",
            shlex.join(["sh", "-c", 'cat "$CUDA_CACHE_PATH/warmed"; "$@"', "sh", *show]),
        ),
    )
    compose.without_gpu('"true"', "true-warm-up")

    wanted = subprocess.check_output(show, env={"CUDA_CACHE_PATH": path}, text=True)
    assert compose.up_and_down("true") == wanted * 2


def test_every_profile_is_accepted_with_its_gpu_reservation(wc, compose):
    for name in NAMES:
        words = ["--framework", name, "--warm-up=auto", "--force", "-o", "compose.yaml"]
        wc("generate", "compose", "absent.invalid/app:1", *words)
        services = compose.config()
        for service in ("app", "app-warm-up"):
            assert services[service]["deploy"]["resources"]["reservations"]["devices"] == [GPU]
    for example in sorted(images.REPO.glob("compose/*.yaml")):
        compose.files = [example]
        assert compose.config()["app"]["deploy"]["resources"]["reservations"]["devices"] == [GPU]


PROJECT = """
x-gpu: &gpu
  runtime: nvidia
  read_only: true
services:
  built:
    <<: *gpu
    build: {context: ., network: none}
    extends: {file: shared/base.yaml, service: base}
    profiles: [train]
    container_name: ${COMPOSE_PROJECT_NAME}-fixed
    labels: [route=me]
    environment:
      - TOKEN=${TOKEN:?needed}
      - PASSWORD=secret-in-file
      - TRITON_CACHE_DIR=${TRITON:-/my triton}
    command: [sh, -c, SCRIPT]
  reserved:
    image: ${IMAGE:-absent}
    restart: on-failure
    environment: {CUDA_CACHE_PATH: /data/cuda}
    volumes:
      - {type: volume, source: data, target: /data}
    deploy:
      replicas: 2
      resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}
  modern: {image: "${IMAGE}", gpus: all, ports: ["8080:80"], networks: {back: {aliases: [api]}}}
  database: {image: "${IMAGE}"}
volumes: {data: }
networks: {back: }
"""
BASE = "services: {base: {user: '1234', env_file: base.env}}"


@pytest.mark.parametrize("package", ["docker-compose=2", "docker-compose"])
def test_an_override_for_a_real_project(wc, compose, image, package):
    script = f"{COUNT_RUNS}; echo $CUDA_CACHE_MAXSIZE $TOKEN $KEY".replace("$", "$$")
    original = PROJECT.replace("SCRIPT", json.dumps(script))
    files = {"compose.yaml": original, "shared/base.yaml": BASE, "Dockerfile": f"FROM {image}"}
    files["shared/base.env"] = "export KEY='secret-in-env-file'\nCUDA_CACHE_MAXSIZE=5000000000 # x"
    files[".env"] = f"IMAGE={image}\nTOKEN=secret-in-dotenv\n"
    images.write_files(".", files)
    compose.program = deploying.compose_program(package)
    before = compose.config()

    warm_up = shell('echo >>"$TRITON_CACHE_DIR/runs"; test "$PASSWORD"')
    override = wc("generate", "compose", "--from", "compose.yaml", "--warm-up", warm_up).stdout
    assert Path("compose.yaml").read_text() == original
    assert "secret" not in override and image not in override
    Path("override.yaml").write_text(override)
    compose.files.append("override.yaml")
    after = compose.config()

    assert after["database"] == before["database"]
    for name in ("built", "reserved", "modern"):
        assert before[name].get("environment", {}).items() < after[name]["environment"].items()
        assert after[f"{name}-warm-up"]["environment"] == after[name]["environment"]
        assert not {"ports", "labels", "container_name"} & set(after[f"{name}-warm-up"])
    assert f"{ROOT}/cuda" not in [mount["target"] for mount in after["reserved"]["volumes"]]
    assert after["reserved-warm-up"]["deploy"]["resources"]["reservations"]["devices"] == [GPU]
    assert "replicas" not in after["reserved-warm-up"]["deploy"]
    assert after["modern-warm-up"]["gpus"] and after["modern-warm-up"]["networks"] == {"back": None}
    if package == "docker-compose":
        return  # Running it once is enough.

    compose.without_gpu("built", "built-warm-up")
    try:
        for runs in (["1", "2", "1"], ["2", "4", "2"]):
            compose("up", "-d", "built")
            assert compose.output("built-warm-up") == ""
            words = compose.output("built").split()
            assert words == [*runs, "5000000000", "secret-in-dotenv", "secret-in-env-file"]
            compose("down")
    finally:
        images.docker("rmi", "-f", f"{compose.project}-built", check=False)


def test_variables_and_env_files_are_read_as_compose_reads_them(compose):
    forms = ["$A", "${A}x", "${E:-d}", "${E-d}", "${U-d}", "${U:-${A:-${E}}-}", "${A:+y}", "${E+y}"]
    forms += ["${E:+y}", "$$A", "${A:?m}", "a}b", "${U:-a b}", "${Q}"]
    lines = ["a=1 # c", "b=1#c", "c='$A # \\'x'", 'd="1\\t\\"2\\$" # c', "export e = 1 ", "f: 1"]
    lines += ["g=", 'h="two\nlines"', "# i=1", "", "j.k=é$$"]
    service = {
        "image": "x",
        "env_file": "e.env",
        "labels": dict(zip("abcdefghijklmn", forms, strict=True)),
    }
    files = {".env": 'A=1\nE=\nQ="${A} 2"', "e.env": "\ufeff" + "\r\n".join(lines)}
    images.write_files(".", files | {"compose.yaml": yaml.dump({"services": {"s": service}})})

    theirs = json.loads(compose("config", "--format=json").replace("$$", "$"))["services"]["s"]
    project = ProjectFiles("compose.yaml")
    ours = project.service("s")
    labels = {key: interpolate(form, ours.variables) for key, form in service["labels"].items()}
    assert labels == theirs["labels"]
    assert project.container_of(ours)[0].env == theirs["environment"]
