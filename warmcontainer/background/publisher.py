"""`run --warm-push`: the background process that publishes what a healthy container compiles."""

import contextlib
import json
import os
import threading
import time

from warmcontainer.background.container import await_start
from warmcontainer.background.publish_request import PublishRequest
from warmcontainer.config.server_options import Probe, ProbeKind, parse_probe
from warmcontainer.housekeeping.measure import is_entry
from warmcontainer.planner.keys import Part
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.system import locks, processes, tree
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer.manifest import can_travel
from warmcontainer.workload.server import ServerClient

_LONGEST_PAUSE_S = 60


def main() -> None:
    """Wait for the container to start, then publish its entries for as long as it lives."""
    os.nice(10)
    request: PublishRequest = json.loads(processes.read_request())
    setup = Setup.from_message(request["setup"])
    with setup.store.noting_failure(f"pushing {request['cache']} to {setup.settings.push}"):
        if started := await_start(lambda: _started(setup, request["label"]), poll_s=0.1):
            _Publisher(setup, request, started[0]).follow()


def _started(setup: Setup, label: str) -> list[str]:
    rows = setup.engine.containers(label, stopped_too=True)
    return [row["Id"] for row in rows if row["State"] != "created"]


class _Publisher:
    """Watches one container's parts, and pushes them when they have gained entries."""

    def __init__(self, setup: Setup, request: PublishRequest, container: str) -> None:
        self._setup, self._request, self._container = setup, request, container
        self._cache = CacheFolder(setup.store, request["cache"])
        self._parts = list(filter(can_travel, map(Part.from_json, request["parts"])))
        self._status: list[int | None] = []
        self._life = threading.Thread(
            target=lambda: self._status.append(setup.engine.wait(container)), daemon=True
        )
        self._life.start()

    def follow(self) -> None:
        """Publish whenever new entries have been quiet for a while, and at a clean exit.

        A server may compile again at a later request, so this lasts as long as it does.
        """
        pause_s = quiet_s = self._setup.settings.push_after
        published: set[tuple[str, int, float]] = set()
        self._await_readiness()
        while True:
            before = self._added()
            self._life.join(pause_s)
            has_ended = not self._life.is_alive()
            if has_ended and self._status != [0]:
                return
            added = self._added()
            if added - published and (has_ended or added == before):
                self._publish(added)
                published = added
            if has_ended:
                return
            if added - published:
                pause_s = quiet_s
            else:
                pause_s = min(2 * pause_s, max(quiet_s, _LONGEST_PAUSE_S))

    def _await_readiness(self) -> None:
        """Wait until the container passes `--warm-ready` or its health check, or ends."""
        engine, settings = self._setup.engine, self._setup.settings
        probe = parse_probe(settings.ready) if settings.ready else None
        if not probe and engine.container(self._container).get("State", {}).get("Health"):
            probe = Probe(ProbeKind.HEALTH)
        with ServerClient(
            self._setup, self._container, lambda: engine.logs(self._container)
        ) as server:
            while probe and self._life.is_alive() and not server.is_ready(probe):
                self._life.join(1)

    def _added(self) -> set[tuple[str, int, float]]:
        """Return the path, size and time of each entry that is newer than the container.

        Entries that were pulled keep the times at which they were made.
        """
        found = set()
        for part in self._parts:
            with tree.folder(self._cache.data_path(part)) as fd:
                found |= {
                    (file.path, file.status.st_size, file.status.st_mtime)
                    for file in tree.walk(fd)
                    if is_entry(part, file) and file.status.st_mtime > self._request["started"]
                }
        return found

    def _publish(self, added: set[tuple[str, int, float]]) -> None:
        """Merge with the registry and push, unless the cache changes or the container fails
        meanwhile.
        """
        from warmcontainer.transfer.push import NothingToPush, push

        since, request = time.time(), self._request

        def is_whole() -> bool:
            is_healthy = self._life.is_alive() or self._status == [0]
            return is_healthy and all(row in added or row[2] < since - 1 for row in self._added())

        with locks.holding(os.path.join(self._cache.path, "publish.lock")):
            target, quiet = self._setup.settings.push, Reporter(lambda text: None)
            with contextlib.suppress(NothingToPush):
                push(self._setup, request["image"], target, quiet, is_whole)
