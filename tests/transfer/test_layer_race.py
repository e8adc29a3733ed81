"""Podman fails a pull if another image with the same layer is removed meanwhile."""

from types import SimpleNamespace

import pytest

from warmcontainer.transfer import registry


@pytest.mark.parametrize(
    "problem",
    [
        'adding layer with blob "sha256:6a87": layer not known',
        'parent layer "9419": unknown layer: Stat /overlay/9419/diff: no such file or directory',
    ],
)
def test_the_pull_is_tried_again(monkeypatch, problem):
    replies = [[{"error": problem}], [{"status": "done"}]]
    client = SimpleNamespace(api=SimpleNamespace(pull=lambda *_, **__: replies.pop(0)), close=list)
    monkeypatch.setattr(registry.sdk, "connect", lambda _: client)
    engine = SimpleNamespace(endpoint=None)
    registry.pull(engine, "team/caches", "1", registry.Timeouts(pauses_s=(0,)))
    assert replies == []
