"""Scanning folders, detecting frameworks, and choosing the libraries that a workload loads."""

import io
import json
import os
import tarfile

import pytest

from tests.support.cuda_files import NEW, OLD, cubin, library, module, surveyed
from tests.support.images import write_files
from warmcontainer.binary.tar import Reader, Unreadable
from warmcontainer.cuda import inventory as stored
from warmcontainer.cuda.frameworks import clue_in, detect_versions
from warmcontainer.cuda.library_choice import likely_libraries, related_libraries
from warmcontainer.errors import InputError
from warmcontainer.scan.image_scan import scan_tar
from warmcontainer.scan.path_scan import scan_path

SITE = "/usr/lib/python3/site-packages"
IMAGE = {
    "/bin": "usr/bin",
    "/usr/bin/serve": "../../opt/app/server",
    "/usr/bin/ls": library(needed=["libc.so.6"]),
    "/usr/bin/loop": "loop",
    "/opt/app/server": library(needed=["libmodel.so"], runpath="$ORIGIN/lib"),
    "/opt/app/lib/libmodel.so": library(needed=["libcublas.so.10"]),
    "/usr/local/cuda": "cuda-10.1",
    "/usr/local/cuda-10.1/lib/libcublas.so.10": "libcublas.so.10.2",
    "/usr/local/cuda-10.1/lib/libcublas.so.10.2": library(OLD, needed=["libcublasLt.so.10"]),
    "/usr/local/cuda-10.1/lib/libcublasLt.so.10.2": library(OLD, soname="libcublasLt.so.10"),
    "/usr/local/cuda-10.1/lib/libnpps.so.10": library(OLD),
}


def likely(files, *command, workdir="/", **env):
    return [found.name for found in likely_libraries(surveyed(files), command, env, workdir)]


@pytest.mark.parametrize(
    "command",
    [
        ["serve"],
        ["/bin/serve", "--port", "80"],
        ["tini", "--", "./server"],
        ["sh", "-c", "cd /tmp && exec serve>log"],
    ],
)
def test_a_command_is_followed_through_path_links_and_needed_libraries(command):
    found = likely(IMAGE, *command, workdir="/opt/app", PATH="/bin")
    assert found == ["libcublas.so.10.2", "libcublasLt.so.10.2"]


@pytest.mark.parametrize("command", ["ls", "loop", "missing", ""])
def test_a_command_without_cuda_loads_nothing(command):
    assert likely(IMAGE, command) == []


def test_the_library_path_chooses_between_two_copies():
    files = IMAGE | {"/other/libcublas.so.10": library(NEW)}
    assert likely(files, "serve", LD_LIBRARY_PATH="/other") == ["libcublas.so.10"]
    assert "libcublas.so.10" not in likely(files, "serve", LD_LIBRARY_PATH="/usr/local/cuda/lib")


def test_tensorflow_opens_cublas_and_cudnn_but_not_npp():
    files = IMAGE | {
        f"{SITE}/tensorflow_core/python/_pywrap_tensorflow_internal.so": library(OLD),
        "/usr/lib/libcudnn.so.7.6.5": library(OLD),
    }
    assert sorted(likely(files, "python")) == [
        "_pywrap_tensorflow_internal.so",
        "libcublas.so.10.2",
        "libcublasLt.so.10.2",
        "libcudnn.so.7.6.5",
    ]


def test_cudnn_8_opens_its_parts():
    files = {
        "/app": library(needed=["libcudnn.so.8"]),
        "/lib/libcudnn.so.8": library(needed=["libc.so.6"]),
        "/lib/libcudnn_ops_infer.so.8": library(OLD),
    }
    assert likely(files, "/app") == ["libcudnn_ops_infer.so.8"]


def test_related_libraries_go_both_ways():
    inventory = surveyed(IMAGE)
    blas, light, npp = inventory.libraries
    assert related_libraries(inventory, blas) == [light]
    assert related_libraries(inventory, light) == [blas]
    assert related_libraries(inventory, npp) == []


def test_only_what_leads_to_cuda_is_kept():
    inventory = surveyed(IMAGE)
    assert [file.name for file in inventory.dependents] == ["libmodel.so", "server"]
    assert "/usr/bin/loop" not in inventory.links


def test_a_library_with_only_a_stub_holds_no_cuda_code():
    stub = module(cubin(30, payload=b"\x7fELF no kernels"))
    assert surveyed({"/lib/libnvblas.so.10": library(stub)}).libraries == ()


def test_a_remembered_inventory_is_the_same_and_another_format_is_ignored():
    inventory = surveyed(IMAGE | {"/bad": b"\x7fELF", "/compat/libcuda.so.418.87": library()})
    written = json.loads(json.dumps(stored.to_json(inventory)))
    assert stored.from_json(written) == inventory
    for other in (None, [], written | {"version": 0}, written | {"libraries": [{"path": "/"}]}):
        assert stored.from_json(other) is None


@pytest.mark.parametrize(
    ("paths", "versions"),
    [
        (["tensorflow_gpu-1.15.5.dist-info"], {"tensorflow": "1.15.5"}),
        (["tf_nightly-2.21.0.dev20250722.dist-info"], {"tensorflow": "2.21.0"}),
        (["tensorflow_estimator-2.1.0.dist-info", "torchvision-0.8.dist-info"], {}),
        (["mxnet_cu92mkl-1.2.0.dist-info", "mxnet/libmxnet.so"], {"mxnet": "1.2.0"}),
        (["torch-2.1.0+cu118.dist-info", "torch/lib/libc10.so"], {"pytorch": "2.1.0"}),
        (["conda-meta/pytorch-1.4.0-py3.7_cuda10.1.json"], {"pytorch": "1.4.0"}),
        (["jax-0.4.30.dist-info", "jaxlib-0.4.28.dist-info"], {"jax": "0.4.28"}),
        (["torch/install/share/lua/5.1/torch/init.lua"], {"torch7": ""}),
        (["lib/libtensorflow.so.2.9.1"], {"tensorflow": "2.9.1"}),
        (["libcudart.so.10.1.243", "libcudnn.so.7.6.5"], {"cuda": "10.1.243", "cudnn": "7.6.5"}),
        (["nvidia_cudnn_cu12-8.9.2.dist-info", "nvidia/libcudnn.so.8"], {"cudnn": "8.9.2"}),
        (["torch/lib/libcudart-80664282.so.10.2"], {"cuda": "10.2"}),
        (
            ["a/tensorflow-2.18.1.dist-info", "b/tensorflow-2.8.4.dist-info"],
            {"tensorflow": "2.8.4"},
        ),
        (["a/tensorflow-2.18.1.dist-info", "b/_pywrap_tensorflow_internal.so"], {"tensorflow": ""}),
    ],
)
def test_detection(paths, versions):
    assert detect_versions(filter(None, (clue_in(f"/x/{path}") for path in paths))) == versions


def test_a_folder_is_scanned_once_through_links_fifos_and_loops(tmp_path):
    write_files(tmp_path, {"env/a.so": library(OLD), "outside.so": library(NEW), "env/empty": ""})
    env = tmp_path / "env"
    os.link(env / "a.so", env / "hard.so")
    os.mkfifo(env / "fifo")
    for name, target in {"soft": "a.so", "out": "../outside.so", "up": "..", "o": "o"}.items():
        (env / name).symlink_to(target)
    inventory = scan_path(env)
    assert [found.name for found in inventory.libraries] == ["a.so", "outside.so"]
    assert inventory.unreadable == ()
    with pytest.raises(InputError, match="neither a file nor a folder"):
        scan_path(env / "fifo")


@pytest.mark.parametrize("chunk_bytes", [509, 1 << 20])
def test_a_tar_stream_gives_what_the_files_give(chunk_bytes, tmp_path):
    files = IMAGE | {f"/{'long' * 40}/é.so": library(NEW, filler=17 << 20), "/z.so": library(OLD)}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path[1:])
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    data = buffer.getvalue()
    chunks = [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)]
    with open(tmp_path / "spool", "w+b") as spool:
        assert scan_tar(Reader(iter(chunks)), spool, lambda _: None) == surveyed(files)
        assert (tmp_path / "spool").stat().st_size == 0
        with pytest.raises(Unreadable):
            scan_tar(Reader(iter([data[: 10 << 20]])), spool, lambda _: None)


def test_a_scan_reports_while_it_passes_a_large_file_that_is_no_binary():
    member, reports = tarfile.TarInfo("weights"), []
    member.size = 20 << 20
    chunks = [member.tobuf(), *[bytes(1 << 20)] * 21]
    scan_tar(Reader(iter(chunks)), io.BytesIO(), reports.append)
    assert [round(count / (1 << 20)) for count in reports] == [*range(1, 21), 20]
