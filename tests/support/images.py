"""Test images, built from this machine's own files so that no registry is needed."""

import contextlib
import fcntl
import functools
import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
BUILD = REPO / ".build"
PASSWD = "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"


def docker(*words, check=True, **options):
    """Run the docker CLI and return what it printed."""
    # The containerd store fails a listing if another test removes an image meanwhile.
    for _ in range(5 if words[0] == "images" else 1):
        line = ["docker", *map(str, words)]
        if not (done := subprocess.run(line, capture_output=True, text=True, **options)).returncode:
            break
    assert done.returncode == 0 or not check, f"docker {words}: {done.stderr}"
    return done.stdout.strip()


def has_containerd_store():
    return "io.containerd.snapshotter" in docker("info")


@contextlib.contextmanager
def one_at_a_time(name):
    """Keep parallel test workers from building the same thing twice."""
    BUILD.mkdir(exist_ok=True)
    with open(BUILD / f"{re.sub(r'[^a-z0-9]', '-', name)}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def import_folder(root, tag, *changes):
    """Make the image `tag` from a folder. `changes` are Dockerfile lines such as `USER app`."""
    with subprocess.Popen(["tar", "-C", root, "-c", "."], stdout=subprocess.PIPE) as tar:
        docker("import", *[f"--change={c}" for c in changes], "-", tag, stdin=tar.stdout)
    return tag


def write_files(root, files):
    for name, content in files.items():
        path = Path(root, name.lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copy(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            path.chmod(0o755)


def add_shared_libraries(root, *programs):
    """Copy in whatever the dynamic loader needs for `programs`."""
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    needed = set(re.findall(r"(/\S+) \(0x", listing))
    write_files(root, {path: Path(path) for path in needed if not path.startswith(str(root))})


def add_driver_needs(root):
    """The parts of the C library that the driver's library opens. Returns their folder."""
    folder = next(Path(root).glob("lib*/**/libc.so.6")).parent.relative_to(root)
    for name in ("libdl.so.2", "librt.so.1", "libpthread.so.0", "libm.so.6"):
        write_files(root, {f"{folder}/{name}": Path("/", folder, name)})
    return folder


def add_busybox(root):
    busybox = shutil.which("busybox")
    assert busybox, "install busybox-static"
    write_files(root, {"bin/busybox": Path(busybox), "etc/passwd": PASSWD})
    write_files(root, {"etc/group": "root:x:0:\napp:x:1000:\n"})
    add_shared_libraries(root, busybox)
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if applet != "busybox":
            Path(root, "bin", applet).symlink_to("busybox")
    if not Path(root, "bin/printenv").exists():  # Debian's build lacks it.
        write_files(root, {"bin/printenv": '#!/bin/sh\nfor n; do eval echo \\"\\$$n\\"; done\n'})
    for folder in ("tmp", "root", "home/app"):
        Path(root, folder).mkdir(parents=True, exist_ok=True)
    Path(root, "tmp").chmod(0o1777)
    Path(root).chmod(0o755)


def busybox_image(tag, *changes, files=None):
    """A 2 MB image with a shell, users root and app, and `files` (path: text, bytes or Path)."""
    with tempfile.TemporaryDirectory() as root:
        add_busybox(root)
        write_files(root, files or {})
        return import_folder(root, tag, "ENV PATH=/bin", *changes)


def derived(base, tag, folder, files, *changes):
    write_files(folder, files)
    container = docker("create", base, "true")
    docker("cp", f"{folder}/.", f"{container}:/")
    docker("commit", *(f"--change={change}" for change in changes), container, tag)
    docker("rm", container)
    return tag


def built_once(tag, build):
    """`build` gets an empty folder and the tag, unless the engine has that image already."""
    with one_at_a_time(tag):
        if not docker("images", "-q", tag):
            with tempfile.TemporaryDirectory() as root:
                build(Path(root), tag)
    return tag


def python_image(name, *requirements):
    """Busybox, this interpreter as `python3`, and `requirements`. Built once an engine."""
    recipe = hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()[:8]

    def build(root, tag):
        add_busybox(root)
        _add_python(root, requirements)
        import_folder(root, tag, "ENV PATH=/bin", "ENV PYTHONPATH=/site-packages")

    return built_once(f"warmcontainer-test/{name}:{recipe}", build)


def jax_image():
    """An image with a real compile cache that works on the CPU."""
    return python_image("jax", "jax")


def compiler_image():
    """Real libraries that compile on the CPU, with this host's C++ compiler."""
    packages = ("torch==2.13.0", "numpy", "numba", "warp-lang", "ninja", "setuptools", "sympy")
    base = python_image("stale", *packages)

    def build(root, tag):
        _add_compiler(root)
        derived(base, tag, root, {}, "ENV PATH=/usr/bin:/bin:/site-packages/bin")

    return built_once(f"{base}-compiler", build)


def _add_compiler(root):
    machine = subprocess.check_output(["g++", "-dumpmachine"], text=True).strip()
    for folder in ("/usr/include", "/usr/lib/gcc", sysconfig.get_path("include")):
        subprocess.run(["cp", "-rL", "--parents", folder, root], capture_output=True)
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)  # Python may be in root's home.
    programs = [Path("/usr/bin", name) for name in ("g++", "c++", "gcc", "as", "ld", "openssl")]
    patterns = ("*crt*.o", "libc.*", "libc_*.a", "libm.*", "libm-*", "libmvec.*", "libgcc_s.*")
    patterns += ("libpthread.*", "libgomp.*", "libdl.*", "librt.*")
    linked = [path for pattern in patterns for path in Path("/usr/lib", machine).glob(pattern)]
    write_files(root, {str(path): path for path in programs + linked})
    write_files(root, {str(path).removeprefix("/usr"): path for path in linked})
    add_shared_libraries(root, *programs, *root.glob("usr/lib/gcc/*/*/cc1plus"))


def _add_python(root, requirements):
    python = Path(sys.executable).resolve()
    library = Path(sysconfig.get_path("stdlib")).resolve()
    unneeded = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unneeded)
    write_files(root, {str(python): python})
    (root / "bin/python3").symlink_to(python)
    if requirements:
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--target", root / "site-packages"]
        subprocess.run([*pip, *requirements], check=True)
    # Conda's modules find their libraries by their own path, so the originals are asked too.
    add_shared_libraries(root, python, *root.rglob("*.so"), *library.glob("lib-dynload/*.so"))


@functools.cache
def can_be_privileged(image):
    """Docker 20.10 asks for every capability, and fails on a host that lacks one."""
    return bool(docker("run", "--rm", "--network=none", "--privileged", image, "id", check=False))
