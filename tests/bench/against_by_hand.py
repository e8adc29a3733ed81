"""Today's servers under `run`, against plain Docker with their cache folders mounted by hand."""

import json
import os
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.bench.folders import empty_store, folder_for_stores
from tests.bench.timing import PROGRAM, Targets, interleaved
from tests.support import current_servers, framework_images
from tests.support.current_servers import by_hand, first_answer, log_probabilities
from tests.support.gpu_images import GPU_FLAGS
from tests.support.stand_in import helpers_of, wait_for

ROUNDS = int(os.environ.get("ROUNDS", 3))
UNCHECKED = "--warm-enable=aotautograd,tvm-ffi,tilelang,quack,cute-dsl,torch-extensions"


def side_by_side(**starts):
    with ThreadPoolExecutor(len(starts)) as pool:
        futures = {name: pool.submit(start) for name, start in starts.items()}
    return {name: future.result() for name, future in futures.items()}


def timeline(server, image, store):
    """The seconds of a start under `timeline`, and how many of them it leaves unattributed."""
    line = server.asking(image, f"{store}.body")
    command = [*PROGRAM, "timeline", "--json", f"--trace={store}.{os.urandom(2).hex()}.json", *line]
    env = {**os.environ, "WARMCONTAINER_HOME": str(store)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    record = json.loads(done.stdout)
    unknown_s = sum(p["seconds"] for p in record["phases"] if p["name"] == "unattributed")
    return record["seconds"], unknown_s


def compare(name, server, image, folder, same_answer=bytes):
    """`image` has no bytecode. All the starts of one round run at once, on one GPU."""
    shipped, mounts = current_servers.with_bytecode(image), by_hand(tempfile.mkdtemp(dir=folder))
    stores = [empty_store(folder) for _ in range(3)]
    starts = {
        "by_hand": partial(first_answer, ["docker", "run", *mounts], server, image),
        "ours": partial(first_answer, [*PROGRAM, "run"], server, image, stores[0]),
        "ours_shipped": partial(
            first_answer, [*PROGRAM, "run", UNCHECKED], server, shipped, stores[1]
        ),
        "timeline": partial(timeline, server, image, stores[2]),
    }
    first = side_by_side(plain=partial(first_answer, ["docker", "run"], server, image), **starts)
    for side in ("plain", "ours", "timeline"):
        yield f"{name}_first_{side}", first[side][0]
    yield f"{name}_first_unattributed", first["timeline"][1]
    starts["by_hand_shipped"] = partial(first_answer, ["docker", "run", *mounts], server, shipped)
    rounds = [side_by_side(**starts) for _ in range(ROUNDS)]
    yield f"{name}_second_ours", rounds[0]["ours"][0]
    for side in starts:
        yield f"{name}_later_{side}", statistics.median(times[side][0] for times in rounds)
    yield f"{name}_later_unattributed", statistics.median(times["timeline"][1] for times in rounds)
    # Another cold start may have picked other kernels. tests/gpu compares with plain Docker.
    for times in rounds:
        assert same_answer(times["ours"][1]) == same_answer(first["ours"][1])


def vllm(folder):
    server = current_servers.vllm(GPU_FLAGS, os.environ["VLLM_MODEL"])
    return compare("vllm", server, os.environ["VLLM_IMAGE"], folder, log_probabilities)


def torch_server(folder):
    server = current_servers.torch_server(GPU_FLAGS)
    return compare("torch_server", server, os.environ["VLLM_IMAGE"], folder)


def judge(targets, s):
    for name in (name for name in ("vllm", "torch_server") if f"{name}_second_ours" in s):
        for above, below, limit in (
            ("later_by_hand", "second_ours", {"at_least": 1.4}),
            ("first_ours", "first_plain", {"at_most": 1.05}),
            ("later_ours_shipped", "later_by_hand_shipped", {"at_most": 1.05}),
            ("first_timeline", "first_ours", {"at_most": 1.05}),
            ("later_timeline", "later_ours", {"at_most": 1.05}),
        ):
            ratio = s[f"{name}_{above}"] / s[f"{name}_{below}"]
            targets.check(f"{name}: {above} / {below}", ratio, **limit)
    for start in ("vllm_first", "vllm_later") if "vllm_later_timeline" in s else ():
        share = 1 - s[f"{start}_unattributed"] / s[f"{start}_timeline"]
        targets.check(f"{start}: the share that timeline attributes", share, at_least=0.85)


def on_the_cpu(folder):
    """The medians of later starts, on an image that ships its bytecode."""
    server = current_servers.torch_server(["--rm"])
    image, store = framework_images.BUILDERS["pytorch"](), Path(folder, "store")
    starts = {
        "by_hand": partial(first_answer, ["docker", "run", *by_hand(folder)], server, image),
        "ours": partial(first_answer, [*PROGRAM, "run", UNCHECKED], server, image, store),
    }
    for start in starts.values():
        start()
    wait_for(lambda: not helpers_of(store))
    return interleaved(
        5, **{side: lambda start=start: start()[0] for side, start in starts.items()}
    )


if __name__ == "__main__":
    targets = Targets()
    with folder_for_stores() as folder:
        print("a torch.compile server:", took := on_the_cpu(folder))
    targets.check("a later start / mounts by hand", took["ours"] / took["by_hand"], at_most=1.05)
    targets.exit()
