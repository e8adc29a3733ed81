"""The Docker SDK's client, for the engine that the user's CLI would use."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any, cast

import docker
import docker.errors
import requests
import urllib3

from warmcontainer.engine.client import Engine
from warmcontainer.engine.connection import HttpRequest, Reply
from warmcontainer.engine.endpoint import Endpoint, unreachable
from warmcontainer.errors import EngineError

# Copying a large image's files can keep an engine silent for minutes.
TIMEOUT_S = 600
FAILURES = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)
# Podman has the first two wordings, and containerd the others. Neither gives a code.
_LAYER_RACE = re.compile(
    r"layer not known|unknown layer|parent snapshot \S+ does not exist|missing parent"
)


def connect(endpoint: Endpoint) -> docker.DockerClient:
    """Return an SDK client for the endpoint."""
    if endpoint.socket_path:
        # Fails quickly and precisely, where the SDK would wait and then wrap the cause.
        version = Engine(endpoint).version()
        return docker.DockerClient(endpoint.url, version.get("ApiVersion"), TIMEOUT_S)
    is_ssh = endpoint.url.startswith("ssh://")
    if is_ssh and not importlib.util.find_spec("paramiko"):
        raise EngineError(
            "this command needs the SDK's SSH support to reach the engine",
            fix="install warmcontainer with its `ssh` extra",
        )
    try:
        if is_ssh:
            return docker.DockerClient(endpoint.url, timeout=TIMEOUT_S, use_ssh_client=True)
        return docker.from_env(timeout=TIMEOUT_S, environment=dict(os.environ))
    except docker.errors.DockerException as error:
        raise unreachable(endpoint, error) from error


def refusal_in(error: BaseException) -> str:
    """Return the engine's words, if `error` is its refusal of a request."""
    if isinstance(error, docker.errors.APIError):
        return str(error.explanation or error)
    # Podman may answer with a progress event, on which the SDK fails as it looks for "message".
    response = getattr(error.__context__, "response", None)
    if isinstance(error, KeyError) and isinstance(response, requests.Response):
        return problem_in(response.json()) or response.text
    return ""


def problem_in(event: Mapping[str, Any]) -> str:
    """Return what went wrong, by one event of a pull, push or load."""
    return str(event.get("error") or event.get("errorDetail", {}).get("message") or "")


def is_layer_race(problem: str) -> bool:
    """Return whether an image's removal took a layer that this pull or load was building on."""
    return bool(_LAYER_RACE.search(problem))


def is_failure(error: BaseException) -> bool:
    """Return whether the error comes from the SDK or the engine, and is no fault of ours."""
    return isinstance(error, FAILURES) or bool(refusal_in(error))


def explain(error: BaseException) -> EngineError:
    """Return an error that `is_failure` accepts, in the user's terms."""
    if refusal := refusal_in(error):
        return EngineError(
            f"the container engine refused: {refusal}",
            fix="correct what it names, or see the engine's log",
        )
    return EngineError(
        f"lost the container engine: {error}", fix="check that it is running, then try again"
    )


class SdkEngine(Engine):
    """The small client's interface, over an SDK client's connection."""

    def __init__(self, client: docker.DockerClient, cli: tuple[str, ...] = ()) -> None:
        path = getattr(getattr(client.api, "_custom_adapter", None), "socket_path", None)
        super().__init__(Endpoint(f"unix://{path}" if path else client.api.base_url, cli))
        self.client = client

    def _send(self, stack: contextlib.ExitStack, request: HttpRequest) -> Reply:
        if self.endpoint.socket_path:
            return super()._send(stack, request)
        method, target, content_type, data, timeout_s = request
        response = self.client.api.request(
            method,
            self.client.api.base_url + target,
            data=data,
            headers={"Content-Type": content_type, "Accept-Encoding": "identity"},
            timeout=timeout_s,
            stream=True,
        )
        stack.callback(response.close)
        headers = {name.lower(): value for name, value in response.headers.items()}
        return Reply(response.status_code, headers, cast(IO[bytes], response.raw))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Raise the SDK's failures as EngineError."""
    try:
        yield
    except Exception as error:
        if not is_failure(error):
            raise
        raise explain(error) from error
