"""Start-up times on a real GPU, against plain `docker run`. Writes them as JSON to argv[1].

Further arguments name the groups to measure again; the others keep their figures.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.bench import (
    against_by_hand,
    first_starts,
    large_model,
    other_starts,
    overhead,
    scale_to_zero,
    snapshots,
)
from tests.bench.first_starts import plain_stacks, splitting, stacks
from tests.bench.folders import empty_store, folder_for_stores
from tests.bench.timing import PROGRAM, Targets, interleaved, seconds
from tests.support import images, workloads
from tests.support.gpu_images import (
    FRAMEWORKS,
    GPU_FLAGS,
    PRODUCT_IS_RIGHT,
    cublas_image,
    lazy_image,
)
from tests.support.snapshots import agent_of
from tests.support.stand_in import helpers_of, wait_for
from warmcontainer.gpu import detect


def median_of(count, measure):
    return statistics.median(measure() for _ in range(count))


def plain(image, *options):
    return seconds(["docker", "run", *GPU_FLAGS, *options, image], prints=PRODUCT_IS_RIGHT)


def timed_warm(image, store):
    """The whole of `warm`, and the part spent scanning the image and copying libraries out."""
    env, started = {**os.environ, "WARMCONTAINER_HOME": str(store)}, time.perf_counter()
    command = [*PROGRAM, "warm", image]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        said = [(line, time.perf_counter() - started) for line in process.stderr]
    elapsed_s = time.perf_counter() - started
    assert process.returncode == 0, said
    yield "warm", elapsed_s
    yield "warm_before_compiling", next(at_s for line, at_s in said if ": compiling " in line)


def cublas(folder):
    image, baked, archive = cublas_image(), "warmcontainer-test/cublas:baked", f"{folder}/archive"

    def run(store, *options):
        return seconds([*PROGRAM, "run", *GPU_FLAGS, *options, image], store, PRODUCT_IS_RIGHT)

    first, ahead, fresh = (empty_store(folder) for _ in range(3))
    yield "first_run", run(first)
    wait_for(lambda: not helpers_of(first))
    yield "second_run", median_of(5, lambda: run(first))
    yield "second_run_uid_1234", median_of(5, lambda: run(first, "--user=1234"))
    yield from timed_warm(image, ahead)
    yield "run_after_warm", run(ahead)
    seconds([*PROGRAM, "cache", "export", image, "-o", archive], ahead)
    yield "import", seconds([*PROGRAM, "cache", "import", archive], fresh)
    yield "run_after_import", run(fresh)
    seconds([*PROGRAM, "verify", *GPU_FLAGS, image], fresh)
    seconds([*PROGRAM, "bake", *GPU_FLAGS, image, "--tag", baked], ahead)
    yield "baked", median_of(5, lambda: plain(baked))
    yield "baked_uid_1234", median_of(5, lambda: plain(baked, "--user=1234"))
    images.docker("rmi", baked)


def baseline(folder):
    yield "plain", plain(cublas_image())


def harmless(folder):
    """First runs that precompiling cannot help, and must not slow."""
    for name in ("native", "lazy"):
        words = ["run", *GPU_FLAGS, lazy_image(), f"/app/{name}"]
        yield from interleaved(
            7,
            **{
                f"{name}_plain": lambda words=words: seconds(["docker", *words]),
                f"{name}_first_run": lambda words=words: seconds(
                    [*PROGRAM, *words], empty_store(folder)
                ),
            },
        ).items()
    for name, value in overhead.measure(GPU_FLAGS, 20).items():
        yield f"true_{name}", value


def frameworks(folder):
    scripts = {
        "jax": workloads.JAX_TRAINING_STEP.format(layers=48),
        "cupy": workloads.CUPY,
    }
    for name, script in scripts.items():
        store = empty_store(folder)
        for start in ("first_run", "second_run"):
            words = [*GPU_FLAGS, *FRAMEWORKS, "python3", "-c", script]
            yield f"{name}_{start}", seconds([*PROGRAM, "run", "--warm-enable=cupy", *words], store)


def judge(s):
    targets = Targets()
    for what, taken_s, times in (
        ("first run", s["first_run"], 5),
        ("warm, then run", s["warm"] + s["run_after_warm"], 6.5),
        ("import, then run", s["import"] + s["run_after_import"], 30),
        *((key, s[key], 100) for key in s if key.startswith(("second_run", "baked"))),
    ):
        targets.check(f"plain / {what}", s["plain"] / taken_s, at_least=times)
    for name in ("native", "lazy"):
        plain_s = s[f"{name}_plain"]
        added_s = s[f"{name}_first_run"] - plain_s
        targets.check(
            f"seconds added to a first {name} run", added_s, at_most=max(0.3, plain_s / 20)
        )
    targets.check("warm run / docker run", s["true_ours"] / s["true_by_hand"], at_most=1.25)
    first_starts.judge(targets, s)
    other_starts.judge(targets, s)
    against_by_hand.judge(targets, s)
    snapshots.judge(targets, s)
    large_model.judge(targets, s)
    scale_to_zero.judge(targets, s)
    return targets


GROUPS = (cublas, splitting, baseline, harmless, frameworks, stacks, plain_stacks)
GROUPS += (first_starts.tensorflow_timeline,)
GROUPS += (other_starts.server, other_starts.torch_compile, other_starts.compose)
GROUPS += (against_by_hand.vllm, against_by_hand.torch_server)
GROUPS += (snapshots.vllm_snapshot, snapshots.torch_server_snapshot)
GROUPS += (large_model.vllm_7b_timed_answers,)
GROUPS += (scale_to_zero.vllm_7b, scale_to_zero.vllm_start)


@contextlib.contextmanager
def removing_agents(folder):
    try:
        yield
    finally:
        for path in Path(folder).glob("*/store/agent"):
            images.docker("rm", "-f", agent_of(path.parent), check=False)


def main(output, *names):
    machine = detect.machine()
    host = {"gpu": machine.gpu_models, "driver": machine.driver, "cores": os.cpu_count()}
    record = json.loads(Path(output).read_text()) if names else {**host, "seconds": {}}
    groups = {group.__name__: group for group in GROUPS}
    with folder_for_stores() as folder, removing_agents(folder):
        for group in names or groups:
            if host != {key: record[key] for key in host}:
                record.setdefault("other_hosts", {})[group] = host
            for name, value in groups[group](folder):
                print(f"{name}: {value:.3f} s", flush=True)
                record["seconds"][name] = round(value, 3)
                Path(output).write_text(json.dumps(record, indent=2) + "\n")
    judge(record["seconds"]).exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
