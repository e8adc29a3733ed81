"""Runs that work under Docker, and caches that could hurt the next one."""

import os
import subprocess

import pytest

from tests.support import app_images, images
from tests.support.caches import RUN, WARM, listed, read, repository, write
from tests.support.images import docker
from tests.support.stand_in import helpers_of, wait_for
from tests.support.unprivileged import UID, unprivileged_user

TRITON = "TRITON_CACHE_DIR"


@pytest.fixture
def app_image(new_tag, tmp_path):
    def build(*changes):
        app_images.app_image(tmp_path, tag := new_tag(), *changes)
        return tag

    return build


def test_a_cache_below_the_home_leaves_it_the_users(wc, app_image, new_tag):
    image = app_image("USER app", f"ENV {TRITON}=/home/app/.cache/triton")
    script = ("sh", "-c", f"mkdir -p ~/.cache/huggingface && {read(TRITON)[2]}")
    wc(*WARM, image, *write(TRITON))
    assert wc(*RUN, image, *script).stdout == "compiled\n"
    wc("bake", "--from-store", image, "--tag", baked := new_tag())
    assert docker(*RUN, baked, *script) == "compiled"


@pytest.mark.parametrize(
    ("changes", "flags", "script"),
    [
        ([f"ENV {TRITON}=/root/.cache/triton"], [], "rm -rf /root/.cache"),
        ([f"ENV {TRITON}=/root/.cache/triton"], [], f"rm -rf ${TRITON}"),
        ([], ["-w", "/app", "-e", "NUMBA_CACHE_DIR=cache"], "mkdir cache"),
        ([f"ENV {TRITON}=/own"], ["-u", "1000"], "chmod 700 /own"),
        ([], ["-e", "NUMBA_CACHE_DIR=/scratch"], "ls /scratch; touch /scratch/unrelated"),
        ([f"ENV {TRITON}=/workspace/tc"], ["-v", "HOST:/data"], f"cat ${TRITON}/mine"),
        ([], ["-e", f"{TRITON}=/workspace/tc", "-v", "HOST:/data:ro"], "cat /data/tc/mine"),
        ([], ["-e", f"{TRITON}=/data/tc", "-v", "HOST:/workspace"], "cat /data/tc/mine"),
        ([], ["-e", f"{TRITON}=/file/below", "-e", "CUDA_CACHE_PATH=/file/nv"], "echo ran"),
        ([], ["-v", "HOST:/var/cache"], "ls /var/cache"),
        ([], ["-v", "HOST:/root/.cache"], "cat ${VLLM_CACHE_ROOT:-$HOME/.cache/vllm}/mine"),
    ],
)
def test_what_works_under_docker_works_the_same(wc, app_image, tmp_path, changes, flags, script):
    images.write_files(tmp_path / "host", {"tc/mine": "mine\n", "vllm/mine": "mine\n"})
    flags = [flag.replace("HOST", str(tmp_path / "host")) for flag in flags]
    line = [*RUN, *flags, app_image(*changes), "sh", "-c", script]
    expected = docker(*line)
    assert [wc(*line).stdout.strip() for _ in range(2)] == [expected] * 2


def test_what_an_images_own_path_held_moves_to_the_usual_place(wc, app_image):
    image = app_image(f"ENV {TRITON}=/opt/triton")
    wc(*RUN, image, *write(TRITON), env={"WARMCONTAINER_ENABLE": "triton"})
    assert wc(*RUN, image, *read(TRITON)).stdout == "compiled\n"


def test_a_prune_while_the_engine_is_down_leaves_a_service_able_to_restart(wc, image):
    name = repository(image)
    wc("run", "--network=none", f"--name={name}", "-u", "1000", image, *write(TRITON))
    wc("cache", "prune", "--max-size=0", env={"DOCKER_HOST": "unix:///no/engine.sock"})
    assert not any(cache["size_bytes"] for cache in listed(wc).values())
    docker("start", "-a", name)


def test_the_image_can_be_removed_while_it_is_being_scanned(wc, make_image, store_path):
    image = make_image()
    script = "dd if=/dev/zero of=/large bs=1M count=1200"
    container = docker("run", "-d", "--network=none", image, "sh", "-c", script)
    docker("wait", container)
    docker("commit", container, image)
    docker("rm", container)
    wc(*RUN, image, "sh", "-c", "sleep 3")
    docker("rmi", image)
    wait_for(lambda: not helpers_of(store_path))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_with_a_users_home_leaves_nothing_in_it(wc, image, tmp_path, own_program):
    (home := tmp_path / "home").mkdir()
    os.chown(home, UID, UID)
    done = wc("config", env={"HOME": str(home), "WARMCONTAINER_HOME": "", "XDG_CACHE_HOME": ""})
    assert os.path.expanduser("~root/.cache/warmcontainer") in done.stdout
    with unprivileged_user(own_program) as (program, store):
        store.mkdir(0o700, parents=True)
        done = subprocess.run([*program, *RUN, image, "true"], capture_output=True, text=True)
    assert (done.returncode, "belongs to uid 0" in done.stderr) == (0, True)


def test_a_committed_container_runs_as_another_uid_in_the_documented_ways(wc, image, new_tag):
    name = repository(image)
    wc("run", "--network=none", f"--name={name}", image, "true")
    docker("commit", name, committed := new_tag())
    script = ("sh", "-c", f"mkdir -p ${TRITON} && {write(TRITON)[2]}")
    wc(*RUN, "-u", "77", committed, *script)
    docker(*RUN, "-u", "77", "--tmpfs=/var/cache:exec,uid=77", committed, *script)


def test_an_image_with_inductor_baked_in_names_its_user(wc, image, new_tag):
    wc(*WARM, image, *write("TORCHINDUCTOR_CACHE_DIR"))
    wc("bake", "--from-store", "--same-hardware", image, "--tag", baked := new_tag())
    assert docker(*RUN, "-u", "77", baked, "printenv", "USER") == "root"


def test_a_link_named_docker_finds_the_real_one(own_program, image, tmp_path):
    (tmp_path / "docker").symlink_to(own_program[0])
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    line = ["docker", *RUN, image, "printenv", TRITON]
    assert subprocess.check_output(line, env=env, timeout=30).startswith(b"/var/cache/")


def test_triton_entries_that_were_cut_off_are_removed(wc, image):
    fill = """cd $TRITON_CACHE_DIR; for key in INTACT EMPTY CUT BINARY; do mkdir $key
        echo code > $key/a.cubin; echo '{"name": "a"}' | tee $key/a.json > $key/__grp__a.json; done
        : > EMPTY/__grp__a.json; printf '{"na' > CUT/a.json; : > BINARY/a.cubin"""
    wc(*RUN, image, "sh", "-c", fill)
    left = wc(*RUN, image, "sh", "-c", f"cd ${TRITON}; ls */*").stdout.split()
    assert left == ["INTACT/__grp__a.json", "INTACT/a.cubin", "INTACT/a.json"]


@pytest.mark.parametrize("as_root", [True, False])
def test_what_a_root_exec_wrote_is_the_services_to_use(own_program, image, as_root):
    with unprivileged_user(own_program) as (unprivileged, _):
        line = [*(own_program if as_root else unprivileged), *RUN, "-u", "app"]
        service = subprocess.check_output([*line, "-d", image, "sleep", "60"], text=True).strip()
        script = "cd $OPTIX_CACHE_PATH; t=$(mktemp -p .); echo compiled > $t; mv $t entry"
        docker("exec", "-u", "root", service, "sh", "-c", script)
        docker("rm", "-f", service)
        assert subprocess.check_output([*line, image, *read("OPTIX_CACHE_PATH")]) == b"compiled\n"


def test_rebuilds_of_one_repository_stay_under_the_limit(wc, make_image, new_tag, store_path):
    tag, limit = new_tag(), {"WARMCONTAINER_MAX_SIZE": "5M"}
    fill = ("sh", "-c", "dd if=/dev/urandom of=$OPTIX_CACHE_PATH/entry bs=1M count=2")
    builds = []
    for build in range(8):
        builds.append(docker("images", "-q", make_image(files={"build": str(build)}, tag=tag)))
        wc(*RUN, tag, *fill, env=limit)
        if build == 0:
            service = wc(*RUN, "-d", tag, "sleep", "200", env=limit).stdout.strip()

    def is_trimmed():
        wc(*RUN, tag, "sleep", "1", env=limit)
        return len(list(store_path.glob("caches/*/*/data/*/entry"))) == 2

    wait_for(is_trimmed, 30)
    check = ("sh", "-c", "wc -c < $OPTIX_CACHE_PATH/entry")
    assert docker("exec", service, *check) == wc(*RUN, tag, *check).stdout.strip() == "2097152"
    docker("rm", "-f", service)
    docker("rmi", *builds[:-1], check=False)
