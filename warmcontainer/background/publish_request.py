"""Start the publisher of `run --warm-push`."""

import json
import os
import time
from typing import Any, TypedDict

from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import SetupMessage
from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter

_LABEL = "io.warmcontainer.publish"
_CLOCK_SLACK_S = 0.02  # File times lag the clock by a tick.


class PublishRequest(TypedDict):
    """What the publisher is told."""

    setup: SetupMessage
    cache: str
    parts: list[dict[str, Any]]
    image: str
    started: float
    """Entries that are newer than this are the container's."""
    label: str
    """By which the publisher finds the container."""


def start_publisher(planned: Planned, say: Reporter) -> list[str]:
    """Start the publisher if the user asked for one. Return the flags that label the container."""
    settings = planned.setup.settings
    if not settings.push:
        return []
    if not planned.storage.is_on_host:
        say.warn("nothing is pushed, because a remote engine's volumes are out of reach")
        return []
    if not settings.include_private:
        say("the caches of your own program stay on this host; --warm-include-private sends them")
    request = PublishRequest(
        setup=planned.setup.to_message(
            "name", "push", "push_after", "ready", "include_private", "sign", "signed_by"
        ),
        cache=planned.plan.name,
        parts=[part.to_json() for part in planned.plan.mounts.values()],
        image=planned.facts.container.image,
        started=time.time() - _CLOCK_SLACK_S,
        label=f"{_LABEL}={os.urandom(8).hex()}",
    )
    message = json.dumps(request).encode()
    os.close(processes.start_background("warmcontainer.background.publisher", message))
    return [f"--label={request['label']}"]
