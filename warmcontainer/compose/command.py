"""`warmcontainer compose`: leave a proxy behind, and become `docker compose`.

Compose reads its own project and decides what to create. `containers.py` adds to those requests.
"""

import contextlib
import os
import resource
import select
import socket
from typing import NoReturn

from warmcontainer.compose.line import CREATING, ComposeLine
from warmcontainer.compose.project import Project
from warmcontainer.engine.proxy import Proxy
from warmcontainer.errors import EngineError, in_words
from warmcontainer.system import processes
from warmcontainer.text.reporter import Reporter


def compose(line: ComposeLine, say: Reporter) -> NoReturn:
    """Become Compose, so that the terminal, signals and the exit status are its own."""
    command, environment = line.command(line.words), line.environment
    if line.options_before(CREATING):
        try:
            proxy = _start_proxy(Project(line), say)
            command, environment = line.command(line.words, proxy), line.proxied_environment()
        except (EngineError, OSError) as error:
            say.warn(f"running without a cache: {in_words(error)}")
    processes.become(command, environment)


def _start_proxy(project: Project, say: Reporter) -> Proxy:
    """Fork the process that serves Compose. Raises if Compose could not use it."""
    line = project.line
    if not line.engine.socket_path:
        raise EngineError(
            "the engine is on another host", fix="use `warmcontainer generate compose`"
        )
    project.check_chosen_services(say)
    proxy, command_pid = Proxy(line.engine), os.getpid()
    ended_fd, running_fd = os.pipe()
    if os.fork() == 0:
        try:
            os.close(running_fd)
            _serve(proxy, project, say, ended_fd, command_pid)
        finally:
            os._exit(0)
    proxy.server_close()
    with socket.socket(socket.AF_UNIX) as probe:
        proxy.connect(probe)  # Otherwise Compose's own error would name our socket.
    if not _is_dockers_own(line.engine.cli[0]):
        _try_out(line, proxy)
    os.set_inheritable(running_fd, True)
    return proxy


def _serve(proxy: Proxy, project: Project, say: Reporter, ended_fd: int, command_pid: int) -> None:
    """Serve until the command has ended."""
    from warmcontainer.compose.requests import Requests

    os.setsid()  # After Ctrl-C, Compose still needs us to stop the containers.
    for fd in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    # Each connection takes two descriptors here, and each cache several.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with proxy.serving(Requests(project, say).handle):
        # A daemon that Compose has started may keep the pipe open for ever.
        while not select.select([ended_fd], [], [], 1)[0]:
            if os.getppid() != command_pid and not proxy.clients:
                break
        os.close(2)  # Whoever reads the command's stderr is waiting for this.


def _is_dockers_own(program: str) -> bool:
    """Return False for Podman, a snap or a wrapper script."""
    with contextlib.suppress(OSError), open(program, "rb") as file:
        return file.read(2) != b"#!" and os.path.realpath(program).endswith("/docker")
    return False


def _try_out(line: ComposeLine, proxy: Proxy) -> None:
    """Raise unless Compose reaches us. A snap has its own /tmp, and podman-compose uses no API."""
    import subprocess

    command = line.command(["ls"], proxy)
    if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode:
        problem = f"`{line.engine.cli[0]} compose` cannot use our socket"
        raise EngineError(problem, fix="use Docker Compose, or `warmcontainer generate compose`")
