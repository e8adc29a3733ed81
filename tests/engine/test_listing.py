"""A background process tells the user's container from its own by their order in the list."""

from tests.support.images import docker
from warmcontainer.engine import endpoint
from warmcontainer.engine.client import Engine


def test_the_newest_container_comes_first(image):
    made = [docker("create", "--network=none", image, "true") for _ in range(3)]
    listed = [row["Id"] for row in Engine(endpoint.locate()).containers(stopped_too=True)]
    docker("rm", *made)
    assert [container for container in listed if container in made] == made[::-1]
