import pytest

from tests.support.caches import RUN
from warmcontainer.engine.client import Engine
from warmcontainer.errors import BadRequest
from warmcontainer.prepare.setup import Setup


@pytest.fixture
def targets(monkeypatch):
    seen, send = [], Engine._send
    monkeypatch.setattr(Engine, "_send", lambda s, c, r: seen.append(r.target) or send(s, c, r))
    return seen


def test_paths_have_a_version_that_only_the_first_command_asks_for(wc, image, targets, store_path):
    engine = Setup.load().engine
    assert engine.image(image)
    assert targets == ["/_ping", f"/v{engine.api_version}/images/{image}/json?"]
    wc(*RUN, image, "true")
    targets.clear()
    assert Setup.load().engine.image(image)
    assert targets == [f"/v{engine.api_version}/images/{image}/json?"]


@pytest.mark.docker_cli
@pytest.mark.parametrize("version", ["1.1", "9.99"])
def test_a_version_that_the_engine_refuses_is_replaced(wc, image, store_path, version):
    wc(*RUN, image, "true")
    setup = Setup.load()
    key = f"api-{setup.engine.endpoint.url}"
    setup.store.remember(key, [setup.store.recall(key)[0], version])
    assert Setup.load().engine.image(image)


@pytest.mark.docker_cli
@pytest.mark.engine
def test_a_bad_request_keeps_the_version_and_is_sent_once(targets):
    engine = Setup.load().engine
    newest = engine.version()["ApiVersion"]
    older = f"1.{int(newest.partition('.')[2]) - 1}"
    engine._api.learn(older, is_only_choice=True)
    targets.clear()
    with pytest.raises(BadRequest, match="no-such-filter"):
        engine.call("GET", "/containers/json", {"filters": '{"no-such-filter": ["a"]}'})
    paths = [target.partition("?")[0] for target in targets]
    assert paths == [f"/v{older}/containers/json", f"/v{older}/_ping"]
    assert engine.api_version == older
