"""Give a Compose service its snapshot, where the `snapshot` setting asks for that."""

import os

from warmcontainer.launch.compose.project import Project
from warmcontainer.launch.compose.service_line import Untranslatable, health_check_of, line_of
from warmcontainer.prepare.container_mounts import Mount
from warmcontainer.prepare.planned import Planned
from warmcontainer.snapshot import health, start
from warmcontainer.snapshot.line import Line, Mode
from warmcontainer.text.quoting import for_compose
from warmcontainer.text.reporter import Reporter


def additions(
    project: Project, name: str, planned: Planned, say: Reporter
) -> tuple[dict[str, object], list[Mount]]:
    """Set the service's restore going. Return what its override needs: keys, and more mounts."""
    container = planned.facts.container
    try:
        args = line_of(project, name, container)
        line = Line(
            args._replace(own=tuple(f for f in project.line.own if f.name == "--warm-enable")),
            planned,
        )
        for path in line.image_volumes():
            raise Untranslatable(f"its image has a VOLUME at {path}, and no named volume is there")
    except Untranslatable as reason:
        say.warn(f"starting from the caches, since no snapshot can work: {reason}")
        return {}, []
    choice = start.choose(line, say, project.replicas_of(name))
    for fd in choice.watched_fds:
        os.set_inheritable(fd, True)
    keys: dict[str, object] = {"labels": {start.LABEL: choice.token}} if choice.token else {}
    if not choice.restored:
        return keys, []
    command = [for_compose(word) for word in line.init_command(Mode.RESTORE, choice.token)]
    keys |= {"entrypoint": command[:1], "command": command[1:]}
    check = health_check_of(project.services[name]) or planned.facts.image.health_check
    if held := health.held(check, choice.token):
        keys["healthcheck"] = {"test": [for_compose(word) for word in held]}
    return keys, line.init_mounts(choice.restored.init_volume)
