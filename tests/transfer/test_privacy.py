"""Of a program's own caches, only what `warm` or `bake` wrote alone leaves the host unasked."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib

import pytest
import zstandard

import warmcontainer
from tests.support import leaks, releases
from tests.support.caches import RUN, WARM, read, repository, write
from tests.support.commands import runner
from tests.support.images import docker
from tests.support.registry import Registry
from tests.support.stand_in import helpers_of, wait_for
from tests.support.stored import TAG_PART, fill
from warmcontainer.planner.container import Container
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.secrets import is_harmless, secret_values
from warmcontainer.prepare.privacy import MAX_UNRETIRED
from warmcontainer.store import fingerprints
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store

SECRET = "hunter2-Zx81"
JAX, TRITON, VLLM = "JAX_COMPILATION_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"


@pytest.fixture
def mount(tmp_path):
    (tmp_path / "data").mkdir()
    return f"--volume={tmp_path}/data:/data"


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


NAMELESS = (
    "--mount=type=volume,dst=/d,volume-opt=type=none,volume-opt=o=bind,volume-opt=device=/tmp"
)


@pytest.mark.parametrize(
    "line",
    [
        RUN,
        *((*WARM, flag) for flag in ("mount", NAMELESS, "--interactive")),
        *((*WARM, f"--env={pair}") for pair in (f"API_TOKEN={SECRET}", "DB=sunshine", "A=xy")),
    ],
    ids=lambda line: line[-1][:20],
)
def test_only_what_a_private_container_wrote_leaves(wc, image, mount, line):
    wc(*WARM, image, *write(JAX, "a", "clean-before"))
    wc(*(mount if word == "mount" else word for word in line), image, *write(JAX, "b", "PRIVATE"))
    wc(*WARM, "-eCUDA_VISIBLE_DEVICES=0,1", "-eBATCH=32", image, *write(JAX, "c", "clean-after"))
    archive = leaks.exported(wc, image)
    assert b"clean-before" in archive and b"clean-after" in archive and b"PRIVATE" not in archive
    said = wc("cache", "export", image, "-o", "x").stderr
    assert said.count("kept on this host: 1 entry (jax)") == 1 and "--include-private" in said
    assert b"PRIVATE" in leaks.exported(wc, image, "--include-private")


def test_what_came_by_docker_cp_stays(wc, image, tmp_path):
    (tmp_path / "rows").write_text("PRIVATE")
    container = wc("create", "--network=none", image, "sh", "-c", f"cp /rows ${JAX}").stdout.strip()
    docker("cp", "rows", f"{container}:/rows")
    docker("start", "-a", container)
    docker("rm", container)
    assert b"PRIVATE" not in leaks.exported(wc, image)
    assert "the archive is empty" in wc("cache", "export", image, "-o", "empty").stderr
    assert "the archive is empty" in wc("cache", "import", "empty").stderr


def test_a_public_entry_that_an_ordinary_container_changes_stays(wc, image):
    wc(*WARM, image, *write(JAX, "a", "harmles"))
    change = f"cd ${JAX}; cp -p a /tmp/old; echo PRIVATE 1<>a; touch -r /tmp/old a"
    wc(*RUN, image, "sh", "-c", change)
    assert b"PRIVATE" not in leaks.exported(wc, image)
    assert wc(*WARM, image, "sh", "-c", f"cat ${JAX}/a || true").stderr.count("PRIVATE") == 0


def test_warm_beside_a_live_container_sends_its_own_entries_only(wc, image):
    busy = f"while true; do echo PRIVATE > $(mktemp ${JAX}/XXXXXX); sleep 0.05; done"
    wc(*RUN, "-d", image, "sh", "-c", busy)
    wc(*WARM, image, "sh", "-c", f"sleep 1; cat ${JAX}/* > ${TRITON}/seen; echo clean > ${JAX}/a")
    archive = leaks.exported(wc, image)
    assert b"clean" in archive and b"PRIVATE" not in archive


def test_bake_compiles_again_what_an_ordinary_run_has_compiled(wc, image, new_tag):
    compile_once = f"[ -e ${JAX}/a ] || cat /proc/sys/kernel/random/uuid > ${JAX}/a"
    wc(*RUN, image, "sh", "-c", compile_once)
    wc("bake", "--network=none", "--warm-up", compile_once, image, "--tag", baked := new_tag())
    entry = wc(*RUN, image, *read(JAX, "a")).stdout
    assert docker(*RUN, baked, *read(JAX, "a")) == entry.strip() != "missing"
    wc(*WARM, image, "sh", "-c", compile_once)
    assert wc(*RUN, image, *read(JAX, "a")).stdout == entry


def test_the_driver_and_packaged_kinds_travel_without_their_record_of_variables(wc, image, mount):
    script = f"""cd ${VLLM}; mkdir -p torch_compile_cache/ab; cd torch_compile_cache/ab
    echo GRAPH > graph; echo SETTINGS > cache_key_factors.json
    echo PTX > $CUDA_CACHE_PATH/entry; echo KERNEL > $FLASHINFER_WORKSPACE_BASE/entry"""
    wc(*RUN, mount, image, "sh", "-c", script)
    archive = leaks.exported(wc, image)
    assert all(text in archive for text in (b"GRAPH", b"PTX", b"KERNEL"))
    assert b"SETTINGS" not in leaks.exported(wc, image, "--include-private")


@pytest.mark.parametrize("way", ["flag", "file"])
def test_no_way_out_takes_a_secret(wc, image, registry, tmp_path, new_tag, store_path, way):
    (tmp_path / "env").write_text(f"\ufeffOTHER={SECRET}\r\nDEBUG=1\r\n")
    given = ["-e", f"OTHER={SECRET}", "-eDEBUG=1"] if way == "flag" else ["--env-file=env"]
    script = f"""mkdir ${TRITON}/key; echo "x = '$OTHER'" > ${TRITON}/key/source
    echo SIBLING > ${TRITON}/key/cubin; echo $OTHER | gzip > ${JAX}/packed
    echo $OTHER > $FLASHINFER_WORKSPACE_BASE/log; echo HARMLESS 1 > ${JAX}/other"""
    wc(*RUN, *given, image, "sh", "-c", script)
    said = wc("cache", "push", image, registry.repository, "--include-private").stderr
    assert "3 entries (flashinfer, jax, triton) with the value of OTHER" in said
    wc("bake", "--from-store", "--include-private", image, "--tag", baked := new_tag())
    exported = leaks.exported(wc, image, "--include-private")
    for data in (exported, leaks.pushed(tmp_path / "registry"), leaks.baked(baked)):
        assert b"HARMLESS" in data and not leaks.holds(data, SECRET) and b"SIBLING" not in data
    ours = [p for p in store_path.rglob("*") if p.is_file() and "data" not in p.parts]
    assert not [path for path in ours if SECRET.encode() in path.read_bytes()]


def test_a_push_counts_all_that_stayed_whatever_comes_first(wc, image, registry, mount):
    fill_with = f"for n in $(seq 20); do echo $0 > ${JAX}/$n-$0; done"
    wc(*WARM, image, "sh", "-c", fill_with, "clean")
    wc(*RUN, mount, image, "sh", "-c", fill_with, "private")
    assert "20 entries (jax)" in wc("cache", "push", image, registry.repository).stderr


def test_a_replica_publishes_only_what_may_travel(wc, image, registry, mount, tmp_path, store_path):
    script = f"echo PRIVATE > ${JAX}/a; echo KERNEL > $FLASHINFER_WORKSPACE_BASE/k; sleep 3"
    said = wc(
        *RUN[:1], "--warm-push", registry.repository, *RUN[2:], mount, image, "sh", "-c", script
    )
    assert "--warm-include-private" in said.stderr
    wait_for(lambda: not helpers_of(store_path), 150)
    assert b"KERNEL" in leaks.pushed(tmp_path / "registry")
    assert b"PRIVATE" not in leaks.pushed(tmp_path / "registry")


def test_private_entries_stay_private_on_the_next_host(wc, image, mount, tmp_path, monkeypatch):
    wc(*RUN, mount, image, *write(JAX, "a", "PRIVATE"))
    wc("cache", "export", image, "-o", "all", "--include-private")
    monkeypatch.setenv("WARMCONTAINER_HOME", str(tmp_path / "second"))
    wc("cache", "import", "all")
    wc(*WARM, image, *write(JAX, "b", "clean"))
    archive = leaks.exported(wc, image)
    assert b"clean" in archive and b"PRIVATE" not in archive


def test_what_release_c591ac1_took_for_public_is_private(wc, image):
    released = runner(releases.program_of("c591ac1"))
    released(*RUN, image, *write(JAX, "a", "OLD"))
    released(*RUN, f"-eTOKEN={SECRET}", image, *write(VLLM, "a", SECRET))
    wc(*WARM, image, *write(JAX, "b", "NEW"))
    archive = leaks.exported(wc, repository(image))
    assert b"NEW" in archive and b"OLD" not in archive
    assert not leaks.holds(leaks.exported(wc, image, "--include-private"), SECRET)


def records(store_path):
    return [path for path in store_path.glob("caches/*/secrets/*") if not path.suffix]


def test_values_do_not_pile_up_and_what_holds_one_still_stays(wc, image, store_path):
    for number in range(12):
        wc(*RUN, f"-eJOB={SECRET}-{number}", image, "sh", "-c", f"echo $JOB > ${VLLM}/{number}")
        wait_for(lambda: not helpers_of(store_path))
    assert len(records(store_path)) <= MAX_UNRETIRED + 1
    wc(*RUN, image, "sh", "-c", f"echo more >> ${VLLM}/0; echo GRAPH > ${VLLM}/graph")
    archive = leaks.exported(wc, image)
    assert b"GRAPH" in archive and not leaks.holds(archive, SECRET)
    assert records(store_path) == []


def test_a_value_is_searched_for_as_long_as_a_container_can_write_it(wc, image, tmp_path):
    stopped = wc("create", "--network=none", f"-eA={SECRET}", image, *write(VLLM, "a", "$A")).stdout
    plan = warmcontainer.plan(image, environment={"B": "another-Value-7"})
    wc("cache", "prune")
    docker("start", "-a", stopped.strip())
    volumes = [f"-v{source}:{volume['bind']}" for source, volume in plan.volumes.items()]
    variable = f"-e{VLLM}={plan.environment[VLLM]}"
    docker(*RUN, *volumes, variable, image, *write(VLLM, "b", "another-Value-7"))
    assert "2 entries (vllm) with the value of A, B" in wc("cache", "export", image, "-ox").stderr


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", data)
    return file.getvalue()


PACKERS = (bytes, zlib.compress, gzip.compress, lzma.compress, bz2.compress, zstandard.compress)


@pytest.mark.parametrize("pack", [*PACKERS, zipped])
def test_a_secret_is_found_in_packed_files_and_across_chunks(wc, store_path, pack):
    content = b"a" * ((1 << 20) - 5) + SECRET.encode() + b"b" * 100
    fingerprints.remember(CacheFolder(Store(str(store_path)).open(), "app"), {SECRET: "TOKEN"}, "")
    fill(store_path, "app", TAG_PART, {"jax/held": pack(content), "jax/free": pack(b"a" * 99)})
    archive = leaks.exported(wc, "app")
    assert b"jax/free" in archive and b"jax/held" not in archive


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        *((text, True) for text in ("DEBUG=1", "OUT=/data/run-17", "DTYPE=bfloat16", "PORT=8000")),
        *((text, True) for text in ("MAX_TOKENS=4096", "USE_AUTH=false", "KEY_FILE=/run/key")),
        *((text, True) for text in ("NVIDIA_DRIVER_CAPABILITIES=compute,utility", "GPUS=0,1,2,3")),
        *((text, False) for text in ("PASSWORD=swordfish", "X=hunter2", "DB_PIN=1234")),
        ("DB_PW=sunshine", False),
        *((text, False) for text in ("AWS_SECRET_ACCESS_KEY=/abc/def", "URL=pg://u:pw@db/x")),
        *((text, False) for text in ("SALARY=31337.5", "NVIDIA_API_KEY=nvapi-abc")),
    ],
)
def test_which_values_are_harmless(assignment, expected):
    assert is_harmless(*assignment.split("=")) is expected


@pytest.mark.parametrize(
    "text",
    ["{}", '"{}"', "{}  ", "{}  # for the-staging-cluster", "first-key-1,{}", '{{"key": "{}"}}'],
)
def test_a_secret_is_known_however_it_is_wrapped(text):
    value = text.format(SECRET)
    given = [{"env": {"TOKEN": value}}, {"secrets": (value,)}, {"secrets": (f"A=1\nB = {value}",)}]
    for fields in given:
        assert SECRET in secret_values(Facts(Container("app", **fields)))
