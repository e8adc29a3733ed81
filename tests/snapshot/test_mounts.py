"""A snapshot depends on what its program has used of a mount, and never writes over any of it."""

import fcntl
import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from tests.support import images
from tests.support.snapshots import job
from warmcontainer.helper import system_calls, touches
from warmcontainer.helper.protocol import Failure
from warmcontainer.helper.system_calls import Use

pytestmark = pytest.mark.docker_cli

USES = """
import ctypes, subprocess
def read(path, **where):
    return os.read(os.open(path, os.O_RDONLY, **where), 99)
read('/m/read')
os.symlink('/m/current', '/tmp/link')
read('/tmp/link/weights')
os.listdir('/m/listed')
os.path.exists('/m/absent')
os.path.exists('/m/no/folder')
os.stat('/m/sized')
read('relative', dir_fd=os.open('/m/d', os.O_PATH))
os.path.exists(f"/proc/self/fd/{os.open('/m/d', os.O_PATH)}/by-proc")
subprocess.run('cd /m/d && cat ../d/by-child', shell=True, capture_output=True)
subprocess.run('/m/script')
os.read(os.open('/m/both-ways', os.O_RDWR), 9)
os.makedirs('/m/made', exist_ok=True)
text = read('/m/rewritten')
open('/m/rewritten', 'wb').write(text)
open('/m/a.lock', 'w+').close()
open('/m/output', 'w').write(str(time.time()))
open(f'/m/listed/{os.urandom(4).hex()}', 'w').close()
"""
FILES = ("read", "v1/weights", "v2/weights", "listed/a", "sized", "d/relative", "d/by-child")
FILES += ("both-ways", "rewritten", "unused", "dataset/1")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m").mkdir()
    return tmp_path / "m"


@pytest.fixture
def line_of(server, folder):
    return lambda *code: ["--rm", "--network=none", f"-v{folder}:/m", server, *job(*code)]


def test_each_kind_of_use_counts_and_nothing_else(wc, line_of, folder, listed):
    images.write_files(folder, dict.fromkeys(FILES, "one") | {"script": "#!/m/bin/sh\n"})
    (folder / "current").symlink_to("v1")
    shutil.copy(shutil.which("busybox"), folder / "busybox")
    (folder / "bin").mkdir()
    (folder / "bin/sh").symlink_to("../busybox")
    line = line_of(USES, "print('ran')")
    said = wc("snapshot", *line).stderr
    assert "it wrote /m/output as it started, which no copy does again" in said

    harmless = ("unused", "v2/weights", "dataset/2", "v1/other", "new/model", "output", "a.lock")
    images.write_files(folder, dict.fromkeys(harmless, "two") | {"rewritten": "one"})
    assert "starting from the caches" not in wc("run", "--warm-snapshot", *line).stderr
    assert (folder / "output").read_text() == "two"

    def is_named(name, how):
        return f"/m/{name} {how}" in wc("cache", "ls").stdout

    for name in ("listed/b", "absent", "no", "d/by-proc"):
        (folder / name).touch()
        assert is_named(name, "is new"), name
        (folder / name).unlink()
    (folder / "made").rename(folder / "moved")
    assert is_named("made", "is gone")
    (folder / "moved").rename(folder / "made")
    (folder / "rewritten").write_text("two")
    assert is_named("rewritten", "has changed")
    (folder / "rewritten").write_text("one")
    assert not listed()[0]["stale"]
    # A change time cannot be put back, so these are read from the snapshot.
    (path,) = Path(os.environ["WARMCONTAINER_HOME"]).glob("snapshots/*/contents.json")
    changing = ("read", "current", "v1/weights", "sized", "d/relative", "d/by-child", "both-ways")
    for name in (*changing, "script", "bin/sh", "busybox"):
        assert f'"/m/{name}": [{(folder / name).lstat().st_mode}' in path.read_text(), name
    (folder / "current").unlink()
    (folder / "current").symlink_to("v2")
    assert "/m/current has changed" in wc("run", "--warm-snapshot", *line).stderr


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_log_is_reopened_at_its_end(wc, line_of, folder, mode):
    before = f"log = open('/m/app.log', {mode!r}, buffering=1); log.write('started\\n')"
    line, log = line_of(before, "log.write('resumed\\n')"), folder / "app.log"
    wc("snapshot", *line)
    log.write_text("a longer line that another has written\n")
    for _ in range(2):
        wc("run", "--warm-snapshot", *line)
    assert log.read_text() == "a longer line that another has written\nresumed\nresumed\n"
    log.unlink()
    wc("run", "--warm-snapshot", *line)
    assert log.read_text() == "resumed\n"


@pytest.mark.parametrize("header", ["", "head "])
def test_a_result_that_is_begun_before_the_point_is_never_doubled(wc, line_of, folder, header):
    before = f"out = open('/m/result.csv', 'w'); out.write({header!r}); out.flush()"
    line = line_of(before, "out.write('row')")
    wc("snapshot", *line)
    said = [wc("run", "--warm-snapshot", *line).stderr for _ in range(2)]
    assert (folder / "result.csv").read_text() == f"{header}row"
    assert ["/m/result.csv has changed" in each for each in said] == [False, True]


def test_a_start_that_changes_what_it_has_read_is_refused(wc, line_of, folder):
    (folder / "count").write_text("0")
    line = line_of("n = int(open('/m/count').read()); open('/m/count', 'w').write(str(n + 1))")
    assert "/m/count has changed while the program" in wc("snapshot", *line, status=1).stderr


def test_what_the_timed_start_changes_is_not_blamed_on_the_proof(wc, line_of):
    line = line_of("os.listdir('/m'); open(f'/m/{os.urandom(4).hex()}', 'w').close()")
    env = {"WARMCONTAINER_SNAPSHOT_SPEEDUP": "999999"}
    assert "is new after a later start" in wc("snapshot", *line, status=1, env=env).stderr


def test_the_start_that_sets_a_mount_up_is_not_the_one_that_is_kept(wc, line_of, folder):
    line = line_of("seen = os.path.exists('/m/ready') or open('/m/ready', 'w').close()")
    wc("run", *line)
    (folder / "ready").unlink()
    wc("snapshot", *line)
    assert wc("run", "--warm-snapshot", *line).stdout == "True\n"
    (folder / "ready").unlink()
    assert wc("run", "--warm-snapshot", *line).stdout == "None\n"


def test_anothers_lock_or_socket_is_left_alone(wc, line_of, folder):
    before = """
import contextlib, fcntl
lock, listener, seen = open('/m/lock', 'w'), socket.socket(socket.AF_UNIX), 'free'
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.connect('/m/socket')
        seen = 'served'
    if seen == 'free':
        os.path.exists('/m/socket') and os.unlink('/m/socket')
        listener.bind('/m/socket')
        listener.listen()
except BlockingIOError:
    seen = 'locked'
"""
    wc("snapshot", *(line := line_of(before)))
    assert "starting from the caches" not in wc("run", "--warm-snapshot", *line).stderr
    with open(folder / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert wc("run", "--warm-snapshot", *line).stdout == "locked\n"
    (folder / "socket").unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        assert wc("run", "--warm-snapshot", *line).stdout == "served\n"


def test_only_the_files_that_are_used_count_toward_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(touches, "MAX_FILES", 3)
    images.write_files(tmp_path, dict.fromkeys("abcdef", ""))
    seen = touches.Touches(lambda path: True)
    for name in "abc":
        seen.note(f"{tmp_path}/{name}", Use.READ)
    assert len(seen.summary().survey.files) == 3
    with pytest.raises(Failure, match="more than 3 mounted files"):
        seen.note(f"{tmp_path}/d", Use.READ)


def test_a_long_listing_is_kept_short_and_still_compared(tmp_path):
    images.write_files(tmp_path, {str(number): "" for number in range(1100)})
    seen = touches.Touches(lambda path: True)
    seen.note(str(tmp_path), Use.LIST)
    found = seen.summary().survey
    assert len(found.listings[str(tmp_path)]) == 1 and touches.survey.compare(found).change == ""
    (tmp_path / "7").unlink()
    assert touches.survey.compare(found).change.endswith("has other files")


@pytest.mark.parametrize(
    ("table", "header"),
    [
        (system_calls.X86_64, "x86_64-*/asm/unistd_64.h"),
        (system_calls.AARCH64, "asm-generic/unistd.h"),
    ],
)
def test_the_numbers_of_the_calls_are_the_kernels(table, header):
    if not (paths := list(Path("/usr/include").glob(header))):
        pytest.skip("this host lacks that architecture's headers")
    rows = re.findall(r"#define __NR(?:3264)?_(\w+) (\d+)", paths[0].read_text())
    known = {
        name.replace("fstatat", "newfstatat").replace("newnew", "new"): int(n) for name, n in rows
    }
    watched = {*system_calls.PATHS, *system_calls.READS, *system_calls.LISTS, *system_calls.KEYED}
    assert table == {name: known[name] for name in {*table, *(watched & known.keys())}}
