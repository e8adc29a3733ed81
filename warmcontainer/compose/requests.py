"""Choose which of Compose's requests concern us. Until one does, no further code is loaded."""

import functools
import os
import re
import threading
from typing import TYPE_CHECKING
from urllib.parse import unquote

from warmcontainer.compose import former_containers
from warmcontainer.compose.project import Project
from warmcontainer.engine.proxy import Answer, Request
from warmcontainer.text.reporter import Reporter

if TYPE_CHECKING:
    from warmcontainer.compose.containers import Containers

_PROJECT_LABEL = re.compile(r'com\.docker\.compose\.project=[^"]+')


class Requests:
    """The proxy's handler for one Compose command."""

    def __init__(self, project: Project, say: Reporter) -> None:
        self._project, self._say, self._project_label = project, say, ""
        self._checking, self._planning = threading.Lock(), threading.Lock()
        self._check_project = functools.cache(former_containers.refuse_to_recreate)

    def handle(self, request: Request) -> Answer | None:
        if request.method in ("GET", "HEAD"):
            # Compose lists a project's containers and networks before it changes any.
            if found := _PROJECT_LABEL.search(unquote(request.query)):
                self._project_label = found[0]
            return None
        with self._checking:
            self._check_project(self._project, self._project_label)
        if started := re.fullmatch("/containers/([^/]+)/start", request.path):
            with self._planning:
                self._containers.starting(started[1], self._say)
        return self._create(request) if request.creates_container else None

    def _create(self, request: Request) -> Answer:
        """Send the request on, with our additions."""
        from warmcontainer.planner.create_request import CreateRequest

        asked = CreateRequest.as_sent(request.json(), request.query)
        # On a terminal, Compose's display would paint over our lines. It shows a create's warnings.
        is_painted = os.isatty(2) and asked.labels.get("com.docker.compose.oneoff") != "True"
        shown: list[str] = []
        with self._planning:
            say = Reporter(shown.append) if is_painted else self._say
            changed = self._containers.creating(asked, say)
        answer = request.send(changed.body)
        if shown and "Id" in answer.body:
            text = f"warmcontainer: {'; '.join(shown)}"
            answer.body["Warnings"] = [*(answer.body.get("Warnings") or ()), text]
        return answer

    @functools.cached_property
    def _containers(self) -> "Containers":
        from warmcontainer.compose.containers import Containers

        return Containers(self._project)
