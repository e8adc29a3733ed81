"""Kinds that could serve stale code are off, and safer than a mount by hand once enabled."""

import os
import time

import pytest

import warmcontainer
from tests.support import images
from tests.support.caches import RUN, read, write
from warmcontainer.planner import kinds
from warmcontainer.prepare import mounted_files

NUMBA, VLLM = "NUMBA_CACHE_DIR", "VLLM_CACHE_ROOT"
ENABLED = (*RUN, "--warm-enable", "numba")
AUTOGRAD = "TORCHINDUCTOR_CACHE_DIR/aotautograd"


def variables(wc, *words):
    return {line.partition("=")[0] for line in wc(*RUN, *words, "env").stdout.splitlines()}


def test_no_unchecked_kind_and_no_switch_that_changes_behaviour_is_set(wc, image):
    unchecked = {k.variable for k in kinds.KINDS if k.safety is kinds.Safety.UNCHECKED}
    switches = {"TRITON_CACHE_AUTOTUNING", "TORCHINDUCTOR_FX_GRAPH_CACHE"}
    assert NUMBA in unchecked and not variables(wc, image) & (unchecked | switches)
    assert "TRITON_CACHE_AUTOTUNING" in variables(wc, "--warm-enable=triton-autotune", image)


def test_autograd_is_kept_only_when_enabled(wc, image):
    line = (image, "sh", "-c", f"cat ${AUTOGRAD}/entry; echo old > ${AUTOGRAD}/entry")
    assert [wc(*RUN, *line).stdout for _ in range(2)] == ["", ""]
    enabled = (*RUN, "--warm-enable=aotautograd")
    assert [wc(*enabled, *line).stdout for _ in range(2)] == ["", "old\n"]
    assert wc(*RUN, *line).stdout == ""


def test_autograd_is_not_kept_in_a_volume_over_all_caches(wc, image, tmp_path):
    script = f"mkdir -p ${AUTOGRAD}; cat ${AUTOGRAD}/entry; echo old > ${AUTOGRAD}/entry"
    (tmp_path / "mine").mkdir()
    line = (*RUN, f"-v{tmp_path}/mine:{kinds.ROOT}", image, "sh", "-c", script)
    assert [wc(*line).stdout for _ in range(2)] == ["", ""]
    assert "TORCHINDUCTOR" not in wc("generate", "dockerfile", image, "--framework=pytorch").stdout


def test_stdin_and_mounted_weights_cost_no_cache(wc, image, tmp_path):
    images.write_files(tmp_path, {"weights/model.safetensors": "w"})
    wc(*RUN, image, *write(VLLM))
    flags = ("-i", f"-v{tmp_path}/weights:/models", "-w", "/models")
    assert variables(wc, *flags, image) == variables(wc, image)
    done = wc(*RUN, *flags, image, *read(VLLM))
    assert done.stdout == "compiled\n" and "left out" not in done.stderr


def test_vllm_ends_with_its_build(wc, make_image):
    image = make_image()
    wc(*RUN, image, *write(VLLM))
    make_image(files={"new": "code"}, tag=image)
    assert wc(*RUN, image, *read(VLLM)).stdout == "missing\n"


@pytest.mark.parametrize("way", ["--trust-remote-code", "plug-in", "checkout"])
def test_vllm_is_unchecked_where_other_code_comes_in(wc, image, tmp_path, way):
    images.write_files(tmp_path, {"src/serve.py": "", "checkout/vllm/__init__.py": ""})
    flags = {"plug-in": ["-eVLLM_PLUGINS=mine"], "checkout": [f"-v{tmp_path}/checkout:/work"]}
    line = (*flags.get(way, [f"-v{tmp_path}/src:/src"]), image)
    wc(*RUN, image, *write(VLLM, text="own"))
    done = wc(*RUN, *line, *read(VLLM), way)
    assert done.stdout == "missing\n" and "--warm-enable vllm" in done.stderr
    wc(*RUN, "--warm-enable=vllm", *line, *write(VLLM, text="other"), way)
    assert wc(*RUN, "--warm-enable=vllm", *line, *read(VLLM), way).stdout == "other\n"
    assert wc(*RUN, image, *read(VLLM)).stdout == "own\n"


def test_an_enabled_kind_misses_on_edited_code_and_not_on_new_outputs(wc, image, tmp_path):
    def edit(text):
        images.write_files(tmp_path, {"src/deep/model.py": text})
        os.utime(tmp_path / "src/deep/model.py", (1e9, 1e9))

    line = (*ENABLED, f"-v{tmp_path}/src:/src", image)
    edit("N = 1")
    wc(*line, *write(NUMBA))
    images.write_files(tmp_path, {"src/out/weights.pt": "new", "src/log.txt": "new"})
    assert [wc(*line, *read(NUMBA)).stdout for _ in range(3)] == ["compiled\n"] * 3
    edit("N = 2")
    assert wc(*line, *read(NUMBA)).stdout == "missing\n"
    edit("N = 1")
    assert wc(*line, *read(NUMBA)).stdout == "compiled\n"


def test_folders_that_have_not_changed_are_not_listed_again(tmp_path, image, monkeypatch):
    images.write_files(tmp_path, {"src/a.py": "", "src/data/0.jpg": "", "src/out/0.txt": ""})
    monkeypatch.setattr(mounted_files, "_SETTLED_S", 0)
    arguments = {"volumes": [f"{tmp_path}/src:/src"], "warm_enable": ["numba"]}
    time.sleep(0.05)
    assert NUMBA in warmcontainer.plan(image, **arguments).environment
    listed, read_folder = [], mounted_files._read_folder
    monkeypatch.setattr(mounted_files, "_read_folder", lambda f: listed.append(f) or read_folder(f))
    (tmp_path / "src/out/1.txt").touch()
    warmcontainer.plan(image, **arguments)
    assert listed == [f"{tmp_path}/src/out"]


def test_a_kind_is_suggested_only_on_a_sign_of_its_use(wc, image, tmp_path):
    (tmp_path / "src").mkdir()
    line = (*RUN, f"-v{tmp_path}/src:/src", "-i", image, "true")
    assert "left out" not in wc(*line).stderr
    wc(*ENABLED, image, *write(NUMBA))
    said = wc(*line).stderr
    assert said.count("left out") == 1 and "--warm-enable numba" in said
    assert "left out" not in wc(*line, env={"WARMCONTAINER_DISABLE": "numba"}).stderr


def test_the_flag_adds_to_the_setting_and_is_checked(wc, image):
    done = wc(*ENABLED, "--warm-enable=Warp", image, "env", env={"WARMCONTAINER_ENABLE": "cupy"})
    assert all(name in done.stdout for name in (NUMBA, "WARP_CACHE_PATH", "CUPY_CACHE_DIR"))
    assert "did you mean 'numba'" in wc("warm", "--warm-enable=numbo", image, status=2).stderr


def test_every_planning_command_takes_the_flag(wc, image, new_tag):
    flags = ("--warm-enable=numba", "--network=none")
    wc("warm", *flags, image, *write(NUMBA))
    wc("verify", *flags, image, *write(NUMBA, "new"), status=1)
    wc("bench", "--repeat=1", *flags, image, "true")
    container = wc("create", *flags, image, *read(NUMBA)).stdout.strip()
    assert images.docker("start", "-a", container) == "compiled"
    pinned = f"app@sha256:{'0' * 64}"
    for kind in ("compose", "k8s"):
        assert NUMBA in wc("generate", kind, pinned, "--framework=cuda", flags[0]).stdout
        assert NUMBA not in wc("generate", kind, pinned, "--framework=cuda").stdout
    wc("bake", "--from-store", "--include-private", flags[0], image, "--tag", baked := new_tag())
    assert images.docker(*RUN, baked, *read(NUMBA)) == "compiled"


def test_a_baked_kind_that_is_off_is_used_as_under_docker(wc, image, new_tag):
    wc(*ENABLED, image, *write(NUMBA))
    wc(
        "bake",
        "--from-store",
        "--include-private",
        "--warm-enable=numba",
        image,
        "--tag",
        baked := new_tag(),
    )
    wc(*RUN, baked, *write(NUMBA, text="changed"))
    assert wc(*RUN, baked, *read(NUMBA)).stdout == "compiled\n"


@pytest.mark.parametrize(
    ("folder", "group", "is_kept"),
    [
        ("vllm-0.28.0.dist-info", "vllm.general_plugins", True),
        ("vllm.egg-info", "vllm.general_plugins", True),
        ("my_models-1.0.dist-info", "vllm.general_plugins", False),
        ("vllm_models.egg-info", "vllm.platform_plugins", False),
        ("my_chip-1.0.dist-info", "sglang.srt.platforms", False),
    ],
)
def test_an_installed_plug_in_makes_vllm_unchecked(wc, make_image, folder, group, is_kept):
    path = f"site-packages/{folder}/entry_points.txt"
    image = make_image(files={path: f"[{group}]\nname = module:register\n"})
    wc("doctor", image, "--arch=H100")
    assert (VLLM in variables(wc, image)) == is_kept
