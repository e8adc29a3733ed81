"""vLLM with a 7B model, on the line of its own documentation. VLLM_7B_MODEL is its folder."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.bench.against_by_hand import side_by_side
from tests.bench.folders import empty_store
from tests.bench.timing import PROGRAM, seconds
from tests.support import current_servers
from tests.support.gpu_images import GPU_FLAGS
from tests.support.images import docker
from tests.support.snapshots import logs
from tests.support.stand_in import helpers_of, wait_for

NETWORK = "warmcontainer-bench"
SMALL_CACHE = ["--kv-cache-memory-bytes=1000000000", "--gpu-memory-utilization=0.05"]
RUN, RESUME = [*PROGRAM, "run"], [*PROGRAM, "run", "--warm-snapshot"]
PORTS = itertools.count(21000)
_BODY = {"prompt": "A cold cache", "max_tokens": 8, "temperature": 0, "logprobs": 1}


def download_folder(folder):
    """The model as Hugging Face's client keeps it, in hard links."""
    top = Path(tempfile.mkdtemp(dir=folder))
    (files := top / "hub/models--test--7b/snapshots" / ("c" * 40)).mkdir(parents=True)
    for path in Path(os.environ["VLLM_7B_MODEL"]).iterdir():
        (files / path.name).hardlink_to(path)
    (files.parents[1] / "refs").mkdir()
    (files.parents[1] / "refs/main").write_text(files.name)
    return top


def line_of(downloads, *options, repeatable=True):
    docker("network", "create", NETWORK, check=False)
    flags = " ".join(GPU_FLAGS[1:]).replace("--network none", f"--network={NETWORK}").split()
    flags += [f"-v{downloads}:/root/.cache/huggingface", "-eHF_TOKEN", "--ipc=host"]
    flags += ["-eHF_HUB_OFFLINE=1", "-eVLLM_NO_USAGE_STATS=1"]
    command = ["python3", "-m", "vllm.entrypoints.cli.main", "serve", "test/7b"]
    command += ["--max-model-len=2048", *options]
    if repeatable:
        flags.append(current_servers.UNTIMED_FLAG)
        command.append(current_servers.UNTIMED_OPTION)
    return [*flags, os.environ["VLLM_IMAGE"], *command]


def await_answer(container, port):
    """The log probabilities of a server's answer on a published port. It must not be an error."""
    url, kind = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(_BODY).encode(), kind)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for attempt in itertools.count(1):
        try:
            return current_servers.log_probabilities(opener.open(request, timeout=900).read())
        except urllib.error.HTTPError:
            raise
        except OSError:
            time.sleep(0.01)
        if attempt % 1000 == 0:
            assert docker("ps", "-q", f"--filter=id={container}"), logs(container)[-3000:]
    return None


def first_answer(program, line, store):
    """The seconds from a command to the first answer, and that. `program` ends with `run`."""
    port, env = next(PORTS), {**os.environ, "WARMCONTAINER_HOME": str(store)}
    words, started = [*program, "-d", f"-p127.0.0.1:{port}:8000", *line], time.monotonic()
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True) as run:
        container = run.stdout.readline().strip()
        try:
            answer = await_answer(container, port)
            taken_s = time.monotonic() - started
            assert "starting from the caches" not in logs(container), logs(container)[:900]
            return taken_s, answer
        finally:
            docker("rm", "-f", container)


def take(line, store):
    """The seconds that `snapshot` takes, and the snapshot's folder."""
    env, started = {**os.environ, "WARMCONTAINER_HOME": str(store)}, time.monotonic()
    said = subprocess.check_output([*PROGRAM, "snapshot", "--json", *line], env=env)
    return time.monotonic() - started, store / "snapshots" / json.loads(said)["id"]


def later_starts(line, store, count=5, program=RESUME, before=list):
    """The median time of several starts, and the answer that all of them must give."""

    def start():
        before()
        time.sleep(1.5)  # The agent gets its next driver ready.
        return first_answer(program, line, store)

    times, answers = zip(*(start() for _ in range(count)), strict=True)
    print("starts:", *(f"{each:.2f}" for each in times), flush=True)
    assert answers.count(answers[0]) == count
    return statistics.median(times), answers[0]


def drop_page_cache():
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def disk_seconds(folder):
    """How long the disk needs to read a folder's files, and to write as many bytes."""
    size_bytes = sum(path.stat().st_size for path in folder.iterdir())
    drop_page_cache()
    pieces = [(p, at) for p in folder.iterdir() for at in range(0, p.stat().st_size, 64 << 20)]

    def read(piece):
        with open(piece[0], "rb") as file, open(os.devnull, "wb") as nowhere:
            os.sendfile(nowhere.fileno(), file.fileno(), piece[1], 64 << 20)

    started = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, pieces))
    read_s, started, block = time.monotonic() - started, time.monotonic(), os.urandom(64 << 20)
    with tempfile.TemporaryFile(dir=folder.parent) as file:
        for _ in range(16):
            file.write(block)
        os.fsync(file.fileno())
    return read_s, (time.monotonic() - started) * size_bytes / (1 << 30)


def largest_difference(ours, theirs):
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def differences(**pairs):
    for name, ((_, first), (_, second)) in pairs.items():
        print(name, first, second, flush=True)
        yield f"vllm_7b_{name}_millionths", 1e6 * largest_difference(first, second)


def vllm_7b_timed_answers(folder):
    """Without the settings for repeatable answers, plain Docker's own starts differ too."""
    line = line_of(download_folder(folder), *SMALL_CACHE, repeatable=False)
    ours = partial(first_answer, RUN, line, empty_store(folder))
    plain = partial(first_answer, ["docker", "run"], line, "")
    cold, cached = side_by_side(plain=plain, again=plain, ours=ours), ours()
    yield from differences(
        timed_plain_to_plain=(cold["again"], cold["plain"]),
        timed_cached_to_plain=(cached, cold["plain"]),
        timed_cached_to_its_cold=(cached, cold["ours"]),
    )


def restored_elsewhere(line, snapshot, folder, shared):
    """Resume a copy of a snapshot, in the folder `shared`, with a new store and copied weights."""
    (mount,) = [word for word in line if word.endswith(":/root/.cache/huggingface")]
    downloads, store = Path(tempfile.mkdtemp(dir=folder), "copy"), empty_store(folder)
    with ThreadPoolExecutor() as pool:
        copying = pool.submit(shutil.copytree, snapshot, Path(shared, snapshot.name))
        shutil.copytree(mount[2:].partition(":")[0], downloads)
        copying.result()
    line = [f"-v{downloads}:/root/.cache/huggingface" if w == mount else w for w in line]
    there = ["env", f"WARMCONTAINER_SNAPSHOT_DIR={shared}"]
    yield (
        "vllm_7b_elsewhere_check",
        seconds([*there, *PROGRAM, "snapshot", "--check", *line], store),
    )
    os.sync()
    restored_s, answer = later_starts(line, store, program=[*there, *RESUME])
    yield "vllm_7b_elsewhere_restored", restored_s
    seconds([*PROGRAM, "agent", "stop"], store)
    shutil.rmtree(downloads), shutil.rmtree(Path(shared, snapshot.name))
    return answer


def vllm_7b_snapshot(folder, store=None, meanwhile=lambda line, store: (), shared=None):
    """Every start has the host to itself. `store` must be empty."""
    line, store = line_of(download_folder(folder)), store or empty_store(folder)
    plain_s, wanted = first_answer(["docker", "run"], line, "")
    yield "vllm_7b_plain", plain_s
    yield "vllm_7b_first_run", first_answer(RUN, line, store)[0]
    wait_for(lambda: not helpers_of(store), 300)
    cached_s, answer = later_starts(line, store, 3, RUN)
    yield "vllm_7b_cached", cached_s
    yield "vllm_7b_cached_to_plain_millionths", 1e6 * largest_difference(answer, wanted)
    taking_s, snapshot = take(line, store)
    yield "vllm_7b_taking", taking_s
    weights = Path(os.environ["VLLM_7B_MODEL"]).glob("*.safetensors")
    for name, paths in (("weights", weights), ("snapshot", snapshot.iterdir())):
        yield f"vllm_7b_{name}_gib", sum(path.stat().st_size for path in paths) / (1 << 30)
    os.sync()
    first_answer(RESUME, line, store)  # It starts the agent.
    restored_s, answer = later_starts(line, store)
    yield "vllm_7b_restored", restored_s
    yield "vllm_7b_restored_to_plain_millionths", 1e6 * largest_difference(answer, wanted)
    yield from zip(("vllm_7b_disk_read", "vllm_7b_disk_write"), disk_seconds(snapshot), strict=True)
    yield "vllm_7b_restored_from_disk", later_starts(line, store, 3, before=drop_page_cache)[0]
    yield from meanwhile(line, store)
    copied = yield from restored_elsewhere(
        line, snapshot, folder, shared or tempfile.mkdtemp(dir=folder)
    )
    yield "vllm_7b_elsewhere_to_plain_millionths", 1e6 * largest_difference(copied, wanted)

    seconds([*PROGRAM, "cache", "rm", snapshot.name], store)
    take([*line, *SMALL_CACHE], store)
    os.sync()
    first_answer(RESUME, [*line, *SMALL_CACHE], store)
    yield "vllm_7b_small_cache_restored", later_starts([*line, *SMALL_CACHE], store)[0]


def judge(targets, figures):
    s = {name.removeprefix("vllm_7b_"): value for name, value in figures.items()}
    for name in ("cached_to_plain", "restored_to_plain", "elsewhere_to_plain"):
        if f"{name}_millionths" in s:
            targets.check(f"7B: difference, {name}", s[f"{name}_millionths"], at_most=0)
    if "small_cache_restored" not in s:
        return
    targets.check("7B: cached / restored", s["cached"] / s["restored"], at_least=10)
    for what, ratio, most in (
        ("snapshot / weights", s["snapshot_gib"] / s["weights_gib"], 1.4),
        ("default / small KV cache", s["restored"] / s["small_cache_restored"], 1.2),
        ("from a copy / where it was taken", s["elsewhere_restored"] / s["restored"], 1.2),
        ("restored from the disk / the disk", s["restored_from_disk"] / s["disk_read"], 1.2),
        ("taking, less writing / cached", (s["taking"] - s["disk_write"]) / s["cached"], 2),
    ):
        targets.check(f"7B: {what}", ratio, at_most=most)
