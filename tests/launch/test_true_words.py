"""`verify` is right both ways, and `run` and `stats` say only what they know."""

import json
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


@pytest.mark.parametrize("other", ["none", "is running before", "comes and goes"])
def test_entries_are_blamed_on_the_workload_only_if_it_had_the_cache_alone(
    wc, make_image, tmp_path, other
):
    image, signs = make_image(), tmp_path / "signs"
    signs.mkdir()
    line = (f"-v{signs}:/signs", image, "sh", "-c")
    compiles = "echo x > $TRITON_CACHE_DIR/k"
    awaits_other = "touch /signs/began; until [ -e /signs/compiled ]; do sleep 0.1; done"
    if other == "is running before":
        awaits_verify = "until [ -e /signs/began ]; do sleep 0.1; done"
        wc(*RUN, "-d", *line, f"{awaits_verify}; {compiles}; touch /signs/compiled")
    with ThreadPoolExecutor() as pool:
        verified = pool.submit(misses, wc, *line, compiles if other == "none" else awaits_other)
        if other == "comes and goes":
            wait_for((signs / "began").exists)
            wc(*RUN, *line, compiles)
            (signs / "compiled").touch()
    reason = verified.result()["triton"]
    assert ("may not be this workload's" in reason) == (other != "none")
