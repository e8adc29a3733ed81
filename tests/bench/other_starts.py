"""On a GPU: a server, `torch.compile` with its bytecode, and first starts under Compose."""

import json
import os
import subprocess
import time
from pathlib import Path

from tests.bench import current_stacks
from tests.bench.folders import empty_store
from tests.bench.timing import PROGRAM, seconds
from tests.support import workloads
from tests.support.gpu_images import FRAMEWORKS, GPU_FLAGS, GPU_SERVICE, cublas_with_python
from tests.support.stand_in import helpers_of, wait_for


def server(folder):
    times = current_stacks.server(folder, [*GPU_FLAGS, *FRAMEWORKS], 48)
    return [(f"server_{name}", times[f"{name}_seconds"]) for name in times["ready_seconds"]]


def phases(command, store):
    """The seconds of the whole command, and of each phase whose end it prints."""
    env, started = {**os.environ, "WARMCONTAINER_HOME": str(store)}, time.time()
    said = subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL, text=True)
    ends = {f"_{name}": float(at) for name, at in map(str.split, said.splitlines())}
    ends["_exit"] = time.time()
    begins = dict(zip(ends, [started, *ends.values()], strict=False))
    return {"": ends["_exit"] - started} | {name: ends[name] - begins[name] for name in ends}


def torch_compile(folder):
    store = empty_store(folder)
    line = [*GPU_FLAGS, *FRAMEWORKS, "python3", "-c", workloads.TORCH_TRAINING_STEP]
    yield "torch_compile_warm", seconds([*PROGRAM, "warm", *line], store)
    for side, program, rounds in (("plain", ["docker"], 1), ("warmed", PROGRAM, 3)):
        runs = [phases([*program, "run", *line], store) for _ in range(rounds)]
        for phase, taken_s in sorted(runs, key=lambda run: run[""])[rounds // 2].items():
            yield f"torch_compile_{side}{phase}", taken_s


def compose(folder):
    project = Path(folder, "project")
    project.mkdir()
    service = GPU_SERVICE | {"image": cublas_with_python()}
    (project / "compose.yaml").write_text(json.dumps({"services": {"app": service}}))
    plain = ["docker", "compose", f"--project-directory={project}"]
    up = ["up", "--exit-code-from=app", "app"]
    yield "compose_up", seconds([*PROGRAM, *plain[1:], *up], store := empty_store(folder))
    wait_for(lambda: not helpers_of(store))
    seconds([*plain, "down"])
    files = [f"--from={project}/compose.yaml", "-o", project / "compose.override.yaml"]
    seconds([*PROGRAM, "generate", "compose", *files], empty_store(folder))
    yield "compose_generated", seconds([*plain, *up])
    yield "compose_generated_again", seconds([*plain, *up])
    seconds([*plain, "down", "--volumes"])


def judge(targets, s):
    for name in sorted({"compose_up", "compose_generated"} & set(s)):
        targets.check(f"plain / {name}", s["plain"] / s[name], at_least=5)
    if "torch_compile_warmed" in s:
        ratio = s["torch_compile_plain"] / s["torch_compile_warmed"]
        targets.check("plain / a later torch.compile start", ratio, at_least=2.5)
