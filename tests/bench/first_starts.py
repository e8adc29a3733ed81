"""First starts of whole frameworks against their limit, and cuBLAS with and without splitting."""

import contextlib
import ctypes
import json
import os
import statistics
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.folders import empty_store
from tests.bench.timing import PROGRAM, seconds
from tests.support import images
from tests.support.gpu_images import GPU_FLAGS, PRODUCT_IS_RIGHT, cublas_image
from tests.support.stacks import STACKS
from tests.support.stand_in import entries, helpers_of, wait_for
from warmcontainer.precompile import split_compile

PLAIN_LIMIT_S = int(os.environ.get("PLAIN_LIMIT_S", 1200))
_IN_OPEN = 0x20


@contextlib.contextmanager
def entries_opened(store):
    """A set that afterwards holds the file name of each entry that anyone opened."""
    libc, names = ctypes.CDLL(None), set()
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        for folder in store.glob("caches/*/driver-*/data/?/?"):
            assert libc.inotify_add_watch(events.fileno(), bytes(folder), _IN_OPEN) > 0
        yield names
        data = events.read(1 << 24)
    while data:
        length = struct.unpack_from("I", data, 12)[0]
        names.add(data[16 : 16 + length].rstrip(b"\0").decode())
        data = data[16 + length :]


def cpu_by_entry(store):
    (ledger,) = store.glob("caches/*/driver-*/ledger")
    return {row[0][4:]: float(row[3]) for row in map(str.split, ledger.read_text().splitlines())}


def first_start(store, image, command):
    """The limit counts only what workers compiled and the second run then read."""
    words = [*GPU_FLAGS, image, *command]
    yield "first_run", seconds([*PROGRAM, "run", *words], store)
    wait_for(lambda: not helpers_of(store))
    before = entries(store)
    with entries_opened(store) as needed:
        yield "second_run", seconds([*PROGRAM, "run", *words], store)
    assert entries(store) == before, "the second run added entries"
    seconds([*PROGRAM, "verify", *words], store)
    cpu_s = cpu_by_entry(store)
    yield "limit", sum(cpu_s.get(name, 0) for name in needed) / os.cpu_count()
    yield "unneeded_compiles", sum(s for n, s in cpu_s.items() if n not in needed) / os.cpu_count()


def stacks(folder):
    for stack in STACKS:
        store, image = empty_store(folder), stack.image()
        for name, value in first_start(store, image, stack.command):
            yield f"{stack.name}_{name}", value
        line = [*PROGRAM, "run", *GPU_FLAGS, image, *stack.command]
        opted = ["env", f"WARMCONTAINER_ENABLE={stack.opt_in}", *line]
        yield f"{stack.name}_no_autotune", seconds(opted, store, stack.says_with_opt_in)


def tensorflow_timeline(folder):
    """TensorFlow's first start under `timeline`, and then under `run`. Each needs every core."""
    stack = STACKS[0]
    words, store = [*GPU_FLAGS, stack.image(), *stack.command], empty_store(folder)
    env, started = {**os.environ, "WARMCONTAINER_HOME": str(store)}, time.perf_counter()
    record = json.loads(subprocess.check_output([*PROGRAM, "timeline", "--json", *words], env=env))
    yield "tensorflow_timeline", time.perf_counter() - started
    unknown_s = sum(p["seconds"] for p in record["phases"] if p["name"] == "unattributed")
    wait_for(lambda: not helpers_of(store))
    yield "tensorflow_timeline_unattributed", unknown_s
    yield (
        "tensorflow_timeline_run",
        seconds([*PROGRAM, "run", *words], store := empty_store(folder)),
    )
    wait_for(lambda: not helpers_of(store))


def plain_stacks(_folder):
    """Each takes one core, so they run side by side. One that is stopped is named `over`."""

    def plain(stack):
        name, started = f"wc-bench-plain-{stack.name}", time.perf_counter()
        line = ["docker", "run", f"--name={name}", *GPU_FLAGS, stack.image(), *stack.command]
        try:
            subprocess.run(line, capture_output=True, check=True, timeout=PLAIN_LIMIT_S)
        except subprocess.TimeoutExpired:
            images.docker("rm", "-f", name)
            return f"{stack.name}_plain_over", PLAIN_LIMIT_S
        return f"{stack.name}_plain", time.perf_counter() - started

    with ThreadPoolExecutor() as pool:
        yield from pool.map(plain, STACKS)


def splitting(folder, rounds=3):
    """Each `warm` has an empty store, so those that split also pay for the driver's trial."""
    image, taken, kernels = cublas_image(), {"true": [], "false": []}, {}
    for split in [*taken] * rounds:
        store = empty_store(folder)
        line = ["env", f"WARMCONTAINER_SPLIT={split}", *PROGRAM, "warm", image]
        taken[split].append(seconds(line, store))
        strict = [*PROGRAM, "run", "--warm-strict", *GPU_FLAGS, image]
        seconds(strict, store, PRODUCT_IS_RIGHT)
        cubins = {entry.name: split_compile.read_entry(entry)[1] for entry in entries(store)}
        kernels[split] = {name: split_compile.machine_code(c) for name, c in cubins.items()}
    assert kernels["true"] == kernels["false"], "split compiles gave other machine code"
    count = sum(name.startswith(b".text") for code in kernels["true"].values() for name in code)
    print(f"{count} kernels are identical")
    yield "warm_split", statistics.median(taken["true"])
    yield "warm_unsplit", statistics.median(taken["false"])


def judge(targets, s):
    targets.check(
        "warm without / with splitting", s["warm_unsplit"] / s["warm_split"], at_least=1.2
    )
    if timeline_s := s.get("tensorflow_timeline"):
        targets.check(
            "tensorflow: timeline / run", timeline_s / s["tensorflow_timeline_run"], at_most=1.05
        )
        share = 1 - s["tensorflow_timeline_unattributed"] / timeline_s
        targets.check("tensorflow: the share that timeline attributes", share, at_least=0.85)
    for name in (stack.name for stack in STACKS):
        beyond_warm_s = s[f"{name}_first_run"] - s[f"{name}_second_run"]
        targets.check(
            f"{name}: first start / limit", beyond_warm_s / s[f"{name}_limit"], at_most=1.25
        )
