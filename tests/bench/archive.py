"""Time export and import beside tar and zstd: python -m tests.bench.archive [GB [FILES]]

Each figure is the median of interleaved runs of whole commands, from and to the same disk, with
the same zstd level and threads. Exits 1 if a target is missed.
"""

import os
import random
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from tests.bench.timing import PROGRAM, Targets, interleaved
from tests.support.stored import TAG_PART, make_public
from warmcontainer.store.cache_folder import CacheFolder
from warmcontainer.store.root import Store
from warmcontainer.transfer import archive

ROUNDS = 5
FILES_PER_ENTRY = 7


def fill(folder, size_bytes, files):
    """A folder for each kernel, as Triton has, with files cut from real machine code and text."""
    library = Path(sysconfig.get_path("platlib"))
    sources = [*sorted(library.rglob("*.so")), *sorted(library.rglob("*.py"))]
    corpus = b"".join(path.read_bytes() for path in sources)
    chooser = random.Random(0)
    weights = [chooser.lognormvariate(0, 1) for _ in range(files)]
    scale = size_bytes / sum(weights)
    for number, weight in enumerate(weights):
        entry = folder / f"{number // FILES_PER_ENTRY:052x}"
        entry.mkdir(exist_ok=True)
        length = min(round(weight * scale), len(corpus) - 1)
        start = chooser.randrange(len(corpus) - length)
        (entry / f"kernel.{number % FILES_PER_ENTRY}").write_bytes(corpus[start : start + length])


def measure(command, store, peaks_mb, output):
    """A small go-between starts the command: a child of this process would inherit its peak."""
    shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
    if not output.suffix:
        output.mkdir()
    os.sync()
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _PEAK, "bash", "-o", "pipefail", "-c", command],
        env=os.environ | {"WARMCONTAINER_HOME": str(store)},
        capture_output=True,
        text=True,
    )
    elapsed_s = time.perf_counter() - started
    assert done.returncode == 0, done.stderr
    peaks_mb.append(int(done.stdout) * 1024 / 1e6)
    return elapsed_s


_PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""


def main(gigabytes="2", files="50000"):
    targets, ours = Targets(), shlex.join(PROGRAM)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        full, empty, plain = (Path(folder, name) for name in ("full", "empty", "plain"))
        cache = CacheFolder(Store(str(full)).open(), "app")
        with cache.held():
            cache.prepare(TAG_PART, ["triton"])
        data = Path(cache.data_path(TAG_PART))
        fill(data / "triton", float(gigabytes) * 1e9, int(files))
        make_public(cache, TAG_PART)
        zstd = f"zstd -q -{archive.LEVEL} -T{archive.THREADS}"
        jobs = {
            "export": (
                (f"{ours} cache export app -o ours.zst", full, Path("ours.zst")),
                (f"tar -C {shlex.quote(str(data))} -c . | {zstd} >tar.zst", full, Path("tar.zst")),
            ),
            "import": (
                (f"{ours} cache import ours.zst", empty, empty),
                ("zstd -qdc tar.zst | tar -C plain -x", empty, plain),
            ),
        }
        for name, (mine, theirs) in jobs.items():
            peaks_mb = []
            took = interleaved(
                ROUNDS,
                ours=lambda job=mine, peaks=peaks_mb: measure(job[0], job[1], peaks, job[2]),
                tar=lambda job=theirs: measure(job[0], job[1], [], job[2]),
            )
            print(f"{name}: {took['ours']:.2f} s, tar with zstd: {took['tar']:.2f} s")
            targets.check(f"{name} time against tar", took["ours"] / took["tar"], at_most=2)
            targets.check(f"{name} peak memory in MB", max(peaks_mb), at_most=200)
        print(f"archive: {os.path.getsize('ours.zst') / 1e6:.0f} MB")
        (copy,) = empty.glob("caches/*/tag-*/data")
        subprocess.run(["diff", "-rq", data, copy], check=True)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
