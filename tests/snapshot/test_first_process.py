"""helper/scripts/pid1, with a BusyBox that is slow or fails at the worst moment."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import images
from tests.support.images import docker
from tests.support.stand_in import wait_for
from warmcontainer.helper import protocol, streams

pytestmark = pytest.mark.docker_cli

SCRIPTS = Path(protocol.__file__).with_name("scripts")
STARTS_PARENT, STARTS_PROGRAM = "setsid*setsid*", "setsid*terminal*"


@contextlib.contextmanager
def waiting(tag, mode, pattern, instead):
    """Yield a container for `exit 7`. A call of BusyBox that matches `pattern` does `instead`."""
    busybox = f'#!/bin/sh\ncase "$*" in {pattern}) {instead}; exit;; esac\n'
    tools = {"busybox": busybox + 'exec /bin/busybox "$@"\n'}
    tools |= {name: (SCRIPTS / name).read_text() for name in ("pid1", "parent")}
    files = {f"{protocol.TOOLS}/{name}": text for name, text in tools.items()}
    flags = ["-dit", "--network=none", f"--tmpfs={protocol.STATE}", f"-eWARMCONTAINER_INIT={mode}"]
    command = [f"{protocol.TOOLS}/pid1", "--", "sh", "-c", "exit 7"]
    container = docker("run", *flags, images.busybox_image(tag, files=files), *command)
    try:
        wait_for(lambda: in_state_folder(container, "cat state"))
        yield container
    finally:
        docker("rm", "-f", container)


def in_state_folder(container, script):
    return docker("exec", "-w", protocol.STATE, container, "sh", "-c", script, check=False)


@pytest.fixture
def exit_status(new_tag):
    def run(pattern, instead):
        with waiting(new_tag(), "dump", pattern, instead) as container:
            in_state_folder(container, "echo started >state")
            return int(docker("wait", container, timeout=60))

    return run


def test_the_program_gets_its_terminal_while_the_first_process_lags(exit_status):
    until_it_has_ended = f"until [ -s {protocol.STATE}/status ]; do sleep 0.05; done"
    assert exit_status(STARTS_PARENT, f'/bin/busybox "$@"; {until_it_has_ended}') == 7


@pytest.mark.parametrize("step", [STARTS_PARENT, STARTS_PROGRAM])
def test_the_container_ends_if_its_program_cannot_be_started(exit_status, step):
    assert exit_status(step, "exit 9") == 9


@pytest.mark.parametrize("step", [STARTS_PARENT, STARTS_PROGRAM])
def test_a_jobs_pod_tells_the_agent_if_its_program_cannot_be_started(new_tag, step):
    with waiting(new_tag(), "take", step, "exit 9") as container:
        in_state_folder(container, "touch start; echo start >doorbell")
        assert wait_for(lambda: in_state_folder(container, "cat status")) == "9"


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("exec 3<&0 7<doorbell; { echo; read -r -u 3 word; } <other", id="ours"),
        pytest.param("exec 3<other; echo; read -r word", id="a program in a trial"),
    ],
)
def test_its_stdin_is_told_from_its_other_descriptors(tmp_path, script):
    images.write_files(tmp_path, {"doorbell": "", "other": ""})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["busybox", "sh", "-c", script], cwd=tmp_path, **pipes) as shell:
        shell.stdout.readline()
        assert streams.stdin_of(shell.pid) == os.readlink(f"/proc/self/fd/{shell.stdin.fileno()}")
