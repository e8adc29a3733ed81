"""The README's commands, in its order, with the stand-in GPU and a registry on loopback."""

import re
import shlex
import subprocess

from tests.support.images import REPO
from tests.support.registry import Registry
from tests.support.stand_in import library

BLOCKS = re.findall(r"```sh\n(.*?)```", (REPO / "README.md").read_text(), re.DOTALL)
LINES = [
    line for block in BLOCKS for line in block.splitlines() if shlex.split(line, comments=True)
]


def test_the_warmcontainer_commands_work(wc, gpu, make_image, new_tag, tmp_path):
    files = {"/lib/libkernels.so": library("one", "two"), **gpu.workload}
    image = make_image('CMD ["workload", "/lib/libkernels.so"]', files=files)
    with Registry(tmp_path / "registry") as registry:
        ours = {
            "myapp:warm": new_tag(),
            "myapp": image,
            "registry.example.com/caches": registry.repository,
            "--gpus all": shlex.join(gpu.flags),
        }
        commands = [line for line in LINES if line.startswith("warmcontainer ")]
        for line in commands:
            line = re.sub("|".join(map(re.escape, ours)), lambda match: ours[match[0]], line)
            done = wc(*shlex.split(line, comments=True)[1:])
            assert "without a cache" not in done.stderr
    assert len(commands) > 5
    assert set(gpu.modules()) == {"one", "two"}


def test_the_other_commands_exist():
    for line in LINES:
        words = shlex.split(line, comments=True)
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=REPO, check=True, capture_output=True)
        elif words[0] != "warmcontainer":
            # `test_an_installed_copy_runs` covers this one.
            assert words == ["pip", "install", "."]
