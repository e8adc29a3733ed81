"""Refuse a line before anything is started, for all that can be seen by then."""

import posixpath
from collections.abc import Iterator

from warmcontainer.cuda import toolkit
from warmcontainer.helper import proc
from warmcontainer.helper.protocol import Obstacle
from warmcontainer.scan.image_scan import scan_image
from warmcontainer.snapshot import inspection, sleep
from warmcontainer.snapshot.line import Line
from warmcontainer.snapshot.refusal import NoSnapshot
from warmcontainer.snapshot.starts import server_of_line


def refuse(line: Line) -> None:
    """Raise NoSnapshot with all the obstacles, or another error for an option that is wrong."""
    found = line.obstacles()
    if line.planned.info.local:
        found += [*_own_libcuda(line), *_taken_ports(line)]
    if lack := inspection.lack_of_room(line.planned.setup, 0, 0):
        found.append(Obstacle(lack, "free some space"))
    if found:
        raise NoSnapshot(*found)
    sleep.of(line.planned)  # It reads the hooks.


def _own_libcuda(line: Line) -> Iterator[Obstacle]:
    """The helper would have to load that library, as root, to take the program off the GPU."""
    planned, facts = line.planned, line.planned.facts
    if not planned.has_gpu:
        return
    inventory = scan_image(planned.setup.engine, planned.setup.store, facts.image.id)
    own = toolkit.compat_in_use(inventory, facts.env, facts.machine.driver, planned.has_toolkit_gpu)
    if own and not facts.mount_over(own.path):
        yield Obstacle(
            f"the image's libcuda {own.version} stands in for the driver {facts.machine.driver}",
            f"add --tmpfs {posixpath.dirname(own.path)} to the line, so that it uses the host's "
            f"driver, or upgrade that to {own.version}",
        )


def _taken_ports(line: Line) -> Iterator[Obstacle]:
    """On the host's network, another server would answer for a private start."""
    if (server := server_of_line(line)) and line.is_on_host_network:
        ports = {server.probe.port, *(request.port for request, _ in server.requests)}
        for port in sorted(ports.intersection(proc.listeners("self"))):
            cure = "stop what listens there while the snapshot is taken"
            yield Obstacle(f"it needs the host's port {port}, which is in use", cure)
