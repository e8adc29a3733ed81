"""Real vLLM, with seeded weights on a mount. docs/benchmarks.md explains the variables."""

import os
import subprocess
from functools import partial

import pytest

from tests.bench.against_by_hand import side_by_side
from tests.support import current_servers
from tests.support.current_servers import first_answer, log_probabilities
from tests.support.gpu_images import GPU_FLAGS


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
    warm = side_by_side(
        run=partial(first_answer, [*program, "run"], server, image, store_path),
        verify=verify,
    )
    assert warm["verify"].returncode == 0, warm["verify"].stdout
    assert log_probabilities(warm["run"][1]) == log_probabilities(cold["plain"][1])
