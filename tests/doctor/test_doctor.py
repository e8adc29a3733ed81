"""`doctor` and the image scan on a real engine."""

import json
import os
from pathlib import Path

import pytest

from tests.support import images
from tests.support.cuda_files import NEW, OLD, library
from tests.support.cuda_fixtures import fixture
from warmcontainer.engine import endpoint, sdk
from warmcontainer.engine.client import Engine
from warmcontainer.engine.image_files import files_of
from warmcontainer.errors import EngineError
from warmcontainer.scan.image_scan import copy_out, scan_image
from warmcontainer.store import scan_summary
from warmcontainer.store.root import Store


@pytest.fixture(
    params=[Engine, lambda found: sdk.SdkEngine(sdk.connect(found))], ids=["light", "sdk"]
)
def engine(request):
    return request.param(endpoint.locate())


def image_id(tag):
    return images.docker("inspect", "-f", "{{.Id}}", tag)


def containers_of(tag):
    return images.docker("ps", "-aq", "--filter", f"ancestor={tag}")


def test_an_image_with_no_shell_and_no_command(wc, new_tag, tmp_path, store_path):
    files = {
        "opt/app": fixture("both"),
        "lib/big.so": library(NEW, filler=20 << 20),
        "lib/cut.so": library(OLD)[:200],
    }
    images.write_files(tmp_path / "root", files)
    os.link(tmp_path / "root/lib/big.so", tmp_path / "root/lib/same.so")
    image = images.import_folder(tmp_path / "root", new_tag(), "ENV CUDA_CACHE_DISABLE=1")
    report = json.loads(wc("doctor", image, "--arch", "sm_90", "--json").stdout)

    assert (report["verdict"], report["image_id"]) == ("jit", image_id(image))
    app, big = report["libraries"]
    assert (app["path"], app["modules"]) == ("/opt/app", {"native": 0, "jit": 1, "unusable": 1})
    assert big["modules"] == {"native": 1, "jit": 0, "unusable": 0}
    assert [file["path"] for file in report["unreadable"]] == ["/lib/cut.so"]
    assert {"cache-disabled", "could-not-read"} <= {f["code"] for f in report["findings"]}
    assert (containers_of(image), os.listdir(store_path / "scratch")) == ("", [])


def test_an_image_without_cuda(wc, image):
    assert wc("doctor", image, "--arch=T4").stdout.startswith(f"{image} on sm_75: no-cuda\n")


def test_the_images_command_chooses_the_libraries(wc, make_image):
    files = {"bin/serve": library(NEW), "demos/old": library(OLD)}
    report = json.loads(
        wc("doctor", make_image('CMD ["serve"]', files=files), "--arch=90", "--json").stdout
    )
    assert report["verdict"] == "native"
    assert [(found["path"], found["in_verdict"]) for found in report["libraries"]] == [
        ("/bin/serve", True),
        ("/demos/old", False),
    ]


def test_an_image_is_scanned_once_and_run_learns_its_frameworks(engine, make_image):
    files = {"site/tensorflow-2.18.1.dist-info/METADATA": "", "data/a.so": library(OLD)}
    image, store, progress = image_id(make_image("VOLUME /data", files=files)), Store.locate(), []
    first = scan_image(engine, store, image, progress.append)
    assert [found.path for found in first.libraries] == ["/data/a.so"]
    assert progress[-1] > len(files["data/a.so"])
    build, progress = engine.image(image).build, []
    assert scan_summary.recall(store, build) == ({"tensorflow": "2.18.1"}, "", "", False)
    assert (scan_image(engine, store, image, progress.append), progress) == (first, [])

    store.remember(f"inventory-{build}", {"version": 1, "libraries": "damaged"})
    assert scan_image(engine, store, image) == first


def test_libraries_are_copied_out_byte_for_byte(engine, make_image, tmp_path):
    files = {"/a/lib é&?.so": library(OLD), "/b/lib é&?.so": library(NEW, filler=1 << 20)}
    image = make_image(files=files)
    with files_of(engine, Store.locate(), image_id(image)) as image_files:
        copies = copy_out(image_files, list(files), str(tmp_path))
        assert {path: Path(copy).read_bytes() for path, copy in copies.items()} == files
        with pytest.raises(EngineError, match="could not send /missing"):
            copy_out(image_files, ["/missing"], str(tmp_path))
    assert containers_of(image) == ""


def test_a_missing_image_is_not_pulled(wc, new_tag):
    done = wc("doctor", new_tag(), "--arch=90", status=None)
    assert done.returncode != 0 and "docker pull" in done.stderr


@pytest.mark.engine
def test_the_host_check_finds_the_engine_and_creates_nothing(wc, store_path):
    report = json.loads(wc("doctor", "--json").stdout)
    assert report["engine"]["state"] == "ok"
    assert report["engine"]["version"] == images.docker("info", "-f", "{{.ServerVersion}}")
    assert report["store"]["usable"] and not store_path.exists()
    assert report["engine"]["version"] in wc("doctor").stdout
