"""Every consumer renders the one plan, and names what it leaves out."""

import itertools
import json
import logging
import re
import shlex

import pytest

import warmcontainer
from tests.support import images
from tests.support.caches import WARM, write
from warmcontainer.planner import kinds

SITE = "/usr/lib/python3/site-packages"
SELECTED = [
    kind
    for kind in kinds.select()
    if kind.variable and not kind.opt_in and kind.safety.value != "unchecked"
]


@pytest.fixture
def image(make_image):
    packages = ("torch-2.9.0", "tensorflow-2.18.1")
    return make_image(files={f"{SITE}/{name}.dist-info/METADATA": "" for name in packages})


def assert_all_accounted_for(output, said):
    left_out = {
        n for names in re.findall(r"left out ([\w, -]+): ", said) for n in names.split(", ")
    }
    kept = {kind.name for kind in SELECTED if re.search(rf"\b{kind.variable}\b", output)}
    assert kept
    # A packaged kind that is off is named only on a sign that the workload uses it.
    checked = {kind.name for kind in SELECTED if kind.safety is kinds.Safety.CHECKED}
    assert checked <= kept | left_out
    assert not kept & left_out


def test_make_plan_has_one_caller():
    sources = (images.REPO / "warmcontainer").rglob("*.py")
    callers = [
        path.name for path in sources if re.search(r"(?<!def )make_plan\(", path.read_text())
    ]
    assert callers == ["planned.py"]


@pytest.mark.parametrize("what", ["compose", "dockerfile", "k8s"])
def test_generators(wc, image, what):
    done = wc("generate", what, image)
    assert_all_accounted_for(done.stdout, done.stderr)
    assert "only for an image named by digest" in done.stderr


@pytest.mark.parametrize("command", ["warm", "verify", "run"])
def test_commands_that_start_the_workload(wc, image, command):
    wc("doctor", image, "--arch=H100")
    done = wc(command, "--rm", "--network=none", "-v", f"/tmp:{SITE}", image, "env")
    assert_all_accounted_for(done.stdout + done.stderr.partition("PATH=")[2], done.stderr)
    assert "your mounts may hold an older TensorFlow" in done.stderr


def test_the_api(wc, image, caplog):
    wc("doctor", image, "--arch=H100")
    with caplog.at_level(logging.INFO, "warmcontainer"):
        plan = warmcontainer.plan(image, volumes=[f"/tmp:{SITE}"])
    assert_all_accounted_for(" ".join(plan.environment), caplog.text)


def test_the_api_obeys_the_engine_setting(image, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_ENGINE", "podman")
    monkeypatch.setattr("warmcontainer.system.processes.find_program", lambda name: None)
    with pytest.raises(warmcontainer.WarmcontainerError, match="Podman is not installed"):
        warmcontainer.plan(image)


def test_bake(wc, image, new_tag):
    for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        wc(*WARM, image, *write(variable))
    said = wc("bake", "--from-store", image, "--tag", baked := new_tag()).stderr
    assert_all_accounted_for(images.docker("inspect", "-f{{.Config.Env}}", baked), said)
    assert "left out inductor: it can crash on another CPU" in said


@pytest.mark.parametrize("options", [["--warm-up=true"], ["--warm-strict"], ["-u", "77"], []])
def test_the_dry_runs_line_is_the_real_one(wc, image, new_tag, tmp_path, store_path, options):
    images.docker("tag", image, unscanned := new_tag(repository=f"{image[:-2]}-tensorflow"))
    line = [*options, f"--cidfile={tmp_path}/id", "--network=none", unscanned, "true"]
    dry = wc("run", "--warm-dry-run", *line)
    assert not store_path.exists()
    assert_all_accounted_for(dry.stdout, dry.stderr)
    wc("run", *line)
    (real,) = json.loads(images.docker("inspect", (tmp_path / "id").read_text()))
    words = shlex.split(dry.stdout)
    said = {flag: {b for a, b in itertools.pairwise(words) if a == flag} for flag in ("-e", "-v")}
    assert said["-e"] == set(real["Config"]["Env"]) - {"PATH=/bin"}
    assert said["-v"] == set(real["HostConfig"]["Binds"])
    assert ("TF_XLA_FLAGS" in dry.stdout) == ("--warm-up=true" in options)
