"""Generated Dockerfiles, built by the classic builder and by BuildKit."""

import pytest

from tests.support import deploying, images
from tests.support.deploying import CHECK_DRIVER_CACHE
from warmcontainer.planner.kinds import ROOT

pytestmark = pytest.mark.parametrize("buildkit", ["0", "1"], ids=["classic", "buildkit"])


@pytest.fixture
def build(buildkit, new_tag, tmp_path):
    return lambda text: deploying.build(text, new_tag(), tmp_path, buildkit)


def run(image, script, *flags, shell=("sh",)):
    words = ["run", "--rm", "--network=none", "--pull=never", *flags, image, *shell, "-c", script]
    return images.docker(*words)


def test_the_result_has_open_caches_and_the_rest_of_its_base(wc, build, make_image):
    files = {"home/app/.nv/ComputeCache/1/2/a": "shipped"}
    base = make_image("USER app", 'CMD ["true"]', files=files)
    image = build(wc("generate", "dockerfile", base).stdout)

    script = (
        f"{CHECK_DRIVER_CACHE} && cat 1/2/a && mkdir -p $TRITON_CACHE_DIR/x $DG_JIT_CACHE_DIR/x"
    )
    assert run(image, script, "--user=1234") == "shipped"
    template = "--format={{.Config.User}} {{.Config.Cmd}}"
    assert images.docker("inspect", template, image) == "app [true]"


def test_a_snippet_copies_only_what_survives_a_rebuild(wc, build, make_image, new_tag):
    base = deploying.image_without_shell(new_tag(), {})
    files = deploying.cache_files({"1/2/a": "driver "}) | {f"{ROOT}/tag/triton/k/.x": "triton "}
    files |= {f"{ROOT}/image/numba/x": "stale ", f"{ROOT}/cpu/inductor/x": "native "}
    seed, tools = deploying.bare_image(new_tag(), files), make_image()
    words = ["--snippet", "--cache-image", seed, "--tools-image", tools]
    stage, final = wc("generate", "dockerfile", base, *words).stdout.split("\n\n")
    image = build(f"{stage}\nFROM {base}\n{final}")

    script = f"{CHECK_DRIVER_CACHE} && find {ROOT} -type f ! -name index | sort | xargs cat"
    assert run(image, script, "--user=1234", shell=("/app/busybox", "sh")) == "driver triton"


def test_the_images_own_odd_path_is_filled(wc, build, make_image, new_tag):
    path = '/odd \'dir\' "q" $HOME #é 😀\\/it\'s "q" $HOME #日本'
    quoted = path.replace("\\", "\\\\").replace('"', '\\"').replace("$", "\\$")
    base = make_image(f'ENV CUDA_CACHE_PATH="{quoted}"')
    seed = deploying.bare_image(new_tag(), deploying.cache_files({"1/2/a": "driver"}))
    words = ["--cache-image", seed, "--framework", "torch7"]
    image = build(wc("generate", "dockerfile", base, *words).stdout)

    script = f'{CHECK_DRIVER_CACHE} && cat 1/2/a && printf %s "$CUDA_CACHE_PATH"'
    assert run(image, script, "--user=1234") == f"driver{path}"
