"""A sample of `cases.Case`. `make test-parity` plays 2,000."""

import os

import pytest

from tests.parity import bytecode_cases
from tests.parity.cases import Case


@pytest.mark.parametrize("seed", range(int(os.environ.get("PARITY_CASES", 12))))
def test_docker_and_warmcontainer_agree(seed, tmp_path, wc, new_tag):
    Case(seed, tmp_path, wc, new_tag).play()


@pytest.mark.parametrize("seed", range(1 + int(os.environ.get("PARITY_CASES", "0")) // 40))
def test_bytecode_never_changes_an_answer(seed, tmp_path, wc, new_tag):
    bytecode_cases.play(seed, tmp_path, wc, new_tag)
