"""`generate compose --from` on the forms that real files take."""

from pathlib import Path

import pytest
import yaml

from tests.support import generating, images

CUDA = "/var/cache/warmcontainer/cuda"


@pytest.fixture
def generate(tmp_path, monkeypatch, capfd):
    return generating.generator(tmp_path, monkeypatch, capfd)


@pytest.fixture
def override(generate):
    def run(text, *words, files=None, status=0):
        images.write_files(".", {"compose.yaml": text, **(files or {})})
        return generate("compose", "--from=compose.yaml", *words, status=status)

    return run


def one_service(lines):
    return f"services: {{app: {{image: app, gpus: all, {lines}}}}}"


def added(result):
    app = yaml.safe_load(result.stdout)["services"]["app"]
    targets = [
        mount.split(":", 1)[1].removesuffix(":nocopy")
        for mount in app.get("volumes", ())
        if isinstance(mount, str)
    ]
    return app.get("environment", {}), targets


@pytest.mark.parametrize(
    ("lines", "is_covered"),
    [
        ("runtime: nvidia", True),
        ("runtime: '${RUNTIME_THAT_IS_UNSET:-nvidia}'", True),
        ("gpus: [{count: 1}]", True),
        ("devices: ['/dev/nvidia0:/dev/nvidia0']", True),
        ("devices: [nvidia.com/gpu=all]", True),
        ("deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}", True),
        ("extends: first", True),
        ("extends: {service: first}, gpus: !reset null", False),
        ("deploy: {resources: {reservations: {devices: [{capabilities: [tpu]}]}}}", False),
        ("runtime: runc, devices: [/dev/fuse]", False),
    ],
)
def test_services_that_use_a_gpu_are_covered(override, lines, is_covered):
    text = f"services: {{first: {{image: a, gpus: all}}, app: {{image: b, {lines}}}}}"
    assert ("app" in yaml.safe_load(override(text).stdout)["services"]) == is_covered
    named = yaml.safe_load(override(text, "--service=app").stdout)["services"]
    assert "app" in named and "first" not in named


@pytest.mark.parametrize(
    ("lines", "target"),
    [
        ("environment: {CUDA_CACHE_PATH: /own}", "/own"),
        ("environment: [CUDA_CACHE_PATH=own], working_dir: /app", "/app/own"),
        ("environment: [CUDA_CACHE_PATH=/a$$b]", "/a$$b"),
        ("environment: ['CUDA_CACHE_PATH=${PRIVATE}/c']", "${PRIVATE}/c"),
        ("env_file: a.env", "/from file"),
        ("env_file: [{path: a.env}, {path: gone, required: false}]", "/from file"),
        ("env_file: a.env, environment: [CUDA_CACHE_PATH=/own]", "/own"),
        ("env_file: a.env, volumes: ['./x:/from file']", None),
        ("env_file: a.env, volumes: ['${UNSET_HERE}:/from file']", None),
        ("env_file: a.env, volumes: [{type: bind, source: x, target: /from file}]", None),
        ("volumes: ['./x:/root/.nv/ComputeCache']", None),
    ],
)
def test_the_users_own_path_wins(override, monkeypatch, lines, target):
    monkeypatch.setenv("PRIVATE", "/hunter2")
    files = {"a.env": 'CUDA_CACHE_PATH="/from file"'}
    result = override(one_service(lines), "--framework=mxnet", files=files)
    assert added(result) == ({"CUDA_CACHE_MAXSIZE": "4294967296"}, [target] if target else [])
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize("lines", ["environment: [CUDA_CACHE_PATH]", "env_file: b.env"])
def test_a_path_that_only_the_environment_knows_is_left_alone(override, monkeypatch, lines):
    monkeypatch.setenv("CUDA_CACHE_PATH", "/hunter2")
    result = override(one_service(lines), files={"b.env": "CUDA_CACHE_PATH=$CUDA_CACHE_PATH"})
    assert "CUDA_CACHE_PATH" not in added(result)[0] and CUDA not in added(result)[1]
    assert "hunter2" not in result.stdout + result.stderr


def test_flags_of_the_user_are_never_written_out(override):
    text = one_service("environment: [TF_XLA_FLAGS=--mine]").replace(
        "app,", f"a@sha256:{'a' * 64},"
    )
    assert "XLA_FLAGS" not in override(text, "--framework=tensorflow").stdout


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        ("environment: {CUDA_CACHE_MAXSIZE: 4G}", "not a plain number"),
        ("environment: {CUDA_CACHE_DISABLE: 1}", "turns the driver's cache off"),
        (f"volumes: ['x:{CUDA}:ro']", "is read-only"),
        ("environment: [CUDA_CACHE_PATH=/t/c], tmpfs: /t", "ends with the container"),
        ("environment: [CUDA_CACHE_PATH]", "gets its value from elsewhere"),
        ("env_file: gone.env", "gone.env is not here"),
    ],
)
def test_what_defeats_the_cache_is_said(override, lines, warning):
    assert warning in override(one_service(lines)).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_files_read_like_clean_ones(override, encoding):
    text = "# é\nservices:\n  app:\n    image: ${I}\n    gpus: all\n    env_file: a.env\n"
    files = {"a.env": "CUDA_CACHE_PATH=/日本\nB=1\n", ".env": "I=app\n"}
    clean = override(text, files=files)
    saved = {name: body.replace("\n", "\r\n").encode(encoding) for name, body in files.items()}
    assert "/日本" in added(clean)[1]
    assert override(text.replace("\n", "\r\n").encode(encoding), files=saved) == clean


@pytest.mark.parametrize("name", ["compose.yaml", "link", "a.env"])
def test_the_users_files_are_never_replaced(override, name):
    Path("link").symlink_to("compose.yaml")
    text = one_service("env_file: a.env")
    result = override(text, "-o", name, "--force", files={"a.env": "A=1"}, status=2)
    assert "never changed" in result.stderr
    assert (Path("compose.yaml").read_text(), Path("a.env").read_text()) == (text, "A=1")


@pytest.mark.parametrize(
    ("include", "name"),
    [
        ("sub/a.yaml", "sub/a.yaml"),
        ("sub/a.yaml", "sub/.env"),
        ("sub/a.yaml", "sub/b.yaml"),
        ("sub/a.yaml", "sub/base/c.yaml"),
        ("sub/a.yaml", "sub/base/c.env"),
        ("sub/a.yaml", "sub/labels"),
        ("'${FOLDER_THAT_IS_UNSET:-sub}/a.yaml'", "sub/a.yaml"),
        ("{path: [sub/a.yaml, d.yaml]}", "d.yaml"),
        ("{path: d.yaml, env_file: sub/.env}", "sub/.env"),
        ("{path: d.yaml, project_directory: sub/base}", "sub/base/c.env"),
        ("odd.yaml", "d.yaml"),
    ],
)
def test_included_files_are_never_replaced(override, include, name):
    files = {
        "sub/a.yaml": "include: ['${NEXT}']\nservices: {a: {image: a, label_file: labels}}",
        "sub/.env": "NEXT=b.yaml",
        "sub/labels": "a=b",
        "sub/b.yaml": "services: {b: {extends: {file: base/c.yaml, service: c}}}",
        "sub/base/c.yaml": "services: {c: {image: c, env_file: [{path: c.env}]}}",
        "sub/base/c.env": "A=1",
        "d.yaml": "services: {d: {image: d, env_file: [{path: c.env, required: false}]}}",
        "odd.yaml": "x-a: &a 1\nx-b: &a 2\ninclude: [d.yaml]",
    }
    text = f"include: [{include}]\n{one_service('')}"
    assert "-o another name" in override(text, "-o", name, "--force", files=files, status=2).stderr
    assert Path(name).read_text() == files[name]
    for _ in range(2):
        override(text, "-o", "out.yaml", "--force")


def test_a_generated_file_needs_nothing_more(generate, override):
    text = generate("compose", "app:1", "--framework=jax").stdout
    assert "nothing to add" in override(text, "--framework=jax", status=1).stderr


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
DOUBLING = "A0=x\n" + "".join(f"A{n + 1}=$A{n}$A{n}\n" for n in range(60))
BAD_PROJECTS = {
    "defines no services": ("",),
    "top level must be a mapping": ("- a",),
    "not valid YAML": ("services:\n\ta: 1",),
    "colour codes": ("\x1b[31mservices:\x1b[0m",),
    "'app' is given twice": ("services:\n  app: {}\n  app: {}",),
    "render it first": ("services: {{ services }}",),
    "asks for a GPU": ("services: {app: {image: a}}",),
    "neither `image` nor `build`": ("services: {app: {gpus: all}}",),
    "environment must be a mapping": (one_service("environment: A=1"),),
    "must be a single value": (one_service("environment: [{A: 1}]"),),
    "volumes must be a list": (one_service("volumes: a"),),
    "deploy must be a mapping": (one_service("deploy: []"),),
    "extends itself": (one_service("extends: app"),),
    "extended but not defined": (one_service("extends: gone"),),
    "cannot read ./gone.yaml": (one_service("extends: {file: gone.yaml, service: a}"),),
    "called app-warm-prepare": ("services: {app: {image: a, gpus: all}, app-warm-prepare: {}}",),
    ".env, line 2": (one_service(""), {".env": "A=1\nB='hunter2\n"}),
    "limit of 4 MiB": ("#" * (5 << 20),),
    "limit of 100 levels": ("[" * 200 + "]" * 200,),
    "limit of 500,000 values": (ALIASES,),
    "nest deeper than 100": (one_service(f"user: '{'${U:-' * 5000}'"),),
    "more than 1 MiB": (one_service(""), {".env": DOUBLING}),
}


@pytest.mark.parametrize("message", BAD_PROJECTS)
def test_a_bad_project_is_refused_with_its_cause(override, message):
    text, *files = BAD_PROJECTS[message]
    result = override(text, files=dict(*files), status=1)
    assert message in result.stderr and "hunter2" not in result.stderr


def test_an_unknown_service_or_framework_is_not_guessed(override):
    assert "did you mean 'app'" in override(one_service(""), "--service=ap", status=2).stderr
    assert "give --framework" in override(one_service(""), "--warm-up=auto", status=2).stderr
