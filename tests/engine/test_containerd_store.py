"""What differs where the engine keeps its images in containerd."""

import os

import pytest

from tests.support import oci
from tests.support.caches import RUN, WARM, read, write
from tests.support.images import docker, has_containerd_store
from tests.support.registry import Registry
from warmcontainer.errors import EngineError
from warmcontainer.prepare.setup import Setup
from warmcontainer.transfer import load_image
from warmcontainer.transfer.layer_writer import Layer

PER_BUILD, TRITON = "FLASHINFER_WORKSPACE_BASE", "TRITON_CACHE_DIR"
pytestmark = pytest.mark.docker_cli


@pytest.fixture
def layers():
    if not has_containerd_store() or os.uname().machine != "x86_64":
        pytest.skip("needs an amd64 engine with the containerd image store")
    return {name: oci.layer_with({"arch": name}) for name in ("amd64", "386")}


def test_a_rebuild_that_changes_nothing_stays_warm(wc, layers, new_tag):
    image = oci.load(new_tag(), layers)
    before = docker("images", "-q", image)
    wc(*RUN, image, *write(PER_BUILD))
    assert docker("images", "-q", oci.load(image, layers, note="built again")) != before
    assert wc(*RUN, image, *read(PER_BUILD)).stdout == "compiled\n"


def test_each_platform_has_its_own_build_and_bake(wc, layers, new_tag):
    image, other = oci.load(new_tag(), layers), "--platform=linux/386"
    wc(*RUN, image, *write(PER_BUILD))
    assert wc(*RUN, "--platform=linux/amd64", image, *read(PER_BUILD)).stdout == "compiled\n"
    assert wc(*RUN, other, image, *read(PER_BUILD)).stdout == "missing\n"
    by_default = {"DOCKER_DEFAULT_PLATFORM": "linux/386"}
    assert wc(*RUN, image, *read(PER_BUILD), env=by_default).stdout == "missing\n"
    wc(*WARM, other, image, *write(TRITON))
    wc("bake", "--from-store", other, image, "--tag", baked := new_tag())
    assert docker(*RUN, other, baked, "cat", "/arch") == "386"
    assert docker(*RUN, other, baked, *read(TRITON)) == "compiled"


@pytest.mark.parametrize(("absent", "present"), [("386", "amd64"), ("amd64", "386")])
def test_one_platform_of_several_can_be_baked(wc, layers, new_tag, absent, present):
    image = oci.load(new_tag(), layers, [absent])
    wc(*WARM, image, *write(TRITON))
    wc("bake", "--from-store", image, "--tag", baked := new_tag())
    assert docker(*RUN, baked, "cat", "/arch") == present


def test_pushed_layers_are_compressed(wc, image, new_tag, tmp_path):
    wc(*WARM, image, "sh", "-c", f"head -c 20000000 /dev/zero > ${TRITON}/large")
    with Registry(tmp_path / "registry") as registry:
        wc("cache", "push", image, registry.repository)
        wc("bake", "--from-store", image, "--tag", baked := new_tag("1", registry.repository))
        docker("push", baked)
    sizes = [path.stat().st_size for path in (tmp_path / "registry").rglob("data")]
    assert sizes and max(sizes) < 5_000_000


def test_an_image_that_cannot_be_unpacked_is_an_error_and_takes_no_name(layers, image, tmp_path):
    (tmp_path / "layer").write_bytes(layers["386"])
    layer = Layer(str(tmp_path / "layer"), f"sha256:{os.urandom(32).hex()}", len(layers["386"]), 0)
    before = docker("images", "-q", image)
    with pytest.raises(EngineError, match="Error unpacking image"):
        load_image.load_new(Setup.load().open(), image, [layer], {})
    assert docker("images", "-q", image) == before


@pytest.fixture
def incomplete(layers, new_tag, tmp_path):
    """Pull an image again while a container holds its unpacked layers, which are then left out."""
    holders = []

    def pull_again(image):
        docker("tag", image, tag := new_tag(os.urandom(4).hex(), registry.repository))
        docker("push", tag)
        holders.append(docker("create", tag, "true"))
        image_id = docker("inspect", "-f", "{{.Id}}", tag)
        docker("rmi", "-f", image, tag)
        docker("rmi", "-f", image_id, check=False)
        docker("pull", tag)
        if docker("inspect", "-f", "{{.Architecture}}", tag):
            pytest.skip("this engine describes such images")
        return tag

    with Registry(tmp_path / "registry") as registry:
        yield pull_again
    docker("rm", "-fv", *holders)


@pytest.mark.parametrize("command", [[], ['ENTRYPOINT ["sh", "-c"]', 'CMD ["true"]']])
@pytest.mark.may_skip
def test_an_image_with_no_blobs_is_read_like_a_whole_one(make_image, incomplete, command):
    changes = ["ENV A=1", "USER app", "WORKDIR /tmp", "LABEL a=b", "VOLUME /data", *command]
    image = make_image(*changes, "HEALTHCHECK CMD true", files={"own": os.urandom(8)})
    whole, tag = Setup.load().engine.image(image), incomplete(image)
    for platform in ("", "linux/amd64"):
        found = Setup.load().engine.image(tag, platform)
        of_layers = {name: getattr(whole, name) for name in ("build", "content", "size_bytes")}
        assert found._replace(tags=whole.tags, **of_layers) == whole
    assert Setup.load().engine.image(tag, "linux/386") is None
    assert len(docker("ps", "-aq", f"--filter=ancestor={tag}").split()) == 1  # The fixture's.


@pytest.mark.may_skip
def test_builds_with_no_blobs_share_no_cache(wc, make_image, incomplete):
    first, second = (incomplete(make_image(files={"own": os.urandom(8)})) for _ in range(2))
    name = "--warm-name=app"
    wc(*RUN, name, first, *write(PER_BUILD))
    assert wc(*RUN, name, first, *read(PER_BUILD)).stdout == "compiled\n"
    assert wc(*RUN, name, second, *read(PER_BUILD)).stdout == "missing\n"
