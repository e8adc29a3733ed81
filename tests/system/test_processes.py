"""Background processes, also on a Python that was built without some system calls."""

import importlib
import os
import re

import pytest

from tests.support.images import REPO
from tests.support.stand_in import wait_for
from warmcontainer.system import processes


def unavailable(*_, **__):
    raise NotImplementedError("posix_spawn: setsid unavailable on this platform")


@pytest.mark.parametrize("like_conda", [False, True])
def test_a_detached_process_has_its_own_session_and_only_the_watched_pipe(
    like_conda, monkeypatch, tmp_path
):
    if like_conda:
        monkeypatch.setattr(os, "posix_spawn", unavailable)
    theirs, ours = os.pipe()
    os.set_inheritable(ours, True)  # As a script's lock or pipe is.
    processes.start_detached(["sh", "-c", "echo $$ >new; mv new pid; read -r <&3 end"], theirs)
    os.close(theirs)
    try:
        wait_for((tmp_path / "pid").exists)
        pid = int((tmp_path / "pid").read_text())
        assert os.getsid(pid) != os.getsid(0)
        assert {os.readlink(f"/proc/{pid}/fd/{fd}") for fd in (1, 2)} == {os.devnull}
        assert os.path.samestat(os.stat(f"/proc/{pid}/fd/3"), os.fstat(ours))
        assert {*os.listdir(f"/proc/{pid}/fd")} - {"10"} == {*"0123"}  # A shell saves stdin as 10.
    finally:
        os.close(ours)


@pytest.mark.parametrize("size_bytes", [0, 64 << 10, 5 << 20])
def test_a_request_of_any_size_arrives_whole(tmp_path, monkeypatch, size_bytes):
    (tmp_path / "echo_request.py").write_text(
        "import os\nfrom warmcontainer.system import processes\n"
        "def main():\n"
        "    with open('new', 'wb') as file: file.write(processes.read_request())\n"
        "    os.rename('new', 'got')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    request = os.urandom(size_bytes)
    os.close(processes.start_background("echo_request", request))
    wait_for((tmp_path / "got").exists)
    assert (tmp_path / "got").read_bytes() == request


def test_every_entry_point_that_is_named_in_a_string_exists():
    source = "".join(path.read_text() for path in (REPO / "warmcontainer").rglob("*.py"))
    named = re.findall(r'python_command\(\s*"([\w.]+)", "(\w+)"', source)
    helpers = re.findall(r'(?:start_background\(|message = )"(warmcontainer\.[\w.]+)"', source)
    named += [(module, "main") for module in helpers]
    assert len(named) >= 5
    assert all(callable(getattr(importlib.import_module(m), name)) for m, name in named)
