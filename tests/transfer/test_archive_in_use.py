"""Export and import beside real containers."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import stored
from tests.support.caches import RUN, WARM
from tests.support.images import docker
from tests.support.unprivileged import AsAnUnprivilegedUser


def test_a_running_container_sees_an_import_while_export_and_prune_go_on(
    wc, image, store_path, tmp_path
):
    elsewhere = {"WARMCONTAINER_HOME": str(tmp_path / "elsewhere")}
    wc(*WARM, image, "sh", "-c", "echo theirs >$TRITON_CACHE_DIR/theirs", env=elsewhere)
    wc("cache", "export", image, "-o", "theirs.zst", env=elsewhere)
    wc(*WARM, image, "sh", "-c", "echo mine >$TRITON_CACHE_DIR/mine")
    churn = "cd $JAX_COMPILATION_CACHE_DIR; while usleep 5000; do mkdir a; date >a/b; rm -r a; done"
    container = wc(*RUN, "-d", image, "sh", "-c", churn).stdout.strip()
    commands = [
        *[("import", "theirs.zst")] * 2,
        *[("export", image, "-o", "mine.zst")] * 2,
        ("prune", "--max-size", "0"),
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda words: wc("cache", *words), commands))
    seen = docker("exec", container, "sh", "-c", "cat $TRITON_CACHE_DIR/*")
    assert seen.split() == ["mine", "theirs"]
    wc("cache", "import", "mine.zst", env=elsewhere)
    assert stored.contents(tmp_path / "elsewhere")["tag/triton/mine"][0] == b"mine\n"


class TestAsAnUnprivilegedUser(AsAnUnprivilegedUser):
    def test_what_a_root_container_shut_away_is_exported_and_merged_into(self, wc, user, image):
        def shut_away(name):
            script = f"cd $OPTIX_CACHE_PATH; mkdir -p k; rm -f k/*; date >k/{name}; chmod -R go= k"
            wc(*WARM, image, "sh", "-c", script)

        shut_away("exported")
        data = wc("cache", "export", image, "-o", "-", text=False).stdout
        shut_away("kept")
        wc("cache", "import", "-", input=data, text=False)
        assert sorted(stored.contents(user[1])) == ["image/optix/k/exported", "image/optix/k/kept"]
