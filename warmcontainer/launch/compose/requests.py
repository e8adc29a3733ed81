"""Choose which of Compose's requests concern us. All others pass, and load no further code."""

import functools
import json
import os
import re
import threading
from typing import TYPE_CHECKING

from warmcontainer.engine.client import Engine
from warmcontainer.engine.proxy import Answer, Request
from warmcontainer.launch.compose import former_containers
from warmcontainer.launch.compose.project import Project
from warmcontainer.text.reporter import Reporter

if TYPE_CHECKING:
    from warmcontainer.launch.compose.containers import Containers


class Requests:
    """The proxy's handler for one Compose command."""

    def __init__(self, project: Project, say: Reporter) -> None:
        self._project, self._say, self._engine = project, say, Engine(project.line.engine)
        self._one_at_a_time = threading.Lock()
        self._check_project = functools.cache(self._check)

    def handle(self, request: Request) -> Answer | None:
        if request.creates_container:
            return self._create(request)
        if started := re.fullmatch("/containers/([^/]+)/start", request.path):
            with self._one_at_a_time:
                self._containers.starting(started[1], self._say)
        elif request.path == "/containers/json":
            # Compose lists a project's containers before it changes any.
            for label in json.loads(request.parameter("filters") or "{}").get("label", ()):
                if label.startswith("com.docker.compose.project="):
                    self._check_project(label)
        return None

    def _check(self, project_label: str) -> None:
        rows = self._engine.containers(project_label, stopped_too=True)
        former_containers.refuse_to_recreate(self._project, rows)

    def _create(self, request: Request) -> Answer:
        """Send the request on, with our additions."""
        from warmcontainer.planner.create_request import CreateRequest

        asked = CreateRequest(request.json(), request.parameter("platform"))
        # On a terminal, Compose's display would paint over our lines. It shows a create's warnings.
        is_painted = os.isatty(2) and asked.labels.get("com.docker.compose.oneoff") != "True"
        shown: list[str] = []
        with self._one_at_a_time:
            say = Reporter(shown.append) if is_painted else self._say
            changed = self._containers.creating(asked, say)
        answer = request.send(changed.body)
        if shown and "Id" in answer.body:
            text = f"warmcontainer: {'; '.join(shown)}"
            answer.body["Warnings"] = [*(answer.body.get("Warnings") or ()), text]
        return answer

    @functools.cached_property
    def _containers(self) -> "Containers":
        from warmcontainer.launch.compose.containers import Containers

        return Containers(self._project, self._engine)
