"""Give caches, and a snapshot if one fits, to the containers that Compose creates."""

import contextlib
import functools
import json

from warmcontainer.compose.project import Project
from warmcontainer.config.warm_up_command import WarmUp
from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError, WorkloadFailed
from warmcontainer.planner.container import UserMount, clean_path, service_wants_gpu
from warmcontainer.planner.create_request import CreateRequest
from warmcontainer.planner.keys import digest
from warmcontainer.planner.records import Purpose
from warmcontainer.prepare import privacy
from warmcontainer.prepare.plan_container import plan_container
from warmcontainer.prepare.planned import Planned
from warmcontainer.prepare.setup import Setup
from warmcontainer.start.before_start import Ready, ready_to_start
from warmcontainer.start.fallback import Fallback
from warmcontainer.text.reporter import Reporter

SERVICE_LABEL = "com.docker.compose.service"
_ONE_OFF_LABEL = "com.docker.compose.oneoff"
_ADDED_LABEL = "io.warmcontainer.added"
"""Lists our mounts and variables, so that a later start can be planned without them."""


class Containers:
    """The containers of one command. Their caches are held until the process ends."""

    def __init__(self, project: Project) -> None:
        self._project, self._engine = project, Engine(project.line.engine)
        self._setup_for = functools.cache(self._load_setup)
        self._image = functools.cache(lambda name, platform, _: self._engine.image(name, platform))
        self._held = contextlib.ExitStack()
        self._ready_by_plan: dict[str, Ready] = {}
        self._said: set[str] = set()

    def creating(self, request: CreateRequest, say: Reporter) -> CreateRequest:
        """Return the request to send. Raises only with `strict`."""
        if not self._wants_caches(request):
            return request
        with Fallback(self._project.line.own, self._once(say)) as fallback:
            settings = fallback.settings = self._setup_for(request.image).settings
            say = self._once(say, f"{request.labels[SERVICE_LABEL]}: ", settings.quiet)
            planned = self._prepare(self.plan(request), say).planned
            changed = planned.applied_to(request)
            if settings.snapshot and request.labels.get(_ONE_OFF_LABEL) != "True":
                from warmcontainer.snapshot import service

                changed = service.restoring(request, planned, say) or changed
            added = {"format": 1, "plan": _key_of(planned), **changed.additions_to(request)}
            return changed.with_labels({_ADDED_LABEL: json.dumps(added)})
        return request

    def starting(self, container: str, say: Reporter) -> None:
        """Count a start. The caches of an earlier command's container are prepared first."""
        details = self._engine.container(container)
        request = CreateRequest.from_inspect(details) if details else CreateRequest({})
        say = self._once(say, f"{request.labels.get(SERVICE_LABEL)}: ")
        if added := json.loads(request.labels.get(_ADDED_LABEL, "{}")):
            with Fallback(self._project.line.own, say):
                ready = self._ready_by_plan.get(added["plan"])
                if ready is None:
                    ready = self._prepare(self.plan(request.without(added), details["Image"]), say)
                ready.do_tasks()
        elif self._wants_caches(request) and details["State"]["Status"] != "created":
            say("the container was made without caches; `up --force-recreate` replaces it")

    def plan(self, request: CreateRequest, image_id: str = "", *, scans: bool = False) -> Planned:
        """Plan a service's container from its request."""
        setup = self._setup_for(request.image)
        if not setup.engine.info(setup.store).local:
            fix = "use `warmcontainer generate compose`"
            raise EngineError("the engine is on another host", fix=fix)
        # Compose's label names the build, and so changes when `watch` rebuilds the image.
        build = request.labels.get("com.docker.compose.image") or object()
        image = self._image(image_id or request.image, request.platform, build)
        if image is None:
            raise EngineError(f"the engine has no image {request.image}", fix="pull or build it")
        container = request.container(image)
        service = self._project.service(request.labels[SERVICE_LABEL])
        copied = (UserMount(clean_path(path), name, True) for path, name in service.copied.items())
        mounts = (*container.mounts, *copied)
        container = container._replace(mounts=mounts, secrets=service.secrets)
        purpose = Purpose(outlives_build=service.is_watched)
        return plan_container(setup, container, image, purpose, scans=scans)

    def _wants_caches(self, request: CreateRequest) -> bool:
        """Return whether `--warm-service` names it, or without that flag, whether it has a GPU."""
        name, chosen = request.labels.get(SERVICE_LABEL), self._project.line.chosen_services
        return name in chosen if chosen else bool(name) and service_wants_gpu(request.container())

    def _load_setup(self, image: str) -> Setup:
        setup = Setup.load(image, self._project.line.own)
        return setup._replace(engine=Engine(self._engine.endpoint, setup.store)).open()

    def _prepare(self, planned: Planned, say: Reporter) -> Ready:
        """Prepare the caches, once for all the containers that have the same plan."""
        image_id, cache = planned.facts.image.id, planned.plan.name
        if (key := _key_of(planned)) not in self._ready_by_plan:
            earlier = (ready.planned for ready in self._ready_by_plan.values())
            is_helped = any((p.facts.image.id, p.plan.name) == (image_id, cache) for p in earlier)
            preparing = ready_to_start(
                planned, refuse_warm_up, say, detached=False, later=True, has_companion=is_helped
            )
            ready = self._held.enter_context(preparing)
            self._ready_by_plan |= dict.fromkeys([key, _key_of(ready.planned)], ready)
        ready = self._ready_by_plan[key]
        planned = planned._replace(plan=ready.planned.plan)
        privacy.record_secrets(planned)
        return ready._replace(planned=planned)

    def _once(self, say: Reporter, title: str = "", quiet: bool = False) -> Reporter:
        """Return a reporter that leaves out what another service or replica has said."""

        def write(text: str, is_warning: bool = False) -> None:
            if text not in self._said and (is_warning or not quiet):
                self._said.add(text)
                (say.warn if is_warning else say)(title + text)

        return Reporter(write, lambda text: write(text, is_warning=True))


def _key_of(planned: Planned) -> str:
    return digest(repr([planned.facts.image.id, planned.plan, planned.mounts_through_links]))


def refuse_warm_up(_planned: Planned, _warm_up: WarmUp) -> None:
    raise WorkloadFailed("is left to `warmcontainer warm`")
