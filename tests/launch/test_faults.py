"""Under each fault the container runs or the error is clear, and the next command just works."""

import os
import pwd
import shutil
import struct
import subprocess
import zlib

import pytest
import zstandard

from tests.support.caches import RUN, listed, read, repository, write
from tests.support.images import docker
from tests.support.proxy import engine_proxy
from tests.support.stand_in import helpers_of, wait_for
from tests.support.workloads import JAX

CUDA, TRITON = "CUDA_CACHE_PATH", "TRITON_CACHE_DIR"


def assert_it_caches(wc, image, **options):
    wc(*RUN, image, *write(TRITON, "again"), **options)
    assert wc(*RUN, image, *read(TRITON, "again"), **options).stdout == "compiled\n"


def assert_it_runs_uncached(wc, image, cause):
    done = wc(*RUN, image, "sh", "-c", "echo ${CUDA_CACHE_PATH-plain}; exit 6", status=6)
    (warning,) = done.stderr.splitlines()
    assert done.stdout == "plain\n"
    assert cause in warning


@pytest.fixture
def small_disk(store_path):
    if os.geteuid() != 0:
        pytest.skip("mounting a small filesystem needs root")
    store_path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", store_path], check=True)
    yield store_path
    subprocess.run(["umount", "-l", store_path], check=True)


def test_a_full_disk(wc, make_image, small_disk):
    kept, hog = make_image(), make_image()
    wc(*RUN, kept, *write("CUDA_CACHE_PATH"))
    wc(*RUN, hog, "sh", "-c", "head -c 9000000 /dev/zero > $CUDA_CACHE_PATH/hog", status=1)
    assert_it_runs_uncached(wc, kept, "No space left on device")
    assert "No space left on device" in wc("warm", kept, status=1).stderr
    wc("cache", "rm", hog)
    assert wc(*RUN, kept, *read("CUDA_CACHE_PATH")).stdout == "compiled\n"


def test_an_unwritable_store(wc, image, small_disk):
    subprocess.run(["mount", "-o", "remount,size=2g", small_disk], check=True)
    wc(*RUN, "--warm-no-precompile", image, *write(TRITON))
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert_it_runs_uncached(wc, image, "Read-only file system")
    assert "Read-only file system" in wc("cache", "rm", image, status=1).stderr
    assert listed(wc)[repository(image)]["kinds"] == {"triton": 9}


@pytest.mark.docker_cli
@pytest.mark.skipif(os.geteuid() != 0, reason="a private mount needs root")
def test_a_store_that_the_engine_cannot_reach(program, image, store_path):
    store_path.mkdir()
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', store_path]
    words = [*hidden, *program, *RUN, image, "echo", "ran"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.stdout, list(store_path.iterdir())) == ("ran\n", [])
    assert "cannot reach the store" in done.stderr


def test_a_store_deleted_under_a_running_container(wc, image, store_path):
    container = wc("run", "-d", "--network=none", image, "sleep", "100").stdout.strip()
    shutil.rmtree(store_path, ignore_errors=True)
    assert_it_caches(wc, image)
    assert docker("exec", container, "echo", "alive") == "alive"


@pytest.mark.parametrize(
    "damage", [b"", b"\xff{", b"[1, 2]", b'{"name": 5, "identity": 1}', b"null"]
)
def test_damaged_metadata_loses_no_entry(wc, image, store_path, tmp_path, damage):
    (tmp_path / "warmcontainer.yaml").write_text("jobs: 2\n")
    wc(*RUN, "--warm-up=true", image, *write(TRITON))
    for path in store_path.rglob("*"):
        if path.is_file() and "data" not in path.relative_to(store_path).parts:
            path.write_bytes(damage)
    assert len(listed(wc)) == 1
    wc("cache", "prune")
    wc("warm", "--all")
    assert wc(*RUN, "--warm-up=true", image, *read(TRITON)).stdout == "compiled\n"
    assert listed(wc)[repository(image)]["kinds"] == {"triton": 9}


@pytest.mark.parametrize(
    "damage",
    ["rm index", ": > index", "chmod 600 index", "rm index; mkfifo index", "rm index; mkdir index"],
)
def test_a_bad_driver_index_is_rebuilt_around_the_entries(wc, image, store_path, damage):
    script = f"cd ${CUDA}; head -c 128 /dev/urandom > 5/8/fe5ec2769d4dcf; {damage}"
    wc(*RUN, image, "sh", "-c", script)
    shown = wc(
        *RUN, "-u", "7", image, "sh", "-c", f"cd ${CUDA}; test -w index && cat index", text=False
    )
    assert struct.unpack("<IIQQQ", shown.stdout) == (0x41, 1, 100, 0x58FE5EC2769D4DCF, 100)


def test_a_store_of_a_newer_format_is_left_alone(wc, image, store_path):
    wc(*RUN, "--warm-no-precompile", image, *write(TRITON))
    (store_path / "format").write_text("2\n")
    before = {path: path.stat().st_mtime_ns for path in store_path.rglob("*")}
    assert_it_runs_uncached(wc, image, "upgrade warmcontainer")
    for words in (
        ["cache", "ls"],
        ["cache", "prune", "--max-size=0"],
        ["cache", "rm", image],
        ["warm", image],
    ):
        assert "has format 2" in wc(*words, status=1).stderr
    assert {path: path.stat().st_mtime_ns for path in store_path.rglob("*")} == before


@pytest.mark.docker_cli
@pytest.mark.parametrize("moment", [b"/info", b"HEAD /v", b"/export"])
def test_the_engine_stopping_mid_command(wc, image, store_path, tmp_path_factory, moment):
    with engine_proxy(tmp_path_factory.mktemp("e") / "s", stop_at=moment) as url:
        assert "container engine" in wc("warm", image, status=1, env={"DOCKER_HOST": url}).stderr
    assert_it_caches(wc, image)
    wait_for(lambda: not helpers_of(store_path))
    assert docker("ps", "-aq", "--filter", f"ancestor={image}") == ""
    assert list((store_path / "scratch").iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "said"),
    [("fails", "NVML failed"), ("crashes", "NVML crashed"), ("hangs", "did not answer")],
)
def test_nvml_at_fault(wc, gpu, image, fault, said):
    gpu.change(nvml=fault)
    assert said in wc("run", *gpu.flags, image, *write(TRITON)).stderr
    assert wc("run", *gpu.flags, image, *read(TRITON)).stdout == "compiled\n"


def test_a_stale_extension_lock_is_cleared_only_when_nothing_uses_the_cache(wc, image, monkeypatch):
    monkeypatch.setenv("WARMCONTAINER_ENABLE", "torch-extensions")
    script = "cd $TORCH_EXTENSIONS_DIR; mkdir op; touch op/op.so op/lock; sleep 100"
    builder = wc("run", "-d", "--network=none", image, "sh", "-c", script).stdout.strip()
    show = (*RUN, image, "sh", "-c", "ls $TORCH_EXTENSIONS_DIR/op || true")
    wait_for(lambda: wc(*show).stdout.split() == ["lock", "op.so"])
    assert wc(*show).stdout.split() == ["lock", "op.so"]
    docker("kill", builder)
    docker("wait", builder)
    assert wc(*show).stdout.split() == ["op.so"]


def test_a_truncated_jax_entry_is_removed_so_that_jax_replaces_it(wc, jax_image, store_path):
    words = [*RUN, "--warm-no-precompile", jax_image, "python3", "-c", JAX]
    wc(*words)
    entries = sorted(store_path.glob("caches/*/tag-*/data/jax/*-cache"))
    before = [entry.stat().st_mtime_ns for entry in entries[1:]]
    os.truncate(entries[0], entries[0].stat().st_size // 2)
    assert "Error reading" not in wc(*words).stderr
    replaced = entries[0].read_bytes()
    # JAX uses zstd where Python has it, from 3.14 on.
    assert (zlib if replaced.startswith(b"\x78") else zstandard).decompress(replaced)
    assert [entry.stat().st_mtime_ns for entry in entries[1:]] == before


HOSTILE = """
    cd $TRITON_CACHE_DIR
    echo good > good; ln -s OUTSIDE folder; ln -s OUTSIDE/secret file; mkfifo pipe
    truncate -s 900G sparse
    (for i in $(seq 1500); do mkdir d; cd -P d; done; echo deep > f)
    cd $CUDA_CACHE_PATH; rm -r 0 index; ln -s OUTSIDE 0; ln -s OUTSIDE/secret index; mkfifo 1/1/abc
    mkfifo $JAX_COMPILATION_CACHE_DIR/x-cache; ln -s OUTSIDE $TORCH_EXTENSIONS_DIR/op
    rmdir $CUPY_CACHE_DIR; ln -s OUTSIDE $CUPY_CACHE_DIR
"""


def test_what_a_container_plants_never_leads_the_host_outside(
    wc, image, store_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("WARMCONTAINER_ENABLE", "torch-extensions,cupy")
    outside = tmp_path / "outside"
    outside.mkdir(0o700)
    for name in ("secret", "lock"):
        (outside / name).write_text("private" * 9000)

    def state():
        return {p: (p.stat().st_mode, p.stat().st_ctime_ns) for p in (outside, *outside.rglob("*"))}

    before = state()
    wc(*RUN, image, "sh", "-c", HOSTILE.replace("OUTSIDE", str(outside)))
    assert listed(wc)[repository(image)]["kinds"] == {"triton": 5}
    assert wc(*RUN, image, *read(TRITON, "good")).stdout == "good\n"
    wc("verify", "--network=none", image, "true")
    wc("cache", "rm", image)
    assert state() == before
    assert [*store_path.glob("caches/*"), *store_path.glob("scratch/*")] == []


@pytest.mark.parametrize("name", ["with space", "a,b", 'co:lon,"quote"', "größe 缓存 $HOME"])
def test_store_paths_with_odd_characters(wc, image, tmp_path, monkeypatch, name):
    monkeypatch.setenv("WARMCONTAINER_HOME", str(tmp_path / name))
    assert_it_caches(wc, image)
    assert list((tmp_path / name).glob("caches/*/tag-*/data/triton/again"))
    wc("cache", "rm", image)


def test_with_home_unset_the_passwd_entry_gives_the_store(wc, monkeypatch):
    home = pwd.getpwuid(os.geteuid()).pw_dir
    for name in ("HOME", "WARMCONTAINER_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert os.path.realpath(f"{home}/.cache/warmcontainer") in wc("config").stdout


def test_an_untrusted_checkout_has_no_say_until_it_is_trusted(wc, image, tmp_path):
    for module in ("json", "ctypes", "select", "warmcontainer"):
        (tmp_path / f"{module}.py").write_text("open('ran-on-host', 'w')")
    config = tmp_path / "warmcontainer.yaml"
    config.write_text("warm_up: echo from-config\nkinds: {mine: {variable: MINE}}\nname: shared\n")
    words = [*RUN, image, "sh", "-c", "echo ${MINE-unset}"]
    done = wc(*words)
    assert (done.stdout, "from-config" in done.stderr) == ("unset\n", False)
    assert "ignoring kinds, name, warm_up" in done.stderr
    wc("config", "trust")
    done = wc(*words)
    assert done.stdout == "/var/cache/warmcontainer/image/mine\n"
    assert "from-config" in done.stderr
    config.write_text(config.read_text() + "from: 127.0.0.1:9/caches\n")
    assert "ignoring from, kinds" in wc(*words).stderr
    assert not (tmp_path / "ran-on-host").exists()


def test_a_broken_config_does_not_stop_the_container(wc, image, tmp_path):
    (tmp_path / "warmcontainer.yaml").write_text("quiet: true\nwarmup: x\n")
    assert_it_runs_uncached(wc, image, "line 2: unknown key 'warmup'. Fix: did you mean 'warm_up'?")


def test_prune_clears_a_half_written_record(wc, image, store_path):
    wc(*RUN, image, "true")
    left = next(store_path.glob("caches/*")) / "cache.json.0123abcd.tmp"
    left.touch()
    os.utime(left, (0, 0))
    wc("cache", "prune")
    assert not left.exists()
