"""Python's bytecode, with a real Python."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import deploying, images, leaks
from tests.support.caches import RUN
from tests.support.images import docker
from tests.support.python_images import COMMAND, IMPORT, MODULES, library_of
from tests.support.registry import Registry
from tests.support.stand_in import helpers_of, wait_for


def test_warm_fills_it_and_it_is_never_stale(wc, build, new_tag, tmp_path):
    image = build(None, MODULES, "ENV PYTHONDONTWRITEBYTECODE=1")
    assert wc(*RUN, "--warm-no-precompile", image, *COMMAND).stdout == "7 1\n"
    found = json.loads(wc("doctor", image, "--arch=H100", "--json").stdout)["findings"]
    assert "compileall -q -j0 /site-packages" in str(found)
    wc("warm", image)
    assert wc(*RUN, image, *COMMAND).stdout == "7 0\n"

    wc("bake", "--from-store", image, "--tag", baked := new_tag())
    assert docker(*RUN, baked, *COMMAND) == "7 0"
    child = build(baked, {"site-packages/m7.py": "N = 888"})
    assert docker(*RUN, child, *COMMAND) == "888 1"

    for number in ("555", "666"):
        (tmp_path / "m7.py").write_text(f"N = {number}")
        os.utime(tmp_path / "m7.py", (1e9, 1e9))
        mounted = wc(*RUN, "-v", f"{tmp_path}:/src", "-w", "/src", image, *COMMAND)
        assert mounted.stdout == f"{number} 1\n"


def test_an_image_that_ships_its_bytecode_is_left_alone(wc, build, new_tag):
    container = docker("run", "-d", "--network=none", build(), "python3", "-m", "compileall")
    docker("wait", container)
    docker("commit", container, image := new_tag())
    wc("warm", image)
    assert "sitecustomize" not in wc(*RUN, "--warm-dry-run", image).stdout


@pytest.mark.parametrize(
    "script",
    [
        "python3 -m compileall -q /src && ls /src/__pycache__",
        "cd /src && python3 -c 'import mine' && ls __pycache__",
        "python3 -O -c 'import checks' && python3 -c 'import checks' 2>&1",
        "python3 -c 'import warns' 2>&1",
        "python3 -c 'import m7, sys; print(m7.__cached__, sys.path, sorted(sys.modules))'",
        "python3 -c 'import sitecustomize' 2>/dev/null; echo $?; env | grep PYTHON",
        "echo 'print(__file__)' > /site-packages/sitecustomize.py; python3 -c 'import m7'",
    ],
)
def test_python_behaves_as_under_docker(wc, build, tmp_path, script):
    special = {"site-packages/checks.py": "assert 0", "site-packages/warns.py": "x = 1 is 1"}
    image = build(None, MODULES | special)
    wc("warm", image)
    lines = []
    for name in ("plain", "ours"):
        images.write_files(tmp_path / name, {"mine.py": "MINE = 1"})
        # Python searches PYTHONPATH before its standard library.
        flags = (f"-v{tmp_path / name}:/src", "-ePYTHONPATH=/site-packages")
        lines.append((*RUN, *flags, image, "sh", "-c", f"{script}; true"))
    assert "sitecustomize" in wc(*lines[1][:1], "--warm-dry-run", *lines[1][1:]).stdout
    assert wc(*lines[1]).stdout.strip() == docker(*lines[0]) != ""


def test_the_images_own_sitecustomize_still_runs(wc, build):
    stdlib = library_of(build())
    image = build(None, MODULES | {f"{stdlib}/sitecustomize.py": "print(__name__, end=' ')"})
    wc("warm", image)
    assert wc(*RUN, image, *COMMAND).stdout == "sitecustomize 7 0\n"


def test_no_code_of_a_container_gets_into_it(wc, build, tmp_path):
    image = build()
    images.write_files(tmp_path / "lib", {f"p{n}.py": "KEY = 'PRIVATE'" for n in range(120)})
    mount = f"-v{tmp_path}/lib:/opt/site-packages"
    wc("warm", mount, image)
    script = (
        "python3 -m compileall -q /opt/site-packages; touch /var/cache/warmcontainer/bytecode/x"
    )
    assert "Read-only" in wc(*RUN, mount, image, "sh", "-c", script, status=1).stderr
    archive = leaks.exported(wc, image, "--include-private")
    assert b"<cached>" in archive and b"PRIVATE" not in archive


APP = {f"app/own{n}.py": f"OWN = {n}" for n in range(30)}
MANY = IMPORT.replace("import json", f"import {', '.join(f'own{n}' for n in range(30))}, json")


def entries(store_path):
    return len(list(store_path.glob("caches/*/tag-*/data/??/*")))


@pytest.mark.parametrize("flags", [(), ("--user=1234", "--read-only"), ("-d",)])
def test_the_second_run_has_what_the_first_imported(wc, build, store_path, flags):
    image = build(None, MODULES | APP, "WORKDIR /app")
    wc(*RUN, *flags, image, "python3", "-c", MANY)
    wait_for(lambda: not helpers_of(store_path))
    assert wc(*RUN, image, "python3", "-c", MANY).stdout == "7 0\n"
    assert 30 < entries(store_path) < 100


@pytest.mark.parametrize(("own", "other", "status"), [(MANY, MANY, 1), ("pass", MANY, 0)])
def test_verify_counts_its_own_modules_beside_another_container(
    wc, build, store_path, tmp_path, own, other, status
):
    signs = tmp_path / "signs"
    signs.mkdir()
    line = (f"-v{signs}:/signs", build(None, MODULES | APP, "WORKDIR /app"), "python3", "-c")
    waits = "import os, time\nos.mkdir('/signs/began')\n"
    waits += "while not os.path.exists('/signs/done'): time.sleep(0.1)"
    with ThreadPoolExecutor() as pool:
        verify = ("verify", "--network=none", *line, f"{own}\n{waits}")
        verified = pool.submit(wc, *verify, status=status)
        wait_for((signs / "began").exists)
        # Where the workload lacks modules, the other's filler compiles them first.
        wc(*RUN, f"--warm-{'' if status else 'no-'}precompile", *line, other)
        wait_for(lambda: not helpers_of(store_path))
        (signs / "done").touch()
    assert ("bytecode" in verified.result().stdout) == bool(status)


def test_a_new_commit_reuses_it_and_adds_only_what_changed(wc, build, store_path):
    first = build(None, MODULES | APP, "WORKDIR /app")
    line = ("--network=none", "--warm-name=app")
    assert "bytecode" in wc("verify", *line, first, "python3", "-c", MANY, status=1).stdout
    wc("verify", *line, first, "python3", "-c", MANY)
    second = build(first, {"site-packages/m7.py": "N = 888"})
    assert wc("run", "--rm", *line, second, "python3", "-c", MANY).stdout == "888 1\n"
    wc("warm", *line, first)
    before = entries(store_path)
    wc("warm", *line, second)
    assert entries(store_path) == before + 1


def test_it_travels_in_an_archive(wc, build, tmp_path):
    image, other_host = build(None, MODULES | APP, "WORKDIR /app"), {"WARMCONTAINER_HOME": "other"}
    wc("warm", "--network=none", image, "python3", "-c", MANY)
    wc("cache", "export", image, "-o", "archive")
    wc("cache", "import", "archive", env=other_host)
    assert wc(*RUN, image, "python3", "-c", MANY, env=other_host).stdout == "7 0\n"


def test_it_travels_through_a_registry(wc, build, tmp_path):
    image, other_host = build(None, MODULES | APP, "WORKDIR /app"), {"WARMCONTAINER_HOME": "other"}
    with Registry(tmp_path / "registry") as registry:
        wc("warm", "--network=none", f"--push={registry.repository}", image, "python3", "-c", MANY)
        line = (
            *RUN,
            f"--warm-from={registry.repository}",
            "--user=77",
            image,
            "python3",
            "-c",
            MANY,
        )
        assert wc(*line, env=other_host).stdout == "7 0\n"


@pytest.mark.docker_cli
def test_a_compose_service_fills_it_and_reads_it_when_restarted(wc, build, store_path, tmp_path):
    image, env = build(None, MODULES | APP, "WORKDIR /app"), deploying.with_plugin(tmp_path)
    service = {"image": image, "network_mode": "none", "command": ["python3", "-c", MANY]}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"app": service}}))
    up = ("compose", f"-p{os.urandom(4).hex()}", "--warm-service=app", "up")
    assert "7 0" not in wc(*up, env=env).stdout
    wait_for(lambda: not helpers_of(store_path))
    assert "7 0" in wc(*up, env=env).stdout


def test_a_container_restarts_without_its_bytecode_cache(wc, build, store_path):
    container = wc("create", "--network=none", "--warm-no-precompile", build(), *COMMAND).stdout
    shutil.rmtree(store_path)
    assert docker("start", "-a", container.strip()).startswith("7 ")


def test_compileall_can_write_in_the_hooks_folder(wc, build):
    script = "import compileall as c, os; print(c.compile_dir(os.__file__[:-5] + 'sitecustomize'))"
    assert wc(*RUN, build(), "python3", "-c", script).stdout.endswith("True\n")


def test_inductors_headers_go_to_its_cache_folder(wc, build):
    files = {
        "site-packages/torch/_inductor/codecache.py": "_HEADER_DIR = _HEADER_LOCK_DIR = '/tmp'"
    }
    script = "from torch._inductor import codecache; print(codecache._HEADER_DIR)"
    printed = wc(*RUN, build(None, files), "python3", "-c", script).stdout
    assert printed == "/var/cache/warmcontainer/cpu/inductor/precompiled_headers\n"
