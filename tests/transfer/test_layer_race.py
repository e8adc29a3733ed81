"""An engine fails a pull or a load if another image with the same layer is removed meanwhile."""

from types import SimpleNamespace

import docker as docker_sdk
import pytest

from tests.support.images import docker
from warmcontainer.errors import EngineError
from warmcontainer.prepare.setup import Setup
from warmcontainer.transfer import load_image, registry
from warmcontainer.transfer.image_layers import empty_layer

OF_CONTAINERD = (
    'failed to prepare extraction snapshot "extract-6314-BZUB sha256:b3c4": '
    "NotFound: parent snapshot sha256:9419 does not exist: not found"
)


@pytest.mark.parametrize(
    "problem",
    [
        'adding layer with blob "sha256:6a87": layer not known',
        'parent layer "9419": unknown layer: Stat /overlay/9419/diff: no such file or directory',
        'failed to create snapshot: missing parent "moby/4/sha256:2869" bucket: not found',
        OF_CONTAINERD,
    ],
)
def test_the_pull_is_tried_again(monkeypatch, problem):
    replies = [[{"error": problem}], [{"status": "done"}]]
    client = SimpleNamespace(api=SimpleNamespace(pull=lambda *_, **__: replies.pop(0)), close=list)
    monkeypatch.setattr(registry.sdk, "connect", lambda _: client)
    engine = SimpleNamespace(endpoint=None)
    registry.pull(engine, "team/caches", "1", registry.Timeouts(pauses_s=(0,)))
    assert replies == []


@pytest.fixture
def lose_races(monkeypatch):
    """Let the engine do each load, and end the first few with what containerd says of the race."""
    real_load, endings = docker_sdk.APIClient.load_image, []

    def load(*words, **options):
        yield from real_load(*words, **options)
        if endings:
            yield endings.pop()

    monkeypatch.setattr(docker_sdk.APIClient, "load_image", load)
    lost = {"stream": f"Error unpacking image x: {OF_CONTAINERD}"}
    return lambda times: endings.extend([lost] * times)


def test_the_load_of_a_cache_image_is_tried_again(lose_races, new_tag, tmp_path):
    lose_races(2)
    layers = [empty_layer(str(tmp_path))]
    load_image.load_new(Setup.load().open(), tag := new_tag(), layers, {"made": "here"})
    assert docker("inspect", "-f", "{{.Config.Labels.made}}", tag) == "here"


def test_the_load_of_a_baked_image_is_tried_again(lose_races, image, new_tag, tmp_path):
    lose_races(2)
    setup, layer = Setup.load().open(), empty_layer(str(tmp_path))
    load_image.load_on_top(setup, tag := new_tag(), setup.engine.image(image), layer, dict)
    assert docker("run", "--rm", "--network=none", tag, "echo", "whole") == "whole"


def test_a_load_that_always_loses_is_an_error(lose_races, new_tag, tmp_path):
    lose_races(99)
    with pytest.raises(EngineError, match="parent snapshot"):
        load_image.load_new(Setup.load().open(), tag := new_tag(), [empty_layer(str(tmp_path))], {})
    assert docker("images", "-q", tag) == ""
