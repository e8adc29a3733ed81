"""A snapshot never resumes the wrong thing, and a failed restore starts from the caches."""

import json
import os
import sys

import pytest

from tests.support import snapshots
from tests.support.commands import runner
from tests.support.images import docker
from tests.support.snapshots import READY, ask, logs
from tests.support.stand_in import helpers_of, wait_for

pytestmark = pytest.mark.docker_cli


IS_PROOF = "b'INIT=' + b'prove' in open('/proc/1/environ', 'rb').read()"
DEAF_IN_PROOF = f"leave = sys.exit; sys.exit = lambda status: {IS_PROOF} or leave(status)"


def started_afresh(container, reason):
    """Once, on untouched files, and with one warning."""
    answer = ask(container)
    assert answer["starts"] == "x"
    assert logs(container).count("starting\n") == 1
    (warning,) = [line for line in logs(container).splitlines() if "warning" in line]
    assert reason in warning
    return answer


def test_each_difference_is_named(wc, server, start, tmp_path, store_path):
    weights = tmp_path / "model/weights"
    weights.parent.mkdir()
    weights.write_text("one")
    flags = ["--network=none", f"-v{weights.parent}:/model:ro", "-eTOKEN=hunter2-secret"]
    wc("snapshot", *READY, *flags, server)
    assert ask(start(*flags, server)[0])["weights"] == "one"
    for words, named in {
        ("-eTOKEN=other", server): "the variable TOKEN",
        ("--memory=1g", server): "the flag --memory (none then, 1073741824 now)",
        ("--warm-after-restore=true", server): "its --after-restore hooks",
        (server, "python3", "-u", "/server.py"): "the command",
    }.items():
        container, said = start(*flags, *words)
        assert f"the nearest snapshot differs in {named};" in said
        assert docker("inspect", "-f", "{{.Path}}", container) == "python3"

    (kernel,) = store_path.glob("caches/*/*/data/triton/kernel")
    kernel.unlink()
    kernel.write_text("compiled")
    assert "starting" not in logs(start(*flags, server)[0])
    kernel.unlink()
    kernel.write_text("replaced")
    assert started_afresh(start(*flags, server)[0], "kernel has changed")["kernel"] == "replaced"

    before = weights.stat()
    weights.write_text("two")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    container, said = start(*flags, server)
    assert "/model/weights has changed" in said and ask(container)["weights"] == "two"


def test_a_failed_restore_is_taken_back_and_then_set_aside(
    wc, gpu, server, start, tmp_path, listed
):
    driver = tmp_path / "driver"
    setup = "-eSETUP=os.rename('/etc/group', '/etc/moved'); os.mkdir('/dev/shm/once')"
    line = ["--network=none", *snapshots.driver_flags(driver), setup, server]
    wc("snapshot", *READY, *line)
    (driver / "fail-restore").touch()
    for _ in range(3):
        container, _ = start(*line)
        started_afresh(container, "cuCheckpointProcessRestore failed with status 304")
        assert docker("top", container).count("python3") == 1
    assert listed()[0]["set_aside"]
    assert "its snapshot is set aside" in start(*line)[1]
    assert "set aside" in wc("cache", "prune").stdout
    assert listed() == []


def test_it_is_private_and_keeps_its_cache(wc, server, start, tmp_path, store_path, listed):
    line = ["--network=none", "-eTOKEN=hunter2-secret", server]
    wc("snapshot", *READY, *line)
    folder = store_path / "snapshots"
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")]} == {0}
    assert any(b"hunter2-secret" in path.read_bytes() for path in folder.glob("*/pages-*"))
    wc("cache", "export", "--include-private", server, "-o", "out.tar.zst")
    os.system("zstd -qd out.tar.zst")
    assert b"hunter2-secret" not in (tmp_path / "out.tar").read_bytes()

    wc("cache", "prune", env={"WARMCONTAINER_MAX_SIZE": "0"})
    container, _ = start("--rm", *line)
    assert ask(container) and "starting" not in logs(container)
    (record,) = json.loads(wc("stats", "--json").stdout)["caches"]
    assert (record["restores"], record["snapshot_bytes"]) == (1, listed()[0]["size_bytes"])

    largest = max(folder.glob("*/pages-*"), key=lambda path: path.stat().st_size)
    with open(largest, "r+b") as file:
        file.write(b"the same size")
    other, said = start(*line)
    assert f"damaged or incomplete (the file {largest.name})" in said
    docker("rm", "-f", container, other)
    wc("cache", "rm", server)
    assert listed() == []


def test_run_starts_no_second_copy_and_names_the_command(server, start, store_path, listed):
    container, said = start("--warm-ready=tcp:8080", "--network=none", "-eDELAY=0", server)
    ask(container)
    wait_for(lambda: not helpers_of(store_path, b"snapshot"))
    assert "`warmcontainer snapshot` takes one" in said
    assert len(list(store_path.glob("caches/*/*/data/triton/start-*"))) == 1
    assert listed() == []


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--pid=host"], "--pid=host shares a namespace"),
        (["--cap-add=cap_sys_ptrace"], "take over the helper"),
        (["-v/:/host"], "the mount at /host would let it read the snapshot"),
        (["--device=/dev/null:/dev/nvidia0"], "the driver is 570.1, and must be 580 or later"),
    ],
)
def test_what_cannot_work_is_refused_before_any_start(wc, gpu, image, words, named):
    gpu.change(driver="570.1")
    said = wc("snapshot", *READY, *words, image, "true", status=1).stderr
    assert named in said and "start 1" not in said
    assert (
        named
        in wc("run", "--warm-snapshot", "--rm", "--network=none", *words, image, "true").stderr
    )


@pytest.mark.parametrize(
    ("setting", "named", "last_start"),
    [
        ("-eSETUP=sys.exit('no model')", "no model", 1),
        ("-eSETUP=held = b'x' * (80 << 20)", "`snapshot_max_size` is 64", 1),
        (f"-eSETUP={DEAF_IN_PROOF}", "does not end on its stop signal", 3),
        (f"-eANSWER={IS_PROOF}", "answer.extra is true, and was false", 3),
    ],
)
def test_a_snapshot_that_fails_its_proof_is_not_kept(
    wc, server, tmp_path, listed, setting, named, last_start
):
    line = ["--network=none", f"-v{tmp_path}/out:/out", setting, server]
    done = wc("snapshot", *READY, *line, status=1, env={"WARMCONTAINER_SNAPSHOT_MAX_SIZE": "64M"})
    assert named in done.stderr
    assert f"start {last_start}:" in done.stderr and f"start {last_start + 1}" not in done.stderr
    assert listed() == []
    assert docker("ps", "-aq", f"--filter=ancestor={server}") == ""


@pytest.mark.parametrize(
    ("holders", "is_kept"),
    [
        ("{own} 1000\nanother-job {large}", True),
        ("{own} {large}\nanother-job 1000", False),
        ("unknown-pid {large}", False),
    ],
    ids=["another job grows", "it is large", "the driver does not name it"],
)
def test_room_is_judged_by_its_own_gpu_memory(wc, gpu, server, start, holders, is_kept):
    own = os.urandom(6).hex()
    holders = holders.format(own=own, large=60 << 30)
    setup = f"open('/proc/self/comm', 'w').write('{own}')\n"
    setup += f"print({holders!r}, file=open('/usr/local/nvidia/memory', 'w'), flush=True)"
    line = ["--network=none", *snapshots.driver_flags(gpu.folder), f"-eSETUP={setup}", server]
    limit = {"WARMCONTAINER_SNAPSHOT_MAX_SIZE": "1G"}
    done = wc("snapshot", *READY, *line, status=int(not is_kept), env=limit)
    assert ("it needs about 60" in done.stderr) != is_kept


def test_a_program_that_hangs_once_restored_is_not_kept(wc, server):
    hang = f"lambda *_: not ({IS_PROOF} and time.sleep(999))"
    setup = f"-eSETUP=http.server.HTTPServer.verify_request = {hang}"
    line = ["--timeout=8s", "--ready=http://localhost:8080/", "--network=none", setup, server]
    assert "restored, it does not answer its --ready" in wc("snapshot", *line, status=1).stderr


def test_a_restore_that_is_not_fast_enough_is_not_kept(wc, server):
    env = {"WARMCONTAINER_SNAPSHOT_SPEEDUP": "999999"}
    assert "a restore takes" in wc("snapshot", *READY, server, status=1, env=env).stderr


WITH_TOO_LONG_A_DELAY = """
from warmcontainer.__main__ import main
from warmcontainer.snapshot.starts import Starts
halt = Starts._halt
Starts._halt = lambda self: halt(self)._replace(delay_s=999)
main()
"""
"""warmcontainer as on a busy host, where the tracer's estimate of its delay exceeds the start."""


def test_a_speedup_of_0_keeps_any_without_a_further_start(server):
    wc = runner([sys.executable, "-c", WITH_TOO_LONG_A_DELAY])
    done = wc("snapshot", "--json", *READY, server, env={"WARMCONTAINER_SNAPSHOT_SPEEDUP": "0"})
    assert "as the proof" in done.stderr
    assert "as usual" not in done.stderr.partition("as the proof")[2]
    assert json.loads(done.stdout)["cached_seconds"] == 0


def test_the_lines_obstacles_are_named_at_once(wc, image):
    said = wc(
        "snapshot",
        "--pid=host",
        "--cap-add=SYS_ADMIN",
        "-v/dev/shm:/dev/shm",
        image,
        "true",
        status=1,
    ).stderr
    problems, _, cures = said.partition("Fix:")
    assert all(flag in problems for flag in ("--pid=host", "SYS_ADMIN", "/dev/shm"))
    assert all(cure in cures for cure in ("leave that out", "use --shm-size"))


def test_a_forgotten_probe_is_noticed(wc, server):
    said = wc("snapshot", "--timeout=100s", "--network=none", server, status=1).stderr
    assert "warning: it listens on port 8080" in said and "Fix: add --ready tcp:8080" in said


def test_a_port_that_opens_before_its_worker_is_waited_for(wc, server, start):
    early = "serve = http.server.HTTPServer.serve_forever\n"
    early += (
        "def late(self): __import__('select').select([self], [], []); time.sleep(1); serve(self)\n"
    )
    line = ["--network=none", f"-eSETUP={early}http.server.HTTPServer.serve_forever = late", server]
    wc("snapshot", "--ready=tcp:8080", *line)
    container, _ = start(*line)
    assert ask(container) and "starting" not in logs(container)
