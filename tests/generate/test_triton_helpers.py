"""Generated files never give one Python's Triton helper to another."""

import pytest

from tests.support import images
from tests.support.images import docker


def test_two_pythons_get_two_triton_folders(wc, make_image):
    folders = set()
    for program in ("one Python", "another Python"):
        image = make_image(files={"bin/python3": program})
        text = wc("generate", "dockerfile", image, "--framework=pytorch").stdout
        folders |= {line for line in text.splitlines() if line.startswith("ENV TRITON_CACHE_DIR")}
    assert len(folders) == 2


def test_the_prepare_step_drops_another_pythons_triton_helper(make_image, tmp_path):
    script = (images.REPO / "templates/prepare.sh").read_text()
    entries = tmp_path / "volume/triton"

    def left_after(version):
        image = make_image(files={f"bin/python{version}": ""})
        command = ("sh", "-c", script, "prepare", "triton", "", "volume/triton")
        docker(
            "run",
            "--rm",
            "--network=none",
            f"-v{entries.parent}:/warmcontainer/volume",
            image,
            *command,
        )
        return sorted(path.name for path in entries.glob("*/*"))

    left_after("3.11")
    images.write_files(entries, {"a/cuda_utils.so": "", "b/kernel.cubin": ""})
    assert left_after("3.11") == ["cuda_utils.so", "kernel.cubin"]
    assert left_after("3.12") == ["kernel.cubin"]


@pytest.mark.parametrize(("torch", "is_shared"), [("2.4.1", False), ("2.8.0", True)])
def test_an_old_triton_is_not_shared_by_a_rolling_update_or_a_volume(
    wc, make_image, torch, is_shared
):
    image = make_image(files={f"site-packages/torch-{torch}.dist-info/METADATA": ""})
    folder = "/var/cache/warmcontainer/tag/triton"
    for flags, expected in (((), is_shared), (("--warm-enable=triton",), True)):
        manifest = wc("generate", "k8s", image, "--framework=pytorch", *flags).stdout
        assert (f"mountPath: {folder}" not in manifest) == expected
        dockerfile = wc("generate", "dockerfile", image, "--cache-image=a/b:c", *flags).stdout
        assert (f"ENV TRITON_CACHE_DIR={folder}\n" in dockerfile) == expected
