"""Run `generate` in this process and with no engine, which is many times quicker."""

import signal
import sys
from typing import NamedTuple

import pytest

from warmcontainer.__main__ import main


class Result(NamedTuple):
    stdout: str
    stderr: str


def generator(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("WARMCONTAINER_ENGINE", "docker")
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def generate(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["warmcontainer", "generate", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        result = Result(*capfd.readouterr())
        assert stopped.value.code == status, result.stderr
        assert not status or not result.stdout
        return result

    return generate
