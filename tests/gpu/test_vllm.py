"""Real vLLM, with seeded weights on a mount. CONTRIBUTING.md explains the variables."""

import os
import subprocess
from functools import partial

import pytest

from tests.bench.against_by_hand import side_by_side
from tests.support import current_servers
from tests.support.current_servers import first_answer, log_probabilities
from tests.support.gpu_images import GPU_FLAGS
from tests.support.stand_in import helpers_of, wait_for


@pytest.mark.timeout(1800)
def test_verify_is_right_both_ways_and_the_answers_are_dockers(program, store_path):
    server = current_servers.repeatable_vllm(GPU_FLAGS, os.environ["VLLM_MODEL"])
    image = os.environ["VLLM_IMAGE"]
    # Not through `wc`, which takes the tracebacks in vLLM's own log for ours.
    line = [*program, "verify", *server.asking(image, "body.json")]
    verify = partial(subprocess.run, line, capture_output=True, text=True)
    cold = side_by_side(
        plain=partial(first_answer, ["docker", "run"], server, image),
        verify=verify,
    )
    assert cold["verify"].returncode == 1 and "miss: the vllm cache" in cold["verify"].stdout
    # Only a start with the JIT on can fill every cache.
    _, answer = first_answer([*program, "run"], server, image, store_path)
    assert log_probabilities(answer) == log_probabilities(cold["plain"][1])
    wait_for(lambda: not helpers_of(store_path), 600)
    warm = verify()
    assert warm.returncode == 0, f"{warm.stdout}\n{warm.stderr[-3000:]}"
