"""The examples in compose/. `python -m tests.support.examples` writes them again."""

import os
import subprocess
import sys
import tempfile

from tests.support.images import REPO

EXAMPLES = {
    "tensorflow": ("tensorflow/tensorflow:2.1.0-gpu-py3", "python train.py"),
    "mxnet": ("mxnet/python:1.6.0_gpu_cu101_py3", "python3 train.py"),
    "pytorch": ("pytorch/pytorch:2.4.0-cuda12.1-cudnn9-runtime", "python train.py"),
    "torch7": ("my-torch7:latest", "th train.lua"),
}


def generate(name):
    """With no engine and no settings, so that the result is the same on every machine."""
    image, command = EXAMPLES[name]
    words = ["generate", "compose", image, "--framework", name, "--warm-up=auto"]
    with tempfile.TemporaryDirectory() as folder:
        env = {k: v for k, v in os.environ.items() if not k.startswith("WARMCONTAINER_")}
        env |= {"WARMCONTAINER_HOME": folder, "XDG_CONFIG_HOME": folder}
        env |= {"DOCKER_HOST": f"unix://{folder}/none.sock"}
        program = [sys.executable, "-m", "warmcontainer", *words, "--command", command]
        return subprocess.run(program, env=env, cwd=folder, check=True, capture_output=True).stdout


if __name__ == "__main__":
    for example in EXAMPLES:
        (REPO / f"compose/{example}.yaml").write_bytes(generate(example))
