import sys

import pytest

from warmcontainer.engine import sdk
from warmcontainer.engine.endpoint import Endpoint
from warmcontainer.errors import EngineError


def test_an_ssh_engine_without_paramiko_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "paramiko", None)
    with pytest.raises(EngineError, match="its `ssh` extra"):
        sdk.connect(Endpoint("ssh://gpu.invalid", ()))
