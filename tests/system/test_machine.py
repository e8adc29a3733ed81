"""What is known of the GPUs when NVML fails after it has answered before."""

import pytest

from warmcontainer.gpu import detect
from warmcontainer.planner.facts import Gpu
from warmcontainer.store.root import Store


@pytest.mark.parametrize(
    ("remembered", "expected"),
    [
        ([{"name": "H100", "arch": 90}], (Gpu("H100", 90),)),
        ([["H100", 90]], ()),
        ([{"name": "H100"}], ()),
        (None, ()),
    ],
)
def test_only_readable_gpus_are_carried_over(remembered, expected, monkeypatch, tmp_path):
    version, boot = tmp_path / "version", tmp_path / "boot"
    version.write_text("580.1.1")
    monkeypatch.setattr(detect, "IDENTITY_FILES", (str(version), str(boot)))
    failed = {"driver": "580.1.1", "gpus": [], "cpu": "x", "problem": "NVML crashed"}
    monkeypatch.setattr(detect, "_ask_nvml", failed.copy)
    store = Store(str(tmp_path / "store"))
    detect.machine(store)
    answer = failed | {"gpus": remembered, "problem": ""}
    identity, _, asked_at = store.recall("machine")
    store.remember("machine", [identity, answer, asked_at])
    boot.write_text("the next boot")
    found = detect.machine(store)
    assert (found.gpus, found.gpu_problem) == (expected, "NVML crashed")
