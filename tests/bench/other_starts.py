"""On a GPU: a server, `torch.compile` with its bytecode, and first starts under Compose."""

import json
import os
import shlex
import subprocess
from pathlib import Path

from tests.bench import current_stacks
from tests.bench.first_starts import empty_store
from tests.bench.timing import PROGRAM, interleaved, seconds
from tests.support import deploying, images, workloads
from tests.support.gpu_images import FRAMEWORKS, GPU_FLAGS, cublas_image

ALL_GPUS = '{"gpus": "all", "network_mode": "none"}'


def server(folder):
    times = current_stacks.server(folder, [*GPU_FLAGS, *FRAMEWORKS], 48)
    return [(f"server_{name}", times[f"{name}_seconds"]) for name in times["ready_seconds"]]


def torch_compile(folder):
    store = empty_store(folder)
    line = [*GPU_FLAGS, *FRAMEWORKS, "python3", "-c", workloads.TORCH_TRAINING_STEP]
    seconds([*PROGRAM, "warm", *line], store)
    return interleaved(
        1,
        torch_compile_plain=lambda: seconds(["docker", "run", *line]),
        torch_compile_warmed=lambda: seconds([*PROGRAM, "run", *line], store),
    ).items()


def compose(folder):
    """A generated file compiles with the image's Python, so this image gets one."""
    project = Path(folder, "project")
    project.mkdir()
    container = images.docker("create", images.python_image("python"), "true")
    library = images.docker("create", cublas_image())
    copy = f"docker export {library} | docker cp - {container}:/"
    subprocess.run(copy, shell=True, check=True)
    config = json.loads(images.docker("inspect", cublas_image()))[0]["Config"]
    images.docker("commit", container, image := "warmcontainer-test/cublas-python:1")
    images.docker("rm", container, library)
    service = json.loads(os.environ.get("GPU_SERVICE", ALL_GPUS)) | {"image": image}
    service["command"] = [*(config["Entrypoint"] or ()), *(config["Cmd"] or ())]
    service["environment"] = [v for v in config["Env"] or () if v.startswith("LD_")] + service.get(
        "environment", []
    )
    (project / "compose.yaml").write_text(json.dumps({"services": {"app": service}}))
    plain = [deploying.compose_program(), f"--project-directory={project}"]
    up = ["up", "--exit-code-from=app", "app"]
    yield "compose_up", seconds([*PROGRAM, "compose", plain[1], *up], empty_store(folder))
    files = shlex.split(f"--from {project}/compose.yaml -o {project}/compose.override.yaml")
    seconds([*PROGRAM, "generate", "compose", *files], empty_store(folder))
    yield "compose_generated", seconds([*plain, *up])
    seconds([*plain, "down", "--volumes"])


def judge(targets, s):
    for name in sorted({"compose_up", "compose_generated"} & set(s)):
        targets.check(f"plain / {name}", s["plain"] / s[name], at_least=5)
    if "torch_compile_warmed" in s:
        ratio = s["torch_compile_plain"] / s["torch_compile_warmed"]
        targets.check("plain / a later torch.compile start", ratio, at_least=2.5)
