"""A create request says what its `docker run` line does, whoever has made it."""

import json
import os
import shlex
from pathlib import Path

import pytest

from tests.support.compose import project
from warmcontainer.arguments import run_args
from warmcontainer.compose import line as compose_line
from warmcontainer.engine import capture, endpoint, sdk_arguments
from warmcontainer.planner import container as containers
from warmcontainer.planner.facts import Image
from warmcontainer.planner.snapshot_key import flags_of

pytestmark = pytest.mark.docker_cli


def captured(flags, image="app"):
    args = run_args.parse([*shlex.split(flags), image, "serve"], {})
    return args, capture.of_run_line(endpoint.locate(), args)


@pytest.mark.parametrize(
    "flags",
    [
        "-u 7:8 -w /work -e A=1 -e NOT_ON_THE_HOST --entrypoint= -i",
        "-v /a:/b:ro -v named:/c -v /anonymous --tmpfs /t:size=1m --entrypoint sh",
        "--mount type=bind,src=/a,dst=/b,ro --mount dst=/n,volume-opt=device=/a,volume-opt=o=bind",
        "--volume-driver other -v /nameless --volumes-from web",
        "--gpus all",
        "--gpus 0",
        "--gpus device=1 --runtime nvidia",
        "--device /dev/null:/dev/nvidia0",
        "--device /dev/kfd",
    ],
)
@pytest.mark.engine
def test_the_clis_request_gives_the_container_that_its_flags_do(flags):
    args, request = captured(flags)
    by_flags, by_request = containers.from_args(args, [], {}), request.container()
    assert sorted(by_request.mounts) == sorted(by_flags.mounts)
    assert by_request._replace(mounts=()) == by_flags._replace(mounts=())


def test_only_an_empty_entrypoint_keeps_the_images_command():
    image = Image(entrypoint=("init",), command=("serve",))
    request = sdk_arguments.request_of("app", None, {})
    assert request.changed(Entrypoint=[]).container(image).command == ("serve",)
    assert request.changed(Entrypoint=[""]).container(image).command == ()


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--shm-size 1024m -m 2g --cpus 1.5", {"shm_size": "1g", "mem_limit": "2g", "cpus": 1.5}),
        ("--gpus all --init --read-only", {"gpus": "all", "init": True, "read_only": True}),
        ("-v /b:/b -v /a:/a:ro", {"volumes": ["/a:/a:ro", "/b:/b"]}),
        ("--mount type=bind,src=/tmp,dst=/a --tmpfs /t", {"volumes": ["/tmp:/a"], "tmpfs": "/t"}),
        (
            "--ulimit memlock=-1 --cap-add net_raw",
            {"ulimits": {"memlock": -1}, "cap_add": ["NET_RAW"]},
        ),
        ("--device /dev/null:/dev/nvidia0", {"devices": ["/dev/null:/dev/nvidia1"]}),
        ("--add-host a:1.2.3.4", {"extra_hosts": ["a=1.2.3.4"]}),
        ("--sysctl net.core.somaxconn=9", {"sysctls": {"net.core.somaxconn": 9}}),
        ("--log-opt max-size=1m -l a=b -p 80", {"restart": "always", "stop_signal": "SIGINT"}),
    ],
)
def test_a_service_and_a_line_have_one_key(compose, image, flags, keys):
    project("compose.yaml", app={"image": image, "network_mode": "none", **keys})
    line = compose_line.read([], ["create"], os.environ)
    service = capture.of_command(line.engine, lambda proxy: line.command(line.words, proxy))
    assert flags_of(service) == flags_of(captured(f"--network none {flags}")[1])


@pytest.mark.engine
def test_each_setting_that_a_program_can_see_changes_the_key():
    Path("filter.json").write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW"}))
    lines = ["", "--shm-size 1g", "--gpus all", "--gpus 2", "-h name", "--oom-score-adj 5"]
    lines += ["--security-opt systempaths=unconfined", "--security-opt seccomp=filter.json"]
    lines += ["-v v:/a", "-v v:/a:ro", "--mount src=v,dst=/a,volume-nocopy", "--network other"]
    keys = [flags_of(captured(flags)[1]) for flags in lines]
    Path("filter.json").write_text(json.dumps({"defaultAction": "SCMP_ACT_LOG"}))
    keys.append(flags_of(captured("--security-opt seccomp=filter.json")[1]))
    assert len({json.dumps(key, sort_keys=True) for key in keys}) == len(keys)
