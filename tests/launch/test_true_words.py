"""`verify` is right both ways, and `run` and `stats` say only what they know."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import images
from tests.support.caches import RUN, read, write
from tests.support.stand_in import wait_for

VERIFY = ("verify", "--json", "--network=none")


def compiles_into(folder, name="kernel"):
    return f"d={folder}; [ -f $d/{name} ] && echo hit || {{ mkdir -p $d; echo x > $d/{name}; }}"


def misses(wc, *line):
    done = wc(*VERIFY, *line, status=None)
    found = {miss["kind"]: miss["reason"] for miss in json.loads(done.stdout)["misses"]}
    assert done.returncode == bool(found)
    return found


@pytest.mark.parametrize(
    ("kind", "folder"),
    [
        ("tilelang", "${TILELANG_CACHE_DIR:-$HOME/.tilelang/cache}/0a"),
        ("aotautograd", "$TORCHINDUCTOR_CACHE_DIR/aotautograd/0a"),
    ],
)
def test_a_kind_that_is_off_is_a_miss_with_its_flag(wc, image, kind, folder):
    line = (image, "sh", "-c", compiles_into(folder))
    wc(*RUN, *line)
    assert f"--warm-enable {kind}" in misses(wc, *line)[kind]
    wc(*RUN, f"--warm-enable={kind}", *line)
    assert not misses(wc, f"--warm-enable={kind}", *line)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("triton", ("su", "-", "app", "-c", compiles_into("${TRITON_CACHE_DIR:-~/.triton/cache}"))),
        ("ov", ("sh", "-c", compiles_into("$HOME/.cache/ov/shaders"))),
        ("engines", ("sh", "-c", compiles_into("/srv/engines", "model.engine"))),
    ],
)
def test_the_config_line_of_a_stray_folder_keeps_it(wc, make_image, monkeypatch, name, command):
    entry = '#!/bin/sh\nchmod 777 /home/app; exec "$@"\n'
    line = (make_image('ENTRYPOINT ["/entry"]', files={"entry": entry}), *command)
    Path("own.yaml").write_text(misses(wc, *line)[name].rpartition("keeps it: ")[2])
    monkeypatch.setenv("WARMCONTAINER_CONFIG", "own.yaml")
    assert [wc(*RUN, *line).stdout for _ in range(2)] == ["", "hit\n"]
    assert not misses(wc, *line)


def test_logs_locks_downloads_outputs_and_unpacked_files_are_no_compile(wc, image):
    written = (
        "$FLASHINFER_WORKSPACE_BASE/flashinfer_jit.log",
        "$FLASHINFER_WORKSPACE_BASE/a.lock",
        "$VLLM_CACHE_ROOT/torch_compile_cache/ab/inductor_cache/k.cubin",
        "/root/.cache/huggingface/hub/model.bin",
        "/root/.cache/fontconfig/fonts",
        "/opt/venv/site-packages/new/_native.so",
        "/out/result.json",
    )
    steps = (f"mkdir -p {path.rpartition('/')[0]}; echo x >> {path}" for path in written)
    line = (image, "sh", "-c", "mkdir -p /root/.cache/empty/folder; " + "; ".join(steps))
    wc(*RUN, *line)
    assert not misses(wc, *line)


@pytest.mark.parametrize(
    ("variable", "own", "below"),
    [
        ("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "vllm"),
        ("TRITON_HOME", "TRITON_CACHE_DIR", ".triton/cache"),
    ],
)
def test_a_cache_behind_a_fallback_variable_is_left_alone(
    wc, image, tmp_path, variable, own, below
):
    images.write_files(tmp_path / "mine", {"other": ""})
    script = (
        f"mkdir -p ${{{own}:-/jit/{below}}}; cd ${{{own}:-/jit/{below}}}; test -f k || echo x > k"
    )
    line = (f"-e{variable}=/jit", f"-v{tmp_path}/mine:/jit", image, "sh", "-c", script)
    assert "your own mount" in str(misses(wc, *line))
    assert (tmp_path / "mine" / below / "k").exists() and not misses(wc, *line)


@pytest.mark.parametrize("variable", ["MIOPEN_USER_DB_PATH", "__GL_SHADER_DISK_CACHE_PATH"])
def test_search_results_and_shaders_are_kept(wc, image, variable):
    wc(*RUN, image, *write(variable))
    assert wc(*RUN, image, *read(variable)).stdout == "compiled\n"


@pytest.mark.parametrize("row", ["{path: relative}", "{path: /a, variable: A}", "{}"])
def test_a_wrong_kind_names_its_line(wc, row):
    Path("warmcontainer.yaml").write_text(f"quiet: true\nkinds: {{sim: {row}}}\n")
    assert "line 2" in wc("config", status=1).stderr


def test_every_start_is_warm_a_miss_or_unknown(wc, make_image):
    image = make_image()
    commands = [("true",), write("TRITON_CACHE_DIR"), write("FLASHINFER_WORKSPACE_BASE")]
    said = [wc(*RUN, image, *command).stderr for command in commands]
    make_image(files={"new": "code"}, tag=image)
    said.append(wc(*RUN, image, "true").stderr)
    assert [line.split(": ")[1] for line in said] == ["cold", "unknown", "warm", "incomplete"]
    [row] = json.loads(wc("stats", "--json").stdout)["caches"]
    assert (row["starts"], row["warm_starts"], row["unknown_starts"]) == (4, 1, 1)
    assert row["misses"] == {"first-run": 1, "partly-rebuilt": 1}


AWAITS_OTHER = "touch /signs/began; until [ -e /signs/compiled ]; do sleep 0.1; done"


@pytest.fixture
def misses_beside(wc, make_image, tmp_path):
    """Verify a script, while another container on its cache runs another. Counts the starts."""
    image, signs = make_image(), tmp_path / "signs"
    signs.mkdir()
    signs.chmod(0o777)

    def misses_beside(own, other, *flags, before="true", is_running=False):
        line = (*flags, f"-v{signs}:/signs", image, "sh", "-c")
        wc(*RUN, *line, before)
        other = f"until [ -e /signs/began ]; do sleep 0.1; done; {other}; touch /signs/compiled"
        if is_running:
            wc(*RUN, "-d", *line, other)
        with ThreadPoolExecutor() as pool:
            own = f"echo >> /signs/starts; {AWAITS_OTHER}; {own}"
            verified = pool.submit(misses, wc, *line, own)
            if not is_running:
                wait_for((signs / "began").exists)
                wc(*RUN, *line, other)
        return verified.result(), len((signs / "starts").read_text())

    return misses_beside


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("user", ["0", "1234"])
def test_what_another_container_compiles_is_no_miss(misses_beside, is_running, user):
    own = compiles_into("$TRITON_CACHE_DIR/own") + "; echo >> $TRITON_CACHE_DIR/own/hits.log"
    other = compiles_into("$TRITON_CACHE_DIR/other")
    found = misses_beside(own, other, f"--user={user}", before=own, is_running=is_running)
    assert found == ({}, 2)


def test_a_miss_beside_another_container_names_only_the_workloads_kind(misses_beside):
    own, other = compiles_into("$TRITON_CACHE_DIR/a"), compiles_into("$TORCHINDUCTOR_CACHE_DIR/a")
    found, _ = misses_beside(own, other)
    assert found == {"triton": "it was empty; fill it with `warmcontainer warm`"}


def test_the_copy_has_old_entries_with_their_times_and_no_locks(misses_beside):
    old = "cd $TRITON_CACHE_DIR; echo true > k.so; chmod +x k.so; touch -t 200101010000 k.so"
    is_second = "[ $(wc -l < /signs/starts) = 2 ]"
    is_as_before = '[ "$(ls)" = k.so ] && ./k.so && [ $(date -r k.so +%Y) = 2001 ]'
    own = f"cd $TRITON_CACHE_DIR; if {is_second}; then {is_as_before}; fi"
    other = "cd $TRITON_CACHE_DIR; echo x > new; touch lock"
    assert misses_beside(own, other, before=old) == ({}, 2)


def test_another_containers_entry_in_the_drivers_cache_is_no_miss(misses_beside):
    own = "cd $CUDA_CACHE_PATH; test -f a/b/1 && test -f index"
    before, other = (f"echo x > $CUDA_CACHE_PATH/a/b/{name}" for name in "12")
    assert misses_beside(own, other, before=before) == ({}, 2)


def test_a_workload_that_cannot_be_repeated_leaves_the_entries_in_doubt(misses_beside):
    found, _ = misses_beside("mkdir /signs/once", compiles_into("$TRITON_CACHE_DIR/a"))
    assert "may not be this workload's" in found["triton"]


def test_a_cache_too_large_to_copy_leaves_the_entries_in_doubt(misses_beside, tmp_path):
    sparse_log = f"truncate -s {shutil.disk_usage(tmp_path).total} $TRITON_CACHE_DIR/build.log"
    found, starts = misses_beside("true", f"{compiles_into('$TRITON_CACHE_DIR')}; {sparse_log}")
    assert "may not be this workload's" in found["triton"] and starts == 1


@pytest.mark.parametrize("change", ["echo longer > k.so", "rm k.so"])
def test_an_old_entry_that_the_other_changed_leaves_a_miss_in_doubt(misses_beside, change):
    own = compiles_into("$TRITON_CACHE_DIR", "k.so")
    found, _ = misses_beside(own, f"cd $TRITON_CACHE_DIR; {change}", before=own)
    assert "may not be this workload's" in found["triton"]


def test_a_workload_starts_once_if_the_other_container_adds_nothing(misses_beside):
    assert misses_beside("true", "true", is_running=True) == ({}, 1)


def test_a_workload_with_the_cache_to_itself_starts_once(wc, make_image, tmp_path):
    script = f"echo >> /out/starts; {compiles_into('$TRITON_CACHE_DIR/a')}"
    found = misses(wc, f"-v{tmp_path}/out:/out", make_image(), "sh", "-c", script)
    assert list(found) == ["triton"] and (tmp_path / "out/starts").read_text() == "\n"
