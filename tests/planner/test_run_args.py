import pytest

from warmcontainer.arguments.run_args import Flag, parse
from warmcontainer.config.settings import RUN_OPTIONS
from warmcontainer.config.warm_up_command import parse_warm_up
from warmcontainer.errors import UsageError
from warmcontainer.planner import container
from warmcontainer.planner.container import UserMount


def args(line):
    return parse(line.split(), RUN_OPTIONS)


def wanted(line, env_files=(), **host_env):
    return container.from_args(args(f"{line} img"), env_files, host_env)


def test_our_options_may_stand_anywhere_before_the_image_and_nowhere_after():
    parsed = args("--warm-cold -it --warm-name=a -e --warm-quiet --warm-up b -- img --warm-cold")
    assert parsed.own == (Flag("--warm-cold"), Flag("--warm-name", "a"), Flag("--warm-up", "b"))
    assert parsed.words(["+"]) == ["-it", "-e", "--warm-quiet", "+", "--", "img", "--warm-cold"]


@pytest.mark.parametrize(
    ("line", "said"),
    [("--warm-nmae x img", "did you mean --warm-name"), ("--warm-up", "needs a value")],
)
def test_a_wrong_option_of_ours_is_explained(line, said):
    with pytest.raises(UsageError, match=said):
        args(line)


def test_a_helper_container_keeps_its_setup_and_drops_its_identity():
    line = (
        "-dit --name n -p 80:80 -P --restart=always -u7 --gpus all --net name=x,ip=10.0.0.2 img a"
    )
    assert args(line).anonymous().words() == [
        "--user=7",
        "--gpus=all",
        "--network=name=x",
        "img",
        "a",
    ]


@pytest.mark.parametrize(
    ("line", "default_runtime", "env", "expected"),
    [
        ("--gpus all", "runc", {}, True),
        ("--gpus 0", "runc", {}, False),
        ("--gpus device=0", "runc", {}, True),
        ("--runtime nvidia", "runc", {}, False),
        ("--runtime nvidia", "runc", {"NVIDIA_VISIBLE_DEVICES": "0"}, True),
        ("--runtime nvidia", "runc", {"NVIDIA_VISIBLE_DEVICES": "void"}, False),
        ("", "nvidia", {"CUDA_VERSION": "12.4", "NVIDIA_REQUIRE_CUDA": "cuda>=12.4"}, False),
        ("--annotation cdi.k8s.io/x=nvidia.com/gpu=all", "nvidia", {}, True),
        ("--annotation cdi.k8s.io/x=nvidia.com/gpu=all", "runc", {}, False),
        ("--device nvidia.com/gpu=0", "runc", {}, True),
        ("--device /dev/nvidia0", "runc", {}, True),
        ("", "nvidia", {"NVIDIA_VISIBLE_DEVICES": "all"}, True),
        ("", "nvidia", {"CUDA_VERSION": "8.0"}, True),
        ("", "nvidia", {"NVIDIA_VISIBLE_DEVICES": "void"}, False),
        ("--runtime runc", "nvidia", {"NVIDIA_VISIBLE_DEVICES": "all"}, False),
        ("--device /dev/fuse", "runc", {"NVIDIA_VISIBLE_DEVICES": "all"}, False),
    ],
)
def test_gpu_access(line, default_runtime, env, expected):
    assert container.has_gpu(wanted(line), env, default_runtime) is expected


def test_env_flags_beat_files_and_bare_names_come_from_the_host():
    text = '\ufeffA=file\r\n  B="ü" \r\n# C=no\r\nD\r\nABSENT\r\n'
    env = wanted("-e A=flag -e GONE", [text], D="host").env
    assert env == {"A": "flag", "B": '"ü" ', "D": "host", "GONE": None}


def test_mounts_in_every_spelling():
    line = (
        "-v /a:/b/:ro,z -v /anon --mount Type=bind,src=/c,dst=/d,readonly=false --tmpfs /t:size=1m"
    )
    assert wanted(line).mounts == (
        UserMount("/b", "/a", read_only=True),
        UserMount("/anon"),
        UserMount("/d", "/c"),
        UserMount("/t"),
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("python -c 'a; b($c)'", ("python", "-c", "a; b($c)")),
        ('run "two words" \\$x a#b', ("run", "two words", "$x", "a#b")),
        ("a && b", None),
        ('echo "$HOME"', None),
        ("A=1 run", None),
        ("a\nb", None),
    ],
)
def test_a_warm_up_gets_a_shell_only_if_it_needs_one(text, words):
    assert parse_warm_up(text).command == (words or ("/bin/sh", "-c", text))
