"""What a release shows to programs, and what it stores. Both work on any version of the code.

`make release-fixtures RELEASE=COMMIT` runs them on that commit, and keeps the results in a folder
of its name. The tests then hold today's code to every such folder.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.support import images, releases, stand_in
from tests.support.commands import runner
from tests.support.images import docker
from tests.support.registry import Registry

IMAGE, BAKED = "wc-release/app:1", "wc-release/app:baked"
# A trust record names its file by the full path.
PROJECT = Path("/tmp/warmcontainer-release-project")
CONFIG = """version: 1
max_size: 7G
enable: [huggingface]
kinds:
  tvm: {variable: TVM_CACHE_DIR, self_keyed: true}
images:
  wc-release/*: {jobs: 1}
"""
VARIABLES = ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TVM_CACHE_DIR", "HF_HUB_CACHE")
ENABLE = "--warm-enable=torch-extensions"
_DESCRIBE_API = """
import inspect, warmcontainer as w
print(*w.__all__, *(f"Plan[{n}] is {name}" for n, name in enumerate(w.Plan._fields)), sep="\\n")
for f in (w.run, w.plan, w.Plan.apply, w.WarmcontainerError.__init__):
    for n, p in enumerate(inspect.signature(f).parameters.values()):
        place = n if p.kind == p.POSITIONAL_OR_KEYWORD else p.kind.name
        print(f"{f.__qualname__}({place}: {p.name} = {p.default!r})")
"""


def archive_name():
    """The first release kept caches by image ID, and each image store has IDs of its own."""
    return f"stored{'-containerd' * images.has_containerd_store()}.tar.xz"


def tools():
    """The image holds no program, so that the fixtures hold nobody else's binaries."""
    return {"/busybox": shutil.which("busybox"), "/workload": stand_in.built() / "workload"}


def start(wc, image, *command, options=()):
    """A container of `image` with the tools copied in, so that it has no mount of the user's."""
    gpu = ["--network=none", "--device=/dev/null:/dev/nvidia0", "--warm-no-precompile"]
    line = wc("run", "--warm-dry-run", *gpu, *options, image, *command).stdout
    wc("run", "--rm", *gpu, *options, image, "/absent", status=None)  # Gets the folders ready.
    return start_plain(*shlex.split(line)[2:])


def start_plain(*words):
    container = docker("create", *words)
    try:
        for target, source in tools().items():
            docker("cp", "-L", source, f"{container}:{target}")
        return docker("start", "-a", container)
    finally:
        docker("rm", "-fv", container)


def surface(wc):
    """One line for each name, argument, flag and JSON field. It needs IMAGE in a filled store."""
    found = subprocess.check_output([sys.executable, "-c", _DESCRIBE_API], text=True).splitlines()
    found += _flags(wc, ())
    run = ("--network=none", f"--volume={tools()['/busybox']}:/busybox", IMAGE, "/busybox", "true")
    Path("start.log").write_text("2026-01-01T00:00:00Z one\n2026-01-01T00:05:00Z two\n")
    for name, words in {
        "config": (),
        "cache ls": (),
        "warm": (IMAGE,),
        "verify": run,
        "bench": ("--repeat=1", *run),
        "doctor": (),
        f"doctor {IMAGE}": (),
        "doctor --log start.log": (),
    }.items():
        document = json.loads(wc(*name.split(), "--json", *words, status=None).stdout)
        found += (f"{name} --json: {field}" for field in _fields(document, ""))
    return sorted(set(found))


def _flags(wc, command):
    options = wc(*command, "--help").stdout
    commands = options.partition("\nOptions:\n")[2].partition("\n\n")[2]
    for declared in re.findall(r"(?m)^  (-.*?)(?:  |$)", options):
        takes_value = not declared.split()[-1].startswith("-")
        for flag in re.findall(r"(?<![\w-])-[\w-]+", declared):
            yield " ".join([*command, flag, *["VALUE"] * takes_value])
    for name in re.findall(r"(?m)^  (\w+)  ", commands):
        if command or name not in ("compose", "docker"):  # Their flags are Docker's.
            yield from _flags(wc, (*command, name))


def _fields(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    # What depends on the host is held to be there, but not to one type.
    elif value is not None and not path.startswith((".engine", ".findings", ".store", ".toolkit")):
        yield f"{path} {'number' if type(value) in (int, float) else type(value).__name__}"
    yield path


def _store(wc, folder):
    """Fill `folder` with one of each stored format."""
    with tempfile.TemporaryDirectory() as root:
        files = {stand_in.LIB: stand_in.library("one", "two"), "etc/passwd": images.PASSWD}
        images.write_files(root, files)
        Path(root).chmod(0o755)
        images.import_folder(root, IMAGE)
    (PROJECT / "warmcontainer.yaml").write_text(CONFIG)
    wc("config", "trust")
    wc("warm", IMAGE)
    writes = "; ".join(f"echo {name} > ${name}/entry" for name in VARIABLES)
    start(wc, IMAGE, "/busybox", "sh", "-c", writes, options=[ENABLE])
    wc("cache", "export", IMAGE, "-o", folder / "archive")
    wc("bake", "--from-store", IMAGE, "--tag", BAKED)
    with Registry(folder / "registry") as registry:
        wc("cache", "push", IMAGE, registry.repository)
    (folder / "registry/log").unlink()
    (folder / "registry/config.yml").unlink()
    docker("save", "-o", folder / "images.tar", IMAGE, BAKED)
    shutil.copy(PROJECT / "warmcontainer.yaml", folder)


def record(commit):
    target = Path(__file__).with_name(commit)
    with tempfile.TemporaryDirectory() as work, pytest.MonkeyPatch.context() as patch:
        code, stored = releases.code_of(commit), Path(work, "stored")
        stored.mkdir()
        PROJECT.mkdir()
        patch.chdir(PROJECT)
        patch.setenv("PYTHONPATH", str(code))
        patch.setenv("WARMCONTAINER_HOME", str(stored / "store"))
        patch.setenv("XDG_CONFIG_HOME", str(stored / "config"))
        stand_in.StandIn(Path(work, "gpu"), patch)
        wc = runner(releases.program_of(commit))
        try:
            _store(wc, stored)
            target.mkdir(exist_ok=True)
            # These memos name this host's files.
            for name in ("replay", "machine", "engine"):
                for memo in stored.glob(f"store/memos/{name}-*"):
                    memo.unlink()
            with tarfile.open(target / archive_name(), "w:xz") as packed:
                packed.add(stored, ".")
            (target / "surface.txt").write_text("\n".join([*surface(wc), ""]))
        finally:
            shutil.rmtree(PROJECT)
            docker("rmi", IMAGE, BAKED, check=False)


if __name__ == "__main__":
    record(sys.argv[1])
