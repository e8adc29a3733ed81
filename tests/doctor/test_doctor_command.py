"""`doctor` as a user runs it, wherever that needs no engine."""

import codecs
import gzip
import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest

from tests.support.cuda_files import NO_PTX, OLD, library, module, ptx
from tests.support.images import REPO, write_files
from warmcontainer.cli import doctor_request
from warmcontainer.doctor import examine_host
from warmcontainer.doctor.diagnosis import GpuTarget
from warmcontainer.doctor.examine_code import choose_targets
from warmcontainer.doctor.examine_log import MAX_LOG_BYTES, examine_log
from warmcontainer.doctor.findings_host import EngineHealth, Host, StoreHealth, host_findings
from warmcontainer.engine.endpoint import Endpoint, unreachable
from warmcontainer.errors import InputError
from warmcontainer.gpu import detect
from warmcontainer.planner.facts import Gpu, Machine
from warmcontainer.store.root import Store

LOG = "[23:59:00] a.cc:1: Adding visible gpu devices: 0\n[00:01:48] a.cc:2: prêt\n"
HOSTILE = "[red]x[bold]\x1b]0;title\x07\x1b[2J\x9b\u202e"


@pytest.fixture(autouse=True)
def libraries(tmp_path):
    write_files(tmp_path, {"env/old.so": library(OLD, NO_PTX, OLD), "app.log": LOG})


def codes(findings):
    return [finding.code for finding in findings]


def test_json_for_one_architecture(wc, tmp_path):
    report = json.loads(wc("doctor", "--path", "env", "--arch", "H100", "--json").stdout)
    assert (report["version"], report["arch"], report["verdict"]) == (1, "sm_90", "jit")
    assert report["libraries"] == [
        {
            "path": str(tmp_path / "env/old.so"),
            "verdict": "jit",
            "in_verdict": True,
            "ptx_bytes": 32,
            "modules": {"native": 0, "jit": 2, "unusable": 1},
            "relocatable": {"ptx_bytes": 0, "modules": {"native": 0, "jit": 0, "unusable": 0}},
        }
    ]
    assert all(f["code"] and f["evidence"] and f["fix"] for f in report["findings"])
    assert "jit-compile" in [finding["code"] for finding in report["findings"]]


def test_json_for_several_architectures(wc):
    done = wc(
        "doctor", "--path=env", "--arch=7.0", "--arch=86,sm_70", "--json", "--fail-on=no-cuda"
    )
    report = json.loads(done.stdout)
    each = [(part["arch"], part["verdict"]) for part in report["architectures"]]
    assert (report["verdict"], each) == ("jit", [("sm_70", "native"), ("sm_86", "jit")])


def test_text_gives_the_verdict_then_the_libraries_then_the_fix_and_can_fail_a_job(wc):
    text = wc("doctor", "--path=env", "--arch=90", "--fail-on=jit,cannot-run", status=3).stdout
    assert text.startswith("env on sm_90: jit\n")
    assert text.index("old.so") < text.index("estimate") < text.index("warmcontainer warm")


def test_the_driver_of_another_host(wc):
    Path("new.so").write_bytes(library(module(ptx(80, version=(8, 8)))))
    done = wc("doctor", "--path=new.so", "--arch=90", "--driver=535.1", "--fail-on=error", status=3)
    assert "ptx-too-new" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--path=env", "--arch=voodoo"], "'voodoo' is not a GPU"),
        (["--path=missing", "--arch=90"], "No such file"),
        (["--path=env", "--log=app.log"], "one thing at a time"),
        (["--path=env", "--driver=12.2"], "not a driver version"),
        (["--path=env", "--fail-on=slow"], "choose from"),
        (["--arch=90"], "add IMAGE or --path"),
        ([""], "is empty"),
    ],
)
def test_bad_options_name_the_cause(wc, words, message):
    done = wc("doctor", *words, status=None)
    assert done.returncode not in (0, 3)
    assert (message in done.stderr, done.stdout) == (True, "")


def test_names_and_log_lines_cannot_drive_the_terminal(wc, tmp_path):
    write_files(tmp_path, {f"bad/{HOSTILE}.so": library(OLD), f"bad/{HOSTILE}": library(OLD)[:70]})
    Path(os.fsdecode(b"bad/latin-\xe9.so")).write_bytes(library(OLD))
    for done in (
        wc("doctor", "--path=bad", "--arch=90"),
        wc("doctor", "--log=-", input=LOG.replace("prêt", HOSTILE)),
    ):
        assert "[red]x[bold]" in done.stdout
        assert done.stdout.replace("\n", "").isprintable()


def test_a_log_from_standard_input(wc):
    (stall,) = json.loads(wc("doctor", "--log", "-", "--json", input=LOG).stdout)["stalls"]
    assert (stall["seconds"], stall["cache_helps"]) == (168, True)
    assert stall["after"] == [{"line": 2, "text": "[00:01:48] a.cc:2: prêt"}]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + LOG.encode(),
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("\n", "\r").encode(),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        LOG.encode("utf-16-be"),
        LOG.replace(" ", "\xa0").encode(),
        LOG.replace("[", "\x1b[1;32m[").replace("\n", "\x1b[0m\n").encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "utf-16-without-bom", "no-break-space", "colour"],
)
def test_a_log_reads_the_same_however_it_was_saved(data):
    Path("saved.log").write_bytes(data)
    assert examine_log("saved.log") == examine_log("app.log")


def test_stray_bytes_do_not_spoil_a_log():
    Path("app.log").write_bytes(LOG.encode("latin-1") + b"\xff\x00\xfe")
    assert [stall.seconds for stall in examine_log("app.log").stalls] == [168]


def test_logs_that_are_refused():
    Path("app.gz").write_bytes(gzip.compress(LOG.encode()))
    with pytest.raises(InputError, match="compressed"):
        examine_log("app.gz")
    Path("app.log").write_text("\n" * 1_000_001)
    with pytest.raises(InputError, match="1,000,000 lines"):
        examine_log("app.log")
    os.truncate("app.log", MAX_LOG_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        examine_log("app.log")


def test_the_hosts_gpus_are_the_default(monkeypatch):
    gpus = (Gpu("T4", 75), Gpu("H100", 90), Gpu("T4", 75))
    monkeypatch.setattr(detect, "machine", lambda store: Machine("535.104.05", gpus))
    assert choose_targets([], "") == [GpuTarget(a, (12, 2), 3, "535.104.05") for a in (75, 90)]
    assert choose_targets([86], "") == [GpuTarget(86)]
    monkeypatch.setattr(detect, "machine", lambda store: Machine())
    assert choose_targets([], "") == []


def test_an_engine_that_is_not_installed(wc, tmp_path):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/none", "PATH": str(tmp_path)}
    report = json.loads(wc("doctor", "--json", env=env).stdout)
    assert report["engine"]["state"] == "not-installed"
    assert "engine-not-installed" in [finding["code"] for finding in report["findings"]]


@pytest.mark.parametrize(("listens", "state"), [(False, "not-running"), (True, "not-answering")])
def test_an_engine_that_is_stopped_or_stuck(listens, state, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix://engine.sock")
    monkeypatch.setattr(examine_host, "_ENGINE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(detect, "machine", Machine)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("engine.sock")
        if listens:
            server.listen()
        assert f"engine-{state}" in codes(host_findings(examine_host.check_host()))


def test_an_engine_that_refuses_this_user():
    error = unreachable(Endpoint("unix://engine.sock", ("docker",)), PermissionError())
    error.__cause__ = PermissionError()
    assert examine_host.engine_state(error, has_cli=True) == "no-permission"


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda root: (root / "format").write_text("999"), "store-unusable"),
        (lambda root: [(root / "caches").rmdir(), (root / "caches").touch()], "store-unusable"),
        (lambda root: [root.chmod(0o755), (root / "caches").chmod(0o755)], "store-exposed"),
    ],
    ids=["newer-format", "not-a-folder", "exposed"],
)
def test_store_health(spoil, code, store_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix://engine.sock")
    monkeypatch.setattr(detect, "machine", Machine)
    Store.locate().open()
    assert code not in codes(host_findings(examine_host.check_host()))
    spoil(store_path)
    assert code in codes(host_findings(examine_host.check_host()))


H100 = Gpu("H100", 90, persistence=True)
HEALTHY = {
    "engine": EngineHealth("unix:///run/docker.sock", "ok"),
    "toolkit": "/usr/bin/nvidia-ctk",
    "machine": Machine("580.1", (H100,)),
    "store": StoreHealth("/store", "ext4", free_bytes=1 << 40),
}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"toolkit": ""}, ["toolkit-missing"]),
        ({"lacks_for_gpus_flag": "nvidia-container-cli"}, ["toolkit-incomplete"]),
        ({"toolkit": "", "engine": EngineHealth("ssh://a", "ok", "", False)}, ["engine-remote"]),
        ({"machine": Machine()}, ["driver-missing"]),
        ({"machine": Machine("580.1")}, ["no-gpu"]),
        ({"machine": Machine("580.1", gpu_problem="NVML crashed")}, ["driver-failing"]),
        ({"machine": Machine("580.1", (H100._replace(persistence=False),))}, ["persistence-off"]),
        ({"machine": Machine("580.1", (H100,) * 4)}, ["expose-fewer-gpus"]),
        ({"store": StoreHealth("/store", free_bytes=1 << 20)}, ["store-low-space"]),
    ],
)
def test_host_findings(change, expected):
    assert codes(host_findings(Host(**HEALTHY | change))) == expected


def test_a_cache_shared_on_lustre_gave_nans(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix://engine.sock")
    monkeypatch.setattr(examine_host.mounts, "filesystem_of", lambda path: "lustre")
    assert "store-on-network" in codes(host_findings(examine_host.check_host()))


def test_the_manual_explains_every_code():
    sources = [
        *(REPO / "warmcontainer/doctor").glob("findings*.py"),
        REPO / "warmcontainer/doctor/logs.py",
    ]
    pattern = r'(?:Finding|_from_error)\(\s*"([a-z-]+)"'
    used = {code for source in sources for code in re.findall(pattern, source.read_text())}
    manual = (REPO / "docs/doctor.md").read_text()
    assert len(used) > 25
    assert [code for code in sorted(used) if f"`{code}`" not in manual] == []


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_long_scan_shows_progress_on_stderr_only(on_terminal, monkeypatch, capfd):
    monkeypatch.setattr(doctor_request, "_PROGRESS_AFTER_S", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    monkeypatch.setenv("TERM", "xterm")
    doctor_request.answer(doctor_request.DoctorRequest(None, "env", None, ["90"], None, [], True))
    out, err = capfd.readouterr()
    assert json.loads(out)["verdict"] == "jit"
    assert "scanning env" in err and ("\x1b[" in err) == on_terminal
