"""`cache export` and `cache import`, which need no engine."""

import hashlib
import io
import json
import os
import random
import resource
import signal
import struct
import tarfile
from pathlib import Path

import pytest
import zstandard

from tests.support.children import in_a_child, killed_at
from tests.support.stored import DRIVER_PART, MTIME_NS, TAG_PART, contents, fill, part
from warmcontainer.errors import InputError, StoreError
from warmcontainer.gpu import detect
from warmcontainer.planner.facts import Gpu, Machine
from warmcontainer.prepare.setup import Setup
from warmcontainer.store.root import Store
from warmcontainer.system import tree
from warmcontainer.text.reporter import Reporter
from warmcontainer.transfer import manifest
from warmcontainer.transfer.export_archive import export
from warmcontainer.transfer.import_archive import import_archive

H100 = Machine("580.1.1", (Gpu("H100", 90),), "a CPU")
ENTRIES = {"0/1/aa": b"a" * 100, "f/e/bb": b"b" * 200}
KERNELS = {"triton/k1/a.cubin": b"one", f"triton/é {'x' * 200}/b": random.randbytes(1_200_000)}


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setattr(detect, "machine", lambda store=None: H100)


def setup_for(path):
    return Setup.load()._replace(store=Store(str(path)))


def exported(store_path, image="app"):
    said = []
    export(setup_for(store_path), image, "cache.tar.zst", Reporter(said.append))
    return said


def imported(store_path, data=None):
    if data is not None:
        Path("cache.tar.zst").write_bytes(data)
    said = []
    import_archive(setup_for(store_path), "cache.tar.zst", Reporter(said.append))
    return said


def by_hand(*members, **changes):
    """Version 1 as docs/transfer-formats.md gives it. Every release must open this."""
    key = {"driver": "580.1.1", "arch": "sm_90"}
    parts = [{"scope": "driver", "kind": "cuda", "key": key, "kinds": ["cuda"]}]
    document = {"format": 1, "name": "app", "image": "app:1", "parts": parts} | changes
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name, content=b"", attributes=()):
            info = tarfile.TarInfo(name)
            for attribute, value in {"size": len(content), "mtime": 5, **dict(attributes)}.items():
                setattr(info, attribute, value)
            archive.addfile(info, io.BytesIO(content))

        add("manifest.json", json.dumps(document).encode())
        for member in members:
            add(*member)
        info = tarfile.TarInfo("0.sha256")
        info.size = 65
        checksum = hashlib.sha256(buffer.getvalue() + info.tobuf()).hexdigest()
        archive.addfile(info, io.BytesIO(f"{checksum}\n".encode()))
    return zstandard.compress(buffer.getvalue())


def test_version_1_opens(store_path):
    assert imported(store_path, by_hand(("0/a/b/c", b"entry"))) == [
        "imported app (cuda): 1 file, 5 B"
    ]
    assert contents(store_path) == {"driver/a/b/c": (b"entry", 5 * 10**9)}


def test_a_cache_goes_through_a_pipe_with_its_times_and_open_to_any_uid(wc, store_path, tmp_path):
    fill(store_path, "app", DRIVER_PART, ENTRIES)
    (fill(store_path, "app", TAG_PART, KERNELS) / "triton/k1/a.cubin").chmod(0o4700)
    data = wc("cache", "export", "app:1", "-o", "-", text=False).stdout
    other = tmp_path / "other"
    wc("cache", "import", "-", input=data, text=False, env={"WARMCONTAINER_HOME": str(other)})
    assert contents(other) == contents(store_path) and len(contents(other)) == 4
    modes = {p.name: p.stat().st_mode & 0o7777 for p in other.glob("caches/*/*/data/**/*")}
    assert {modes[name] for name in ("triton", "k1", "a.cubin", "f")} == {0o777}
    assert modes["aa"] == modes["index"] == 0o666
    plain = zstandard.ZstdDecompressor().stream_reader(data)
    with tarfile.open(fileobj=plain, mode="r|") as archive:
        described = json.load(archive.extractfile(archive.next()))
    assert [described[k] for k in ("image", "drivers", "archs")] == [
        "app:1",
        ["580.1.1"],
        ["sm_90"],
    ]


def test_a_merge_loses_nothing_and_the_index_lists_every_entry(store_path, tmp_path):
    fill(store_path, "app", DRIVER_PART, ENTRIES)
    fill(store_path, "app", TAG_PART, {"triton/k1/a": b"theirs", "triton/k1/b": b"new"})
    exported(store_path)
    data = fill(tmp_path / "other", "app", DRIVER_PART, {"0/1/cc": b"c" * 50})
    fill(tmp_path / "other", "app", TAG_PART, {"triton/k1/a": b"mine"})
    before = contents(tmp_path / "other")
    imported(tmp_path / "other")
    assert contents(tmp_path / "other") == contents(store_path) | before
    index = (data / "index").read_bytes()
    assert (struct.unpack("<IIQ", index[:16]), len(index)) == ((0x41, 3, 350 - 3 * 28), 64)


def test_a_tag_narrows_the_export_and_downloads_and_build_locks_stay(store_path, tmp_path):
    fill(store_path, "app", TAG_PART, {"jax/one": b"1"})
    fill(store_path, "app", part("tag", tag="2", user="0", arch="sm_90"), {"jax/two": b"2"})
    fill(store_path, "app", part("downloads", user="0"), {"huggingface/model": b"licensed"})
    built = {"torch-extensions/op/lock": b"", "torch-extensions/op/op.so": b"code"}
    fill(store_path, "app", part("image", image="abc", user="0", gpu="H100"), built)
    for image, tagged in {"app:2": ["tag/jax/two"], "app": ["tag/jax/one", "tag/jax/two"]}.items():
        exported(store_path, image)
        imported(tmp_path / image)
        assert sorted(contents(tmp_path / image)) == ["image/torch-extensions/op/op.so", *tagged]


def test_a_cache_for_another_host_is_kept_and_said_not_to_fit(store_path, monkeypatch):
    monkeypatch.setattr(detect, "machine", lambda store: Machine("535.1", (Gpu("T4", 75),)))
    warning = imported(store_path, by_hand(("0/a/b/c", b"entry")))[-1]
    assert "does not fit this host" in warning and len(contents(store_path)) == 1
    assert "driver 580.1.1 (this host has 535.1)" in warning and "sm_90 (this host has" in warning


def test_export_passes_over_what_a_container_planted(store_path, tmp_path):
    data = fill(store_path, "app", TAG_PART, {"jax/entry": b"good"})
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("secret")
    (data / "jax/file-link").symlink_to(tmp_path / "private/key")
    (data / "triton").symlink_to(tmp_path / "private")
    os.mkfifo(data / "jax/fifo")
    with open(data / "jax/sparse", "wb") as file:
        file.truncate(1 << 40)
    with tree.folder(str(data), "jax/" + "d/" * 200, create=True) as fd:
        os.close(os.open("deep", os.O_CREAT, dir_fd=fd))
    assert "left out jax/d/d/" in " ".join(exported(store_path))
    imported(tmp_path / "other")
    assert contents(tmp_path / "other") == {"tag/jax/entry": (b"good", MTIME_NS)}


def test_import_writes_through_no_link_that_a_container_planted(store_path, tmp_path):
    fill(store_path, "app", TAG_PART, {"jax/entry": b"good", "triton/k/a": b"good"})
    exported(store_path)
    data = fill(tmp_path / "other", "app", TAG_PART, {"jax/mine": b""})
    (tmp_path / "outside").mkdir()
    (data / "triton").symlink_to(tmp_path / "outside")
    (data / "jax/entry").symlink_to(tmp_path / "outside/file")
    imported(tmp_path / "other")
    assert os.listdir(tmp_path / "outside") == []
    assert contents(store_path).items() < contents(tmp_path / "other").items()


GOOD = ("0/0/0/1", b"good")


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        (("/absolute", b"x"), "absolute path"),
        (("0/../../../x", b"x"), "`..`"),
        (("0/link", b"", {"type": tarfile.SYMTYPE, "linkname": "target"}), "symbolic link"),
        (("0/link", b"", {"type": tarfile.LNKTYPE, "linkname": "0/0/0/1"}), "hard link"),
        (("0/null", b"", {"type": tarfile.CHRTYPE}), "device"),
        (("0/fifo", b"", {"type": tarfile.FIFOTYPE}), "special file"),
        (("0/su", b"x", {"mode": 0o4755}), "setuid"),
        (("0/" + "d/" * 70 + "x", b"x"), "deep"),
        (("0/" + "n" * 300, b"x"), "255 bytes"),
        (("0/large", b"x" * 2000), "limit of 1000 B"),
        (("0/" + "d/" * 20 + "x", b"x"), "limit of 20 files"),
        (("7/x", b"x"), "does not account for"),
        (GOOD, "twice"),
    ],
)
def test_an_unsafe_archive_is_refused_and_changes_nothing(member, reason, store_path, monkeypatch):
    if "limit" in reason:
        monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
        monkeypatch.setattr(manifest, "MAX_FILES", 20)
    with pytest.raises(InputError, match=f"nothing was imported.*{reason}"):
        imported(store_path, by_hand(GOOD, member))
    assert os.listdir(store_path / "caches") == os.listdir(store_path / "scratch") == []


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format": 2}, "upgrade warmcontainer"),
        ({"format": "1"}, "damaged manifest"),
        ({"name": "\x1b[2J"}, "damaged manifest"),
        ({"parts": [{"scope": "../x", "kind": "", "key": {}, "kinds": []}]}, "damaged manifest"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(changes, reason, store_path):
    with pytest.raises(InputError, match=reason):
        imported(store_path, by_hand(GOOD, **changes))


def test_every_cut_and_every_flipped_byte_is_noticed(store_path, tmp_path):
    fill(store_path, "app", DRIVER_PART, ENTRIES)
    exported(store_path)
    whole = Path("cache.tar.zst").read_bytes()
    plain = zstandard.ZstdDecompressor().stream_reader(whole).read()

    def flipped(data, at):
        return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]

    damaged = [
        b"not an archive",
        *(whole[:length] for length in (*range(0, len(whole), 23), len(whole) - 1)),
        *(flipped(whole, at) for at in (*range(9, len(whole), 23), len(whole) - 1)),
        # Packed again, so that only our own checksum can tell.
        *(zstandard.compress(flipped(plain, at)) for at in range(0, len(plain) - 1536, 97)),
    ]
    for data in damaged:
        with pytest.raises(InputError):
            imported(tmp_path / "other", data)
    assert os.listdir(tmp_path / "other/caches") == []


def test_an_import_killed_at_any_step_is_all_or_nothing_to_the_next_command(store_path, tmp_path):
    fill(store_path, "app", DRIVER_PART, ENTRIES)
    fill(store_path, "app", TAG_PART, {"jax/a": b"a", "triton/k/b": b"b"})
    exported(store_path)
    outcomes = []
    for step in range(200):
        other = tmp_path / f"other-{step}"
        fill(other, "app", TAG_PART, {"jax/mine": b"mine"})
        before = contents(other)
        status = killed_at(step, lambda other=other: imported(other))
        export(setup_for(other), "app", os.devnull, print)
        assert contents(other) in (before, before | contents(store_path))
        outcomes.append(contents(other) != before)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and outcomes == sorted(outcomes) and 3 < sum(outcomes) < len(outcomes)


def test_a_write_that_fails_leaves_the_old_archive_and_the_store_alone(store_path, tmp_path):
    def with_little_room(action):
        return in_a_child(
            lambda: (resource.setrlimit(resource.RLIMIT_FSIZE, (9999,) * 2), action())
        )

    fill(store_path, "app", TAG_PART, KERNELS)
    exported(store_path)
    old = Path("cache.tar.zst").read_bytes()
    assert with_little_room(lambda: exported(store_path)) == 1
    assert with_little_room(lambda: imported(tmp_path / "other")) == 1
    assert Path("cache.tar.zst").read_bytes() == old and not list(tmp_path.glob(".*.partial"))
    assert os.listdir(tmp_path / "other/caches") == os.listdir(tmp_path / "other/scratch") == []


def test_export_stops_at_the_limit_that_import_has(store_path, monkeypatch):
    fill(store_path, "app", TAG_PART, KERNELS)
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    with pytest.raises(StoreError, match="more than the limit"):
        exported(store_path)
    assert not os.path.exists("cache.tar.zst")


def test_mistakes_are_named(wc, store_path):
    fill(store_path, "empty", DRIVER_PART, {})
    fill(store_path, "app", DRIVER_PART, ENTRIES)
    for words, said in {
        "export other -o x": "no cache for other",
        "export empty -o x": "nothing to export",
        "export app -o missing/x": "cannot write the archive to missing/x",
        "export app -o .": "Is a directory",
        "import missing": "cannot read missing",
        "import -": "the input is empty",
    }.items():
        done = wc("cache", *words.split(), status=None)
        assert done.returncode and said in done.stderr, done.stderr
