"""Push and pull through the engine, so that the user's logins, mirrors and proxies apply."""

import contextlib
import math
import queue
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import docker
import docker.errors

from warmcontainer.engine import sdk
from warmcontainer.engine.client import Engine
from warmcontainer.errors import WarmcontainerError
from warmcontainer.transfer.cache_image import join_reference

Event = dict[str, Any]

_REFUSED = re.compile(
    r"unauthorized|denied|authentication required|no basic auth|credentials|forbidden", re.I
)
_MISSING = re.compile(r"(manifest|name) unknown|not found|does not exist", re.I)


class Timeouts(NamedTuple):
    """How long to wait for a registry."""

    first_answer_s: float = 120
    silence_s: float = 600
    total_s: float = math.inf


class RegistryError(WarmcontainerError):
    """A registry is out of reach, or refused a request."""


class Missing(RegistryError):
    """The registry answered, and has no such image."""


def pull(engine: Engine, repository: str, version: str, timeouts: Timeouts) -> None:
    """Pull an image into the engine. `version` is a tag or a digest."""

    def start(api: docker.APIClient) -> Any:
        return api.pull(repository, version, stream=True, decode=True)

    for _ in _follow(engine, start, f"cannot pull from {repository}", timeouts):
        pass


def push(engine: Engine, repository: str, tag: str, timeouts: Timeouts) -> str:
    """Push an image. Return its reference, with the digest if the engine tells it."""

    def start(api: docker.APIClient) -> Any:
        return api.push(repository, tag, stream=True, decode=True)

    pinned = ""
    for event in _follow(engine, start, f"cannot push to {repository}", timeouts):
        if found := re.search(r"digest: (sha256:[0-9a-f]{64})", str(event.get("status"))):
            pinned = f"@{found[1]}"
    return join_reference(repository, tag) + pinned


def digest_of(engine: Engine, repository: str, tag: str) -> str:
    """Return a tag's digest, or nothing if the registry lacks it or the engine cannot ask."""
    with (
        contextlib.closing(sdk.connect(engine.endpoint)) as client,
        contextlib.suppress(*sdk.FAILURES),
    ):
        api: Any = client.api
        return str(api.inspect_distribution(f"{repository}:{tag}")["Descriptor"]["digest"])
    return ""


def _follow(
    engine: Engine,
    start: Callable[[docker.APIClient], Iterable[Event]],
    failure: str,
    timeouts: Timeouts,
) -> Iterator[Event]:
    """Yield the events of a pull or push, and raise on an error or a timeout.

    The SDK waits for ever on a pull, and on a credential helper, so it gets its own thread.
    """
    events: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
    given_up = threading.Event()

    def listen() -> None:
        try:
            with contextlib.closing(sdk.connect(engine.endpoint)) as client:
                for event in start(client.api):
                    if given_up.is_set():
                        break
                    events.put(event)
            events.put(None)
        except Exception as error:
            events.put(error)

    threading.Thread(target=listen, daemon=True).start()
    started, wait_s = time.monotonic(), timeouts.first_answer_s
    try:
        while (event := events.get(timeout=wait_s)) is not None:
            if isinstance(event, Exception):
                raise _explain(failure, event) from event
            if problem := sdk.problem_in(event):
                raise _judge(failure, problem)
            if time.monotonic() - started > timeouts.total_s:
                raise _judge(failure, f"it took more than {timeouts.total_s:.0f} s")
            wait_s = timeouts.silence_s
            yield event
    except queue.Empty:
        raise _judge(failure, f"no answer within {wait_s:.0f} s") from None
    finally:
        given_up.set()


def _explain(failure: str, error: Exception) -> Exception:
    """Return an error of the SDK in the user's terms."""
    if refusal := sdk.refusal_in(error):
        return _judge(failure, refusal)
    if isinstance(error, docker.errors.DockerException):
        return RegistryError(
            f"{failure}: {error}", fix="check the logins and helpers in Docker's config.json"
        )
    return sdk.explain(error) if sdk.is_failure(error) else error


def _judge(failure: str, problem: str) -> RegistryError:
    """Return the error for a registry's refusal, by its words.

    Engines do not pass on its status.
    """
    text = f"{failure}: {problem.strip()}"
    if _REFUSED.search(problem):
        return RegistryError(text, fix="check the repository's name, and `docker login` to it")
    if _MISSING.search(problem):
        return Missing(text, fix="check the repository's name, and create it if need be")
    return RegistryError(text, fix="check the registry's address, and that the engine can reach it")
