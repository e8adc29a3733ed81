"""What the three `generate` commands share: output, templates, quoting and refusals."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support import examples, generating, images
from tests.support.installing import install
from warmcontainer.errors import UsageError
from warmcontainer.text import quoting
from warmcontainer.workload import profiles

PINNED = f"app@sha256:{'a' * 64}"
JAX = ("app:1", "--framework=jax")


@pytest.fixture
def generate(tmp_path, monkeypatch, capfd):
    return generating.generator(tmp_path, monkeypatch, capfd)


def app_of(result):
    return yaml.safe_load(result.stdout)["services"]["app"]


def test_the_examples_are_what_the_templates_give():
    kept = {path.stem: path.read_bytes() for path in images.REPO.glob("compose/*.yaml")}
    fresh = {name: examples.generate(name) for name in examples.EXAMPLES}
    assert kept == fresh, "run `python -m tests.support.examples`"


@pytest.mark.parametrize("command", ["compose", "dockerfile", "k8s"])
def test_an_engine_is_needed_only_to_tell_the_framework(generate, store_path, command):
    assert "give --framework" in generate(command, "app:1", status=1).stderr
    for name in profiles.NAMES:
        result = generate(command, "app:1", "--framework", name)
        assert "CUDA_CACHE_PATH" in result.stdout and "not looked into" in result.stderr
        assert ("JAX_COMPILATION_CACHE_DIR" in result.stdout) == (name in ("jax", "cuda"))
    assert not store_path.exists()


def test_caches_for_one_image_are_kept_only_for_a_digest(generate):
    by_tag, first, second = (
        app_of(generate("compose", image, "--framework=pytorch"))
        for image in ("app:1", PINNED, PINNED.replace("aaaa", "bbbb"))
    )
    assert "VLLM_CACHE_ROOT" not in by_tag["environment"]
    assert "VLLM_CACHE_ROOT" in first["environment"]
    shared = [m for m in first["volumes"] if m in second["volumes"] and isinstance(m, str)]
    assert [mount.split(":")[1] for mount in shared] == ["/var/cache/warmcontainer/cuda"]
    assert "VLLM" not in generate("dockerfile", PINNED, "--framework=pytorch").stdout


def test_repositories_share_no_volume_unless_a_name_says_so(generate, monkeypatch):
    def volumes(image):
        return set(app_of(generate("compose", image, "--framework=jax"))["volumes"])

    assert not volumes("one:1") & volumes("two:1")
    monkeypatch.setenv("WARMCONTAINER_NAME", "shared")
    assert volumes("one:1") == volumes("two:2")


def test_the_settings_apply(generate, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_ENABLE", "mxnet-no-autotune,mxnet-models,onnx-tensorrt")
    monkeypatch.setenv("WARMCONTAINER_WARM_UP", "python warm.py")
    result = generate("compose", "app:1", "--framework=mxnet")
    assert {"MXNET_CUDNN_AUTOTUNE_DEFAULT", "MXNET_HOME"} < set(app_of(result)["environment"])
    assert "left out onnx-tensorrt: it is kept only for an image named by digest" in result.stderr
    assert "warm.py" in result.stdout
    assert "warm.py" not in generate("compose", *JAX, "--warm-up=").stdout


def test_a_file_is_replaced_only_when_asked(generate):
    Path("out").write_text("mine")
    Path("out").chmod(0o640)
    assert "--force" in generate("dockerfile", *JAX, "-o", "out", status=1).stderr
    generate("dockerfile", "Bad Name", "-o", "out", "--force", status=2)
    assert Path("out").read_text() == "mine"
    assert generate("dockerfile", *JAX, "-o", "out", "--force").stdout == ""
    assert Path("out").read_text() == generate("dockerfile", *JAX).stdout
    assert Path("out").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compose"], "exactly one of"),
        (["k8s", "app", "--from", "x"], "exactly one of"),
        (["compose", "--from", "-"], "give --from a path"),
        (["compose", "--from", "x", "--user", "1"], "--user does not go with --from"),
        (["compose", "app", "--framework", "keras"], "one of tensorflow, mxnet"),
        (["compose", *JAX, "--warm-up", "auto:keras"], "one of tensorflow, mxnet"),
        (["compose", *JAX, "--service", "my app"], "does not accept the name"),
        (["compose", *JAX, "--user", "$UID"], "is not a user"),
        (["compose", *JAX, "--command", "echo 'a"], "unclosed quote"),
        (["compose", *JAX, "--command", "echo \udcff"], "not valid UTF-8"),
        (["dockerfile", "app\nRUN id", "--framework=jax"], "is not the name of an image"),
        (["dockerfile", *JAX, "--tools-image", "a b"], "is not the name of an image"),
        (["dockerfile", *JAX, "--cache-image", "team/caches"], "no tag or digest"),
        (["k8s", *JAX, "--user", "app"], "is not a uid"),
        (["k8s", *JAX, "--user", "0", "--restricted"], "does not allow uid 0"),
        (["k8s", *JAX, "--daemonset", "--restricted"], "leave out --restricted"),
    ],
)
def test_bad_arguments_are_refused(generate, words, message):
    assert message in generate(*words, status=2).stderr


def test_any_template_can_be_replaced(generate):
    files = {"notes.j2": "# ours\n", "jax/warm_up.py": "print('mine')\n"}
    images.write_files("own", files | {"mxnet/Dockerfile.j2": "FROM {{ image }}\n"})
    text = generate("compose", *JAX, "--warm-up=auto", "--templates=own").stdout
    assert "# ours" in text and "print('mine')" in text and "jnp" not in text
    assert generate("dockerfile", "a", "--framework=mxnet", "--templates=own").stdout == "FROM a\n"
    assert "ENV" in generate("dockerfile", *JAX, "--templates=own").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n{% if %}", "own/Dockerfile.j2, line 2"),
        ("{{ imag }}", "'imag' is undefined"),
        ("{% include 'gone.j2' %}", "no template gone.j2"),
        ("{{ image.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_broken_template_is_named(generate, text, message):
    assert "is not a folder" in generate("k8s", *JAX, "--templates=own", status=1).stderr
    images.write_files("own", {"Dockerfile.j2": text})
    assert message in generate("dockerfile", *JAX, "--templates=own", status=1).stderr


@given(
    st.text(st.sampled_from("a1 \n\t#:$'\"\\-|é\x85\u2028😀"))
    | st.text().filter(lambda t: "\0" not in t)
)
def test_yaml_reads_back_any_text(text):
    block = quoting.yaml_text(text).replace("\n", "\n  ")
    document = f"a: {block}\nb: [{quoting.yaml_words([text, text])}]\n"
    assert yaml.safe_load(document) == {"a": text, "b": [text, text]}


def test_a_dockerfile_value_with_a_line_break_is_refused():
    with pytest.raises(UsageError, match="line break"):
        quoting.dockerfile_path("/a\nRUN id")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_finds_its_templates(source, tmp_path):
    install(source, tmp_path)

    def files(folder):
        return {p.relative_to(folder) for p in folder.rglob("*.*") if p.suffix != ".pyc"}

    installed = tmp_path / "site/warmcontainer/templates"
    assert source == "git" or files(installed) == files(images.REPO / "templates")
    with open(installed / "torch7/warm_up.lua", "a") as file:
        file.write("-- the installed copy\n")
    words = ["generate", "compose", "app:1", "--framework=torch7", "--warm-up=auto"]
    env = os.environ | {"PYTHONPATH": "site", "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    text = subprocess.check_output([sys.executable, "-m", "warmcontainer", *words], env=env)
    assert b"-- the installed copy" in text
