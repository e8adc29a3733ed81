"""`--ipc=host`, `--network host`, `-it` and `--privileged`."""

import contextlib
import ctypes
import fcntl
import os
import pty
import select
import socket
import struct
import subprocess
import termios
import uuid
from pathlib import Path

import pytest

from tests.support import images
from tests.support.snapshots import READY, ask, job, logs

pytestmark = pytest.mark.docker_cli


@pytest.fixture
def shared_path():
    path = Path(f"/dev/shm/wc-{uuid.uuid4().hex}")
    yield path
    path.unlink(missing_ok=True)


def test_the_hosts_shared_memory_is_replaced_unless_it_is_really_used(wc, server, shared_path):
    before = f"seen = os.path.exists('{shared_path}'), os.statvfs('/dev/shm').f_blocks"
    line = ["--rm", "--network=none", "--ipc=host", server, *job(before, "print(*seen)")]
    assert "in place of --ipc=host it gets a /dev/shm of" in wc("snapshot", *line).stderr
    done = wc("run", "--warm-snapshot", *line)
    assert (
        done.stdout == f"False {os.statvfs('/dev/shm').f_blocks}\n" and "restoring" in done.stderr
    )

    shared_path.touch()
    done = wc("run", "--warm-snapshot", *line)
    assert done.stdout.startswith("True") and f"it shares {shared_path} with" in done.stderr
    assert f"it shares {shared_path} with the host" in wc("snapshot", *line, status=1).stderr


def test_a_system_v_object_of_the_hosts_is_named_even_if_the_program_fails(wc, server):
    libc, key = ctypes.CDLL(None), os.getpid() + (1 << 30)
    number = libc.shmget(key, 4096, 0o1600)
    attaches = f"import ctypes; ctypes.CDLL(None).shmget({key}, 0, 0) >= 0 or os._exit(1)"
    line = ["--rm", "--network=none", "--ipc=host", server, *job(attaches, "")]
    try:
        assert "by --ipc=host" in wc("snapshot", *line, status=1).stderr
        wc("run", *line)
        assert f"the key {key} with the host" in wc("snapshot", *line, status=1).stderr
    finally:
        libc.shmctl(number, 0, None)


def test_on_the_hosts_network(wc, server, start):
    with socket.create_server(("127.0.0.1", 0)) as database, socket.socket() as free:
        free.bind(("", 0))
        port, neighbours = free.getsockname()[1], database.getsockname()[1]
        free.close()
        setup = f"""
import socket
outside = socket.create_connection(('127.0.0.1', {neighbours}))
near = socket.create_connection((own := socket.create_server(('127.0.0.1', 0))).getsockname())
far = own.accept()[0]
make = http.server.HTTPServer
http.server.HTTPServer = lambda _, handler: make(('', {port}), handler)
"""
        echo = "-eANSWER=near.send(b'x') and far.recv(1).decode()"
        line = ["--network=host", f"-eSETUP={setup}", echo, server]
        ready = [option.replace("8080", str(port)) for option in READY]
        said = wc("snapshot", *ready, *line).stderr
        assert f"has talked to 127.0.0.1, port {neighbours}" in said and said.count("talked") == 1

        container, said = start(*line)
        assert "resumed in" in said and ask(container, port)["extra"] == "x"
        assert (
            f"the host's port {port}, which is in use"
            in wc("snapshot", *ready, *line, status=1).stderr
        )
        assert "is in use" in start(*line)[1]
        assert ask(container, port)["extra"] == "x" and "starting" not in logs(container)


def test_a_closed_connection_does_not_need_its_port_again(wc, server):
    with socket.create_server(("127.0.0.1", 0)) as database, contextlib.ExitStack() as others:
        before = f"""
hosts = ['127.0.0.1', '::ffff:127.0.0.1']
idle = [socket.create_connection((host, {database.getsockname()[1]})) for host in hosts]
with socket.create_server(('127.0.0.1', 0)) as gone:
    reset = socket.create_connection(gone.getsockname())
ports = [each.getsockname()[1] for each in (*idle, reset)]
print('afresh', flush=True)
"""
        line = ["--rm", "--network=host", server, *job(before, "print(*ports)")]
        wc("snapshot", *line)
        said = wc("run", "--warm-snapshot", *line).stdout
        for port in map(int, said.split()):
            with contextlib.suppress(OSError):  # Then another program has it, which is as good.
                others.enter_context(socket.socket()).bind(("", port))
        assert wc("run", "--warm-snapshot", *line).stdout == said


def test_a_terminal_has_its_size_its_input_and_its_interrupt(wc, program, server):
    after = """
print(*os.get_terminal_size(os.open('/dev/tty', 0)), 'asks', flush=True)
try:
    print(input().upper(), flush=True)
    time.sleep(999)
except KeyboardInterrupt:
    os._exit(7)
"""
    line = ["--rm", "-it", "--network=none", server, *job("print('afresh', flush=True)", after)]
    wc("snapshot", *line)
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*program, "run", "--warm-snapshot", *line], **streams) as run:
        shown = b""
        for awaited, typed in ((b"asks", b"hello\r"), (b"HELLO", b"\3")):
            while awaited not in shown:
                assert select.select([ours], [], [], 60)[0] and run.poll() is None, shown
                shown += os.read(ours, 999)
            os.write(ours, typed)
    os.close(ours)
    os.close(theirs)
    assert run.returncode == 7 and b"111 33 asks" in shown and b"afresh" not in shown


def test_input_is_read_after_the_point_and_refused_before_it(wc, program, server):
    line = ["--rm", "-i", "--network=none", server]
    wc("snapshot", *line, *(command := job("print('afresh', flush=True)", "print(input())")))
    run = [*program, "run", "--warm-snapshot", *line, *command]
    assert subprocess.run(run, input=b"given\n", capture_output=True).stdout == b"given\n"
    said = wc("snapshot", *line, *job("seen = input()"), status=1).stderr
    assert "python3 waits for its stdin as it starts" in said


def test_a_privileged_program_does_without_io_uring(wc, server):
    if not images.can_be_privileged(server):
        pytest.skip("this engine cannot start a privileged container on this host")
    before = (
        "import ctypes; seen = ctypes.CDLL(None).syscall(425, 8, ctypes.create_string_buffer(120))"
    )
    after = "print(seen, *(row for row in open('/proc/self/status') if 'CapEff' in row))"
    line = ["--rm", "--network=none", "--privileged", server, *job(before, after)]
    assert "it was denied io_uring" in wc("snapshot", *line).stderr
    restored, fresh = (wc("run", *option, *line).stdout for option in (["--warm-snapshot"], []))
    assert restored.split() == ["-1", *fresh.split()[1:]]
    needs_it = [*line[:4], *job(f"{before}; seen >= 0 or os._exit(1)")]
    assert "having been denied io_uring" in wc("snapshot", *needs_it, status=1).stderr
