"""On a GPU: a server, `torch.compile` with its bytecode, and first starts under Compose."""

import json
import os
import statistics
from pathlib import Path

from tests.bench import current_stacks
from tests.bench.first_starts import empty_store
from tests.bench.timing import PROGRAM, seconds
from tests.support import workloads
from tests.support.gpu_images import FRAMEWORKS, GPU_FLAGS, cublas_with_python
from tests.support.stand_in import helpers_of, wait_for

ALL_GPUS = '{"gpus": "all", "network_mode": "none"}'


def server(folder):
    times = current_stacks.server(folder, [*GPU_FLAGS, *FRAMEWORKS], 48)
    return [(f"server_{name}", times[f"{name}_seconds"]) for name in times["ready_seconds"]]


def torch_compile(folder):
    store = empty_store(folder)
    line = [*GPU_FLAGS, *FRAMEWORKS, "python3", "-c", workloads.TORCH_TRAINING_STEP]
    seconds([*PROGRAM, "warm", *line], store)
    yield "torch_compile_plain", seconds(["docker", "run", *line])
    later = [seconds([*PROGRAM, "run", *line], store) for _ in range(3)]
    yield "torch_compile_warmed", statistics.median(later)


def compose(folder):
    project = Path(folder, "project")
    project.mkdir()
    service = json.loads(os.environ.get("GPU_SERVICE", ALL_GPUS)) | {"image": cublas_with_python()}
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
