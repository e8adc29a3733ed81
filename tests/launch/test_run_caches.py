"""What one container writes to a cache, and which later containers find it."""

import shlex

import pytest

from tests.support.caches import RUN, listed, read, repository, write
from tests.support.images import docker
from tests.support.stand_in import wait_for

VARIABLES = [
    "CUDA_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "JAX_COMPILATION_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "SGLANG_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "DG_JIT_CACHE_DIR",
    "WARP_CACHE_PATH",
    "OPTIX_CACHE_PATH",
    "MIOPEN_CUSTOM_CACHE_DIR",
]
CUDA, TRITON, PER_BUILD = "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"
DROP_PRIVILEGES = {"drop": '#!/bin/sh\nexec su app -p -c "$3"\n'}


def for_each(step, variables=VARIABLES):
    return ("sh", "-c", "; ".join(step(variable)[2] for variable in variables))


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ([], []),
        (["--user=1234"], []),
        (["--read-only"], []),
        (["--read-only", "--user=1234:1234", "--cap-drop=ALL"], []),
        ([], ["USER app"]),
        ([], ['ENTRYPOINT ["/drop"]']),
    ],
)
def test_every_cache_is_there_in_the_next_container(wc, make_image, flags, changes):
    image = make_image(*changes, files=DROP_PRIVILEGES)
    flags = [*flags, "--warm-enable=torch-extensions,cupy,numba,warp,vllm,sglang"]
    first = wc(*RUN, *flags, image, *for_each(write))
    second = wc(*RUN, *flags, image, *for_each(read))
    assert second.stdout.split() == ["compiled"] * len(VARIABLES)
    assert first.stderr == f"warmcontainer: cold: first run of {repository(image)}\n"
    assert second.stderr.startswith("warmcontainer: warm: ")
    assert second.stderr.count("\n") == 1


def test_who_shares_what(wc, make_image, new_tag):
    def finds(*words):
        return wc(*RUN, *words, *for_each(read, [CUDA, TRITON, PER_BUILD])).stdout.split()

    image = make_image()
    wc(*RUN, image, *for_each(write))
    assert finds("-u", "1234", image) == ["compiled", "missing", "missing"]
    assert finds(make_image()) == ["missing"] * 3
    other_tag = make_image(files={"x": "1"}, tag=new_tag("2", repository(image)))
    assert finds(other_tag) == ["compiled", "missing", "missing"]
    old_id = docker("images", "-q", image)
    assert finds(make_image(files={"x": "2"}, tag=image)) == ["compiled", "compiled", "missing"]
    docker("rmi", old_id, check=False)


def test_a_named_cache_is_shared_between_images(wc, make_image):
    wc(*RUN, "--warm-name", "team models", make_image(), *write(TRITON))
    assert wc(*RUN, "--warm-name=team models", make_image(), *read(TRITON)).stdout == "compiled\n"


def test_hosts_with_other_gpus_never_share_a_folder(wc, gpu, image):
    wc(*RUN, image, *for_each(write))
    gpu.change(archs="75")
    done = wc(*RUN, image, *for_each(read))
    assert set(done.stdout.split()) == {"missing"}
    assert "cold: other GPU architecture (sm_75; the cache is for sm_90)" in done.stderr


def test_variables_exported_on_the_host_do_not_matter(wc, image):
    shown = wc(*RUN, image, "printenv", "CUDA_CACHE_MAXSIZE", env={"CUDA_CACHE_MAXSIZE": "1"})
    assert shown.stdout == "4294967296\n"


@pytest.mark.parametrize("variable", [CUDA, TRITON])
def test_the_images_own_path_is_kept_warm_without_hiding_what_it_ships(wc, make_image, variable):
    image = make_image(f"ENV {variable}=/opt/mine", files={"opt/mine/a/b/c0": "shipped\n"})
    asked = {"WARMCONTAINER_ENABLE": "triton"}
    wc(*RUN, "-u", "1234", image, *write(variable), env=asked)
    script = f"cat ${variable}/entry ${variable}/a/b/c0 /opt/mine/a/b/c0"
    shown = wc(*RUN, "-u", "1234", image, "sh", "-c", script, env=asked).stdout
    assert shown.split() == ["compiled", "shipped", "shipped"]


def test_a_cache_that_the_image_ships_at_its_default_place_stays_in_use(wc, make_image):
    files = {"root/.triton/cache/k/kernel": "x", "root/.nv/ComputeCache/1/2/abc": "shipped\n"}
    script = "echo ${TRITON_CACHE_DIR-unset}; cat $CUDA_CACHE_PATH/1/2/abc"
    assert wc(*RUN, make_image(files=files), "sh", "-c", script).stdout == "unset\nshipped\n"


def test_a_uid_without_a_passwd_entry_gets_a_name_and_others_do_not(wc, image):
    names = [wc(*RUN, "-u", uid, image, "sh", "-c", "echo $USER").stdout for uid in ("77", "1000")]
    assert names == ["uid77\n", "\n"]


def test_a_cache_disabled_by_the_image_is_reported_even_when_quiet(wc, make_image):
    image = make_image("ENV CUDA_CACHE_DISABLE=1")
    assert "cold: cache disabled by CUDA_CACHE_DISABLE=1" in wc(*RUN, image, "true").stderr
    (line,) = wc(*RUN, "--warm-quiet", image, "true").stderr.splitlines()
    assert "warning: CUDA_CACHE_DISABLE=1 turns" in line


def test_a_throwaway_cache_is_empty_writable_and_forgotten(wc, image):
    wc(*RUN, image, *write(TRITON))
    script = f"{read(TRITON)[2]}; {write(TRITON, text='other')[2]}"
    assert wc(*RUN, "--warm-cold", image, "sh", "-c", script).stdout == "missing\n"
    assert wc(*RUN, image, *read(TRITON)).stdout == "compiled\n"


def test_a_dry_run_changes_nothing_and_prints_what_would_run(wc, image, store_path):
    words = [*RUN, "--warm-dry-run", "--warm-up=true", image, *read(CUDA)]
    printed = wc(*words).stdout
    assert not store_path.exists()
    wc(*RUN, image, *write(CUDA))
    assert wc(*words).stdout == printed
    wc(*RUN, image, *read(CUDA))  # Podman makes no missing folder, and one is this line's own.
    assert docker(*shlex.split(printed)[1:]) == "compiled"


def test_xla_flags_are_added_once_the_version_is_known(wc, make_image):
    packages = "usr/lib/python3/site-packages"
    files = {
        f"{packages}/tensorflow-2.17.1.dist-info/METADATA": "",
        f"{packages}/tensorflow/__init__.py": "",
    }
    image = make_image("ENV TF_XLA_FLAGS=--tf_xla_auto_jit=2", files=files)

    def flags():
        return wc(*RUN, image, "sh", "-c", "echo $TF_XLA_FLAGS, $XLA_FLAGS; sleep 2").stdout

    assert flags() == "--tf_xla_auto_jit=2,\n"
    folder = "/var/cache/warmcontainer/image/tensorflow-xla"
    wait_for(
        lambda: flags() == f"--tf_xla_auto_jit=2 --tf_xla_persistent_cache_directory={folder},\n"
    )


class TestWarmUp:
    def test_it_runs_once_as_the_same_user_and_keeps_off_stdout(self, wc, image, tmp_path):
        (tmp_path / "log").touch(0o666)
        (tmp_path / "log").chmod(0o666)
        warm_up = f"echo $(id -u) $A >> /log; echo noise; {write(TRITON)[2]}"
        flags = ["-v", f"{tmp_path}/log:/log", "-u", "1234", "-e", "A=b", "--cidfile=id"]
        for _ in range(2):
            (tmp_path / "id").unlink(missing_ok=True)
            assert (
                wc(*RUN, *flags, "--warm-up", warm_up, image, *read(TRITON)).stdout == "compiled\n"
            )
        assert (tmp_path / "log").read_text() == "1234 b\n"
        assert "noise" in wc(*RUN, "-u", "1234", "--warm-up=echo noise", image, "true").stderr

    def test_it_does_not_take_the_name_detaching_or_stdin(self, wc, image):
        name = repository(image)
        words = ["-d", "--name", name, "--restart=always", "--warm-up", shlex.join(write(CUDA))]
        wc("run", "--network=none", *words, image, "sleep", "100")
        assert docker("exec", name, *read(CUDA)) == "compiled"
        assert wc(*RUN, "-i", "--warm-up=cat", image, "cat", input="mine").stdout == "mine"

    def test_a_failure_is_a_warning_and_is_tried_again(self, wc, image):
        for _ in range(2):
            done = wc(*RUN, "--warm-up=exit 3;", image, "echo", "ran")
            assert done.stdout == "ran\n"
            assert "warning: the warm-up exited with status 3" in done.stderr

    def test_a_rebuild_repeats_it_only_if_its_work_was_lost(self, wc, make_image, new_tag):
        tag, ran = new_tag(), []
        for build in "12":
            make_image(files={"build": build}, tag=tag)
            for variable in (TRITON, PER_BUILD):
                name = f"--warm-name={variable}"
                done = wc(*RUN, name, "--warm-up", write(variable)[2], tag, "true")
                ran.append("running the warm-up" in done.stderr)
        assert ran == [True, True, False, True]


def test_ls_flags_a_cache_that_grows_on_every_run(wc, image):
    for number in range(3):
        wc(*RUN, image, *write(TRITON, f"pod-{number}"))
    cache = listed(wc)[repository(image)]
    assert (cache["runs"], cache["kinds"], cache["grows_every_run"]) == (3, {"triton": 27}, True)
    assert "grows on every run" in wc("cache", "ls").stderr
    wc(*RUN, image, "true")
    cache = listed(wc)[repository(image)]
    assert (cache["last_run_compiled"], cache["grows_every_run"]) == (False, False)
