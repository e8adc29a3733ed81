import os
import subprocess

import pytest

from warmcontainer.system import nameless


@pytest.mark.parametrize("is_condas_python", [False, True])
def test_a_child_can_read_it_again_and_again(monkeypatch, is_condas_python):
    if is_condas_python:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    path = nameless.path(b"text")
    assert subprocess.check_output(["cat", path, path]) == b"texttext"
    assert os.stat(path).st_nlink == 0
