"""`verify` of a real `torch.compile`, while another container compiles into the same cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import images
from tests.support.caches import RUN
from tests.support.stand_in import helpers_of, wait_for

PROGRAM = """
import os, sys, time, torch
torch.compile(lambda x: getattr(x, sys.argv[1])().sum())(torch.ones(64))
open("/signs/" + sys.argv[1], "w").close()
while not os.path.exists("/signs/" + sys.argv[2]):
    time.sleep(0.1)
"""


@pytest.mark.timeout(1800)
def test_only_the_workloads_own_compiles_are_misses(wc, store_path, tmp_path):
    signs = tmp_path / "signs"
    signs.mkdir()
    line = ("--warm-enable=aotautograd", f"-v{signs}:/signs", images.compiler_image())
    line += ("python3", "-c", PROGRAM)

    def misses_beside(own, other):
        (signs / own).unlink(missing_ok=True)
        with ThreadPoolExecutor() as pool:
            verify = ("verify", "--json", "--network=none", *line, own, other)
            verified = pool.submit(wc, *verify, status=None)
            wait_for((signs / own).exists, 600)
            wc(*RUN, *line, other, other)
        assert "on a copy" in verified.result().stderr
        return {miss["kind"] for miss in json.loads(verified.result().stdout)["misses"]}

    wc(*RUN, *line, "sin", "sin")
    wait_for(lambda: not helpers_of(store_path), 600)
    assert misses_beside("sin", "cos") == set()
    assert "inductor" in misses_beside("exp", "tanh")
