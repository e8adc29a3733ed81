"""`make demo`: a real compile cache going from cold to warm across two real containers."""

import os
import shutil
import subprocess
import tempfile
import time

from tests.bench.timing import PROGRAM
from tests.support import gpu_images, images, servers, snapshots, workloads
from tests.support.stand_in import wait_for
from warmcontainer.gpu import detect


def compare(title, words, store):
    print(f"\n{title}")
    taken_s = []
    for start in ("first container ", "second container"):
        started = time.perf_counter()
        environment = {**os.environ, "WARMCONTAINER_HOME": store}
        subprocess.run([*PROGRAM, "run", *words], env=environment, check=True)
        taken_s.append(time.perf_counter() - started)
        print(f"  {start}: {taken_s[-1]:.1f} s", flush=True)
    print(f"  The warm start is {taken_s[0] / taken_s[1]:.1f} times faster.", flush=True)


def show_snapshot(store):
    print(
        "\nA JAX server is resumed from a snapshot, and skips imports and tracing too.", flush=True
    )
    environment = {**os.environ, "WARMCONTAINER_HOME": store}
    if os.geteuid() == 0 and shutil.which("apt-get"):  # It then needs no registry.
        environment.setdefault("WARMCONTAINER_SNAPSHOT_IMAGE", snapshots.helper_image())
    options, command = servers.jax_server(24)
    line = [*options, "--network=none", images.jax_image(), *command]
    subprocess.run([*PROGRAM, "snapshot", *line], env=environment, check=True)
    print("\nIt is stopped as an idle server would be, and plain `docker start` resumes it.")
    create = [*PROGRAM, "create", "--warm-snapshot", *line[len(options) :]]
    container = subprocess.check_output(create, env=environment, text=True).strip()
    try:
        for _ in range(2):
            began = time.perf_counter()
            images.docker("start", container)
            ask = ("exec", container, "wget", "-qO-", f"http://127.0.0.1:{servers.PORT}/")
            wait_for(lambda: subprocess.run(["docker", *ask], capture_output=True).returncode == 0)  # noqa: B023
            print(f"  from `docker start` to its answer: {time.perf_counter() - began:.1f} s")
            images.docker("stop", "-t1", container)
        subprocess.run([*PROGRAM, "agent", "status"], env=environment, check=True)
    finally:
        images.docker("rm", "-f", container)
        subprocess.run([*PROGRAM, "agent", "stop"], env=environment, check=True)


def main():
    print("Building an image with JAX from this machine's Python...", flush=True)
    jax = ["--rm", "--network=none", images.jax_image(), "python3", "-c"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
        try:
            compare(
                "JAX compiles a training step for the CPU.",
                [*jax, workloads.JAX_TRAINING_STEP.format(layers=12)],
                store,
            )
            show_snapshot(store)
            if not detect.machine().gpus:
                print("\nThis host has no NVIDIA GPU, so the CUDA driver's cache is not shown.")
            elif not gpu_images.can_get_cublas():
                print("\nInstall micromamba or set CUBLAS_DIR to see the CUDA driver's cache too.")
            else:
                cublas = [*gpu_images.GPU_FLAGS, gpu_images.cublas_image()]
                compare(
                    "The CUDA driver compiles cuBLAS 10.1, if this GPU is newer.", cublas, store
                )
            print(flush=True)
        finally:
            environment = {**os.environ, "WARMCONTAINER_HOME": store}
            subprocess.run([*PROGRAM, "cache", "ls"], env=environment)
            prune = [*PROGRAM, "cache", "prune", "--max-size=0"]
            subprocess.run(prune, env=environment, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
