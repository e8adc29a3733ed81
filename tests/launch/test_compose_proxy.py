"""The socket between Compose and the engine, and the settings that depend on its address."""

import fcntl
import hashlib
import json
import os
import pty
import re
import signal
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from tests.support import images, tools
from tests.support.compose import GPU, project, service, sleeper
from tests.support.images import docker
from tests.support.stand_in import wait_for

pytestmark = pytest.mark.docker_cli
TRITON = "TRITON_CACHE_DIR"


def socket_of(process):
    def found():
        return re.search("unix://([^\0]+)", Path(f"/proc/{process.pid}/cmdline").read_text())

    wait_for(found)
    return Path(found()[1])


def test_the_socket_is_private_and_lasts_until_compose_has_stopped(compose, image, program):
    project("compose.yaml", app=sleeper(image))
    with subprocess.Popen([*program, "compose", "up"], start_new_session=True) as up:
        socket = socket_of(up)
        assert socket.is_socket() and socket.parent.stat().st_mode & 0o777 == 0o700
        wait_for(lambda: docker("compose", "ps", "-q"))
        os.killpg(up.pid, signal.SIGINT)
    assert not docker("compose", "ps", "-q") and docker("compose", "ps", "-aq")
    wait_for(lambda: not socket.parent.exists())


def test_streams_pass_in_bounded_memory(compose, image, program):
    project("compose.yaml", app=service(image, "sh", "-c", "md5sum; exit 3", devices=GPU))
    line, piece, digest = (
        [*program, "compose", "run", "--rm", "app"],
        os.urandom(1 << 20),
        hashlib.md5(),
    )
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        for _ in range(300):
            run.stdin.write(piece)
            digest.update(piece)
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        status = Path(f"/proc/{children[0]}/status").read_text()
        assert run.communicate()[0].split()[0].decode() == digest.hexdigest()
    assert run.returncode == 3
    assert re.match("Name:\t(python|warmcontainer)", status)
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 150 << 10


@pytest.mark.parametrize("words", [["run", "--rm"], ["up"]])
def test_on_a_terminal_our_lines_are_shown(compose, image, program, words):
    project("compose.yaml", app=service(image, "sh", "-c", "tty", devices=GPU, tty=True))
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 40, 200, 0, 0))
    line = [*program, "compose", *words, "app"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with open(ours, "rb", 0) as terminal, subprocess.Popen(line, **streams):
        os.close(theirs)
        shown = b""
        while b"/dev/pts/" not in shown:
            shown += terminal.read(1 << 16)
    assert b"warmcontainer: app: cold" in shown


def test_a_project_reads_the_users_own_variables(wc, compose, image, monkeypatch):
    url = os.environ["DOCKER_HOST"]
    seen = {"SEEN": "${DOCKER_HOST:-none} ${DOCKER_CONTEXT:-none} ${BUILDX_BUILDER:-none}"}
    app = service(image, "sh", "-c", f"echo $SEEN ${TRITON}", devices=GPU, environment=seen)
    project("compose.yaml", app=app)
    docker("context", "create", "other", f"--docker=host={url}")
    assert compose("run", "--rm", "app").stdout.startswith(f"{url} none none /var")
    with monkeypatch.context() as patch:
        patch.delenv("DOCKER_HOST")
        for options in (["--context", "other"], [f"-H{url}"]):
            done = wc(*options, "compose", "run", "--rm", "app")
            assert done.stdout.startswith("none none none /var")


def test_the_engines_own_http_proxies_count(compose, image):
    proxies = {"default": {"httpProxy": "other"}, os.environ["DOCKER_HOST"]: {"httpProxy": "ours"}}
    Path(os.environ["DOCKER_CONFIG"], "config.json").write_text(json.dumps({"proxies": proxies}))
    project("compose.yaml", app=service(image, "env", devices=GPU))
    shown = compose("run", "--rm", "app").stdout
    assert "HTTP_PROXY=ours" in shown and TRITON in shown


def test_use_api_socket_mounts_what_plain_compose_does(compose, image):
    project("compose.yaml", app=sleeper(image, use_api_socket=True))
    mounted = []
    for create in (lambda *words: docker("compose", *words), compose):
        create("create", "--force-recreate")
        (details,) = json.loads(docker("inspect", docker("compose", "ps", "-aq")))
        mounted.append([m["Source"] for m in details["Mounts"] if "sock" in m["Destination"]])
    assert mounted[0] == mounted[1] != []


@pytest.mark.parametrize("how", [[], ["--default"]])
def test_the_chosen_builder_is_used_and_stays_chosen(compose, image, new_tag, tmp_path, how):
    config = Path(os.environ["DOCKER_CONFIG"])
    (config / "cli-plugins/docker-buildx").symlink_to(tools.conda_program("docker-buildx"))
    Path("Dockerfile").write_text(f"FROM {image}\nCOPY Dockerfile /\n")
    project("compose.yaml", app=service(new_tag(), "env", devices=GPU, build="."))
    assert TRITON in compose("run", "--build", "--rm", "app").stdout

    # This one fails at once, and so shows that it was asked.
    docker("buildx", "create", "--name=far", "--driver=docker-container", "--driver-opt=image=far:")
    docker("buildx", "use", *how, "far")
    chosen = (config / "buildx/current").read_text()
    plain = subprocess.run(["docker", "compose", "up", "--build"], capture_output=True, text=True)
    ours = compose("up", "--build", status=plain.returncode)
    assert plain.returncode and ours.stderr.split()[-3:] == plain.stderr.split()[-3:]
    assert (config / "buildx/current").read_text() == chosen


@pytest.mark.engine
def test_a_cli_that_cannot_reach_the_socket_gets_the_line_unchanged(compose, tmp_path):
    images.write_files(tmp_path, {"bin/docker": '#!/bin/sh\n[ $1 != --host ] && echo wrapped "$@"'})
    done = compose("up", "-d", env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    assert done.stdout == "wrapped compose up -d\n" and "cannot use our socket" in done.stderr


def test_composes_own_error_names_a_stopped_engine(compose, image, tmp_path):
    project("compose.yaml", app=sleeper(image))
    done = compose("up", env={"DOCKER_HOST": f"unix://{tmp_path}/none"}, status=1)
    assert f"{tmp_path}/none" in done.stderr.splitlines()[-1]
