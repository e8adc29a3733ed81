"""Export and import beside real containers."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import stored
from tests.support.caches import RUN
from tests.support.children import in_a_child
from tests.support.images import docker
from warmcontainer.commands.export import export
from warmcontainer.commands.importing import import_archive
from warmcontainer.commands.planning import Setup
from warmcontainer.core.facts import Machine
from warmcontainer.host import gpu


def test_a_running_container_sees_an_import_while_export_and_prune_go_on(
    wc, image, store_path, tmp_path
):
    elsewhere = {"WARMCONTAINER_HOME": str(tmp_path / "elsewhere")}
    wc(*RUN, image, "sh", "-c", "echo theirs >$TRITON_CACHE_DIR/theirs", env=elsewhere)
    wc("cache", "export", image, "-o", "theirs.zst", env=elsewhere)
    wc(*RUN, image, "sh", "-c", "echo mine >$TRITON_CACHE_DIR/mine")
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


def test_a_user_without_sudo_moves_what_a_root_container_shut_away(image, monkeypatch, request):
    home = Path(tempfile.mkdtemp())
    request.addfinalizer(lambda: shutil.rmtree(home, ignore_errors=True))
    monkeypatch.chdir(home)
    monkeypatch.setattr(gpu, "machine", lambda store: Machine())
    user = os.geteuid() or 4321
    os.chown(home, user, -1)

    def as_the_user(store, action):
        def act():
            setup = Setup.load()
            if not os.geteuid():
                os.setgroups([os.stat(setup.engine.endpoint.socket_path).st_gid])
                os.setgid(user)
                os.setuid(user)
            action(setup)

        monkeypatch.setenv("WARMCONTAINER_HOME", str(home / store))
        assert in_a_child(act) == 0

    for store in ("a", "b"):
        as_the_user(store, lambda setup: stored.fill(setup.store.root, "app", stored.TAG_PART, {}))
        (data,) = home.glob(f"{store}/caches/*/*/data")
        script = f"cd /d; mkdir cupy; echo {store} >cupy/{store}; chmod -R go= cupy"
        docker(*RUN, "-v", f"{data}:/d", image, "sh", "-c", script)
    as_the_user("a", lambda setup: export(setup, "app", "a.zst", print))
    as_the_user("b", lambda setup: import_archive(setup, "a.zst", print))
    assert sorted(stored.contents(home / "b")) == ["tag/cupy/a", "tag/cupy/b"]
