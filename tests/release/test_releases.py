"""What each release stored still opens, and what it showed to programs is still there."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.release import scenario
from tests.release.scenario import BAKED, ENABLE, IMAGE, PROJECT, VARIABLES, start, start_plain
from tests.support import images
from tests.support.caches import listed
from tests.support.registry import Registry
from tests.support.stand_in import LIB

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
NO_JIT = "--env=CUDA_DISABLE_PTX_JIT=1"
TRAVELLING = VARIABLES[:3]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, gpu, monkeypatch):
    """The release's files, with its images in the engine and its trusted config in force."""
    folder = tmp_path / "stored"
    folder.mkdir()
    subprocess.run(
        ["tar", "-C", folder, "-xpf", release / scenario.archive_name(), "-o"], check=True
    )
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    with images.one_at_a_time("release"):
        PROJECT.mkdir(exist_ok=True)
        shutil.copy(folder / "warmcontainer.yaml", PROJECT)
        monkeypatch.chdir(PROJECT)
        images.docker("load", "-i", folder / "images.tar")
        yield folder
        images.docker("rmi", IMAGE, BAKED)
        shutil.rmtree(PROJECT)


def reading(variables):
    cats = " ".join(f"${name}/entry" for name in variables)
    return "/busybox", "sh", "-c", f"/workload {LIB} && /busybox cat {cats}"


def assert_whole(wc, variables):
    said = start(wc, IMAGE, *reading(variables), options=[NO_JIT, ENABLE])
    assert said.split() == ["loaded", *variables]


def test_names_arguments_flags_and_json_fields_remain(wc, release, stored, store_path):
    (stored / "store").rename(store_path)
    released = (release / "surface.txt").read_text().splitlines()
    assert len(released) > 200
    assert set(released) - set(scenario.surface(wc)) == set()


def test_the_store_opens_whole(wc, stored, store_path, gpu):
    (stored / "store").rename(store_path)
    assert listed(wc)["wc-release/app"]["runs"] == 1
    assert_whole(wc, VARIABLES)
    assert json.loads(wc("warm", "--all", "--json").stdout)["images"][0]["cached"] == 2
    assert gpu.modules() == []


def test_the_config_is_read_and_still_trusted(wc, stored):
    done = wc("config", "--image", IMAGE, "--json")
    values = {key: row["value"] for key, row in json.loads(done.stdout)["settings"].items()}
    assert (values["max_size"], values["jobs"], values["enable"]) == (7 << 30, 1, ["huggingface"])
    assert done.stderr == ""


def test_the_archive_imports_whole(wc, stored):
    wc("cache", "import", stored / "archive")
    assert_whole(wc, TRAVELLING)


def test_the_cache_images_pull_whole(wc, stored, tmp_path):
    with Registry(tmp_path / "registry") as registry:
        shutil.copytree(stored / "registry/data", tmp_path / "registry/data", dirs_exist_ok=True)
        wc("cache", "pull", IMAGE, registry.repository)
    assert_whole(wc, TRAVELLING)


def test_the_baked_image_is_warm_and_is_recognised(wc, stored):
    env = images.docker("inspect", "-f{{.Config.Env}}", BAKED)
    baked = [name for name in TRAVELLING if name in env]
    plain = start_plain("--network=none", NO_JIT, BAKED, *reading(baked))
    assert len(baked) >= 2 and plain.split() == ["loaded", *baked]
    assert start(wc, BAKED, *reading(baked), options=[NO_JIT]) == plain
    findings = json.loads(wc("doctor", BAKED, "--json").stdout)["findings"]
    assert "bake-fits" in [finding["code"] for finding in findings]
