"""Push and pull through the engine, so that the user's logins, mirrors and proxies apply."""

import contextlib
import math
import queue
import random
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
from warmcontainer.system import trace

Event = dict[str, Any]

# Engines pass on a registry's words, and seldom its status.
_LIMITED = re.compile(r"\b429 |too ?many ?requests|rate (limit|exceeded)", re.I)
_TRANSIENT = re.compile(
    r"\b50[0234] [A-Z]|(?i:unavailable|connection reset|broken pipe|handshake timeout)|\bEOF\b"
)
_TOO_LARGE = re.compile(r"\b413 |too large|quota|larger than allowed|exceed the configured", re.I)
_REFUSED = re.compile(
    r"unauthorized|denied|authentication required|no basic auth|credentials|forbidden", re.I
)
_MISSING = re.compile(r"(manifest|name) unknown|not found|does not exist", re.I)


class Timeouts(NamedTuple):
    """How long to wait for a registry."""

    first_answer_s: float = 120
    silence_s: float = 600
    total_s: float = math.inf
    pauses_s: tuple[float, ...] = (2, 4, 8, 16, 32)
    """Before each new try after a transient error. Up to as much again is added at random."""


class RegistryError(WarmcontainerError):
    """A registry is out of reach, or refused a request."""


class Missing(RegistryError):
    """The registry answered, and has no such image."""


class Denied(RegistryError):
    """We lack the right, or on Docker Hub, GHCR and Quay, the repository does not exist yet."""


class Transient(RegistryError):
    """The same request may well work later."""


class RateLimited(Transient):
    """The registry has asked for fewer requests."""


def pull(engine: Engine, repository: str, version: str, timeouts: Timeouts) -> None:
    """Pull an image into the engine. `version` is a tag or a digest."""

    def start(api: docker.APIClient) -> Any:
        return api.pull(repository, version, stream=True, decode=True)

    _follow(engine, start, f"cannot pull from {repository}", timeouts)


def push(engine: Engine, repository: str, tag: str, timeouts: Timeouts) -> str:
    """Push an image. Return its digest, if the engine tells it."""

    def start(api: docker.APIClient) -> Any:
        return api.push(repository, tag, stream=True, decode=True)

    digest = ""
    for event in _follow(engine, start, f"cannot push to {repository}", timeouts):
        if found := re.search(r"digest: (sha256:[0-9a-f]{64})", str(event.get("status"))):
            digest = found[1]
    return digest


def digest_of(engine: Engine, repository: str, tag: str, timeouts: Timeouts) -> str:
    """Ask Docker for a tag's digest in the registry. Raise `Missing` if there is no such tag."""

    def start(api: docker.APIClient) -> Any:
        return [api.inspect_distribution(f"{repository}:{tag}")]  # type: ignore[no-untyped-call]

    (answer,) = _follow(engine, start, f"cannot pull from {repository}", timeouts)
    return str(answer["Descriptor"]["digest"])


def _follow(
    engine: Engine,
    start: Callable[[docker.APIClient], Iterable[Event]],
    failure: str,
    timeouts: Timeouts,
) -> list[Event]:
    """Return the events of a request, which is tried again after a transient error."""
    for pause_s in timeouts.pauses_s:
        try:
            return list(_follow_once(engine, start, failure, timeouts))
        except Transient as error:
            trace.failure(error)
            time.sleep(pause_s * (1 + random.random()))
    return list(_follow_once(engine, start, failure, timeouts))


def _follow_once(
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
    """Return the error for a registry's refusal, by its words."""
    text = f"{failure}: {problem.strip()}"
    problem = re.sub(r"\S*/\S*", "", problem)  # A repository's name may hold any word.
    if _LIMITED.search(problem):
        return RateLimited(text, fix="try again later, or `docker login` for a higher limit")
    if _TRANSIENT.search(problem) or sdk.is_layer_race(problem):
        return Transient(text, fix="try again later")
    if _TOO_LARGE.search(problem):
        return RegistryError(text, fix="raise the registry's quota or size limit, or prune there")
    if _REFUSED.search(problem):
        return Denied(text, fix="check the repository's name, and `docker login` to it")
    if _MISSING.search(problem):
        return Missing(text, fix="check the repository's name, and create it if need be")
    return RegistryError(text, fix="check the registry's address, and that the engine can reach it")
