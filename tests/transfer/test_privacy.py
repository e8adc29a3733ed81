"""What was given by a mount, a secret or stdin does not leave the host unasked."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib

import pytest
import zstandard

import warmcontainer
from tests.support import leaks
from tests.support.caches import RUN, repository, write
from tests.support.images import docker
from tests.support.registry import Registry
from tests.support.stand_in import helpers_of, wait_for
from tests.support.stored import TAG_PART, fill
from warmcontainer.planner.container import Container
from warmcontainer.planner.facts import Facts
from warmcontainer.planner.secrets import is_harmless, secret_values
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


@pytest.mark.parametrize("given", ["mount", "--interactive", f"--env=API_TOKEN={SECRET}"])
def test_only_what_was_written_with_private_input_stays(wc, image, mount, given):
    wc(*RUN, image, *write(JAX, "a", "clean-before"))
    wc(*RUN, mount if given == "mount" else given, image, *write(JAX, "b", "PRIVATE"))
    wc(*RUN, image, *write(JAX, "c", "clean-after"))
    archive = leaks.exported(wc, image)
    assert b"clean-before" in archive and b"clean-after" in archive and b"PRIVATE" not in archive
    said = wc("cache", "export", image, "-o", "x").stderr
    assert said.count("kept on this host: 1 entry (jax)") == 1 and "--include-private" in said
    assert b"PRIVATE" in leaks.exported(wc, image, "--include-private")


def test_a_replayed_run_with_a_mount_is_private_too(wc, image, mount):
    line = (*RUN, mount, image, "sh", "-c", f'echo PRIVATE > "$(mktemp ${JAX}/XXXXXX)"')
    for _ in range(2):
        for _ in range(4):
            wc(*line)
        wc(*RUN, image, *write(JAX, "clean"))
    assert b"PRIVATE" not in leaks.exported(wc, image)


def test_a_stopped_container_counts_until_it_is_removed(wc, image, mount):
    container = wc("create", "--network=none", mount, image, *write(JAX, "b", "PRIVATE")).stdout
    wc(*RUN, image, *write(VLLM))
    docker("start", "-a", container.strip())
    assert b"PRIVATE" not in leaks.exported(wc, image)


def test_a_plan_with_a_mount_counts_for_good(wc, image, tmp_path):
    plan = warmcontainer.plan(image, volumes=[f"{tmp_path}/data:/data"])
    wc(*RUN, image, *write(VLLM))
    volumes = [f"-v{source}:{volume['bind']}" for source, volume in plan.volumes.items()]
    docker(*RUN, *volumes, f"-e{JAX}={plan.environment[JAX]}", image, *write(JAX, "b", "PRIVATE"))
    assert b"PRIVATE" not in leaks.exported(wc, image)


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
    wc(*RUN, image, "sh", "-c", fill_with, "clean")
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
    wc(*RUN, image, *write(JAX, "b", "clean"))
    archive = leaks.exported(wc, image)
    assert b"clean" in archive and b"PRIVATE" not in archive


def test_entries_of_unknown_origin_are_private(wc, image, store_path):
    wc(*RUN, image, *write(JAX, "a", "OLD"))
    for record in store_path.glob("caches/*/*/origins.json"):
        record.unlink()
    wc(*RUN, image, *write(JAX, "b", "NEW"))
    archive = leaks.exported(wc, repository(image))
    assert b"NEW" in archive and b"OLD" not in archive


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", data)
    return file.getvalue()


PACKERS = (bytes, zlib.compress, gzip.compress, lzma.compress, bz2.compress, zstandard.compress)


@pytest.mark.parametrize("pack", [*PACKERS, zipped])
def test_a_secret_is_found_in_packed_files_and_across_chunks(wc, store_path, pack):
    content = b"a" * ((1 << 20) - 5) + SECRET.encode() + b"b" * 100
    fill(store_path, "app", TAG_PART, {"jax/held": pack(content), "jax/free": pack(b"a" * 99)})
    fingerprints.remember(CacheFolder(Store(str(store_path)), "app"), {SECRET: "TOKEN"})
    archive = leaks.exported(wc, "app")
    assert b"jax/free" in archive and b"jax/held" not in archive


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        *((text, True) for text in ("DEBUG=1", "OUT=/data/run-17", "DTYPE=bfloat16", "PORT=8000")),
        *((text, True) for text in ("MAX_TOKENS=4096", "USE_AUTH=false", "KEY_FILE=/run/key")),
        *((text, True) for text in ("NVIDIA_DRIVER_CAPABILITIES=compute,utility", "GPUS=0,1,2,3")),
        *((text, False) for text in ("PASSWORD=swordfish", "X=hunter2", "DB_PIN=1234")),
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
