"""A helper container is gone, and not just going, when a command has removed it."""

from tests.support.images import docker
from warmcontainer.engine import endpoint
from warmcontainer.engine.client import Engine


def test_a_container_that_is_removing_itself_is_waited_for(image):
    engine = Engine(endpoint.locate())
    slow_to_remove = "mkdir /many; cd /many; seq 20000 | xargs mkdir"
    container = docker("run", "-d", "--rm", "--network=none", image, "sh", "-c", slow_to_remove)
    engine.wait(container)
    engine.remove_container(container)
    assert engine.container(container) == {}
