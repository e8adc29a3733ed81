import pytest

from warmcontainer.planner import kinds
from warmcontainer.planner.container import Container, UserMount
from warmcontainer.planner.facts import Facts, Gpu, Image, Machine, Shipped
from warmcontainer.planner.keys import folder_name, split_reference
from warmcontainer.planner.plan import make_plan
from warmcontainer.planner.records import PlanOptions, Purpose

H100 = Machine("580.1", (Gpu("H100", 90),), "Xeon")


def plan(env=None, mounts=(), image_env=None, wanted=None, machine=H100, enabled=(), **facts):
    container = Container("app:1", env=env or {}, mounts=tuple(mounts))
    image = Image("sha256:abc", env=image_env or {}, workdir="/app/src")
    return make_plan(
        Facts(container, image, machine, **facts),
        PlanOptions(wanted or kinds.select(), "", enabled),
        Purpose(),
    )


def slot(made, name):
    return next((slot for slot in made.slots if slot.kind.name == name), None)


def test_format_1_folder_names_and_container_paths_never_change():
    assert folder_name("ghcr.io/Team/app") == "ghcr-io-team-app-35ea1577692fe3e0"
    assert {target: part.folder_name for target, part in plan().mounts.items()} == {
        "/var/cache/warmcontainer/cuda": "driver-dfe44ce2688898f6",
        "/var/cache/warmcontainer/cpu": "cpu-8e1763d82e87c5e7",
        "/var/cache/warmcontainer/cpu/vllm": "native-22ab2824d05916e1",
        "/var/cache/warmcontainer/tag": "tag-cd7863361a5f9644",
        "/var/cache/warmcontainer/image": "image-e233fb8519c6f06a",
    }


def test_variables_that_would_move_tokens_are_never_set():
    everything = kinds.select(enable=[kind.name for kind in kinds.KINDS])
    assert not set(plan(wanted=everything).environment) & set(kinds.NEVER_SET)
    assert plan(wanted=everything).environment["MXNET_CUDNN_AUTOTUNE_DEFAULT"] == "0"
    assert not {"HF_HUB_CACHE", "MXNET_CUDNN_AUTOTUNE_DEFAULT"} & set(plan().environment)


@pytest.mark.parametrize("source", ["env", "image_env"])
def test_the_users_path_is_mounted_only_on_their_word(source):
    given = {source: {"CUDA_CACHE_PATH": "../nv/", "TRITON_CACHE_AUTOTUNING": "0"}}
    assert slot(plan(**given), "cuda") == (slot(plan(), "cuda") if source == "image_env" else None)
    made = plan(**given, enabled=["cuda"])
    assert not {"CUDA_CACHE_PATH", "TRITON_CACHE_AUTOTUNING"} & set(made.environment)
    assert made.mounts["/app/nv"] == slot(plan(), "cuda").part
    assert made.warnings == ()


@pytest.mark.parametrize("value", ["", None, "gs://bucket/cache"])
def test_a_value_that_is_no_folder_is_left_alone(value):
    made = plan({"JAX_COMPILATION_CACHE_DIR": value})
    assert (slot(made, "jax"), made.warnings) == (None, ())
    assert not [name for name in made.environment if name.startswith("JAX")]


def test_the_users_own_mount_is_neither_covered_nor_bypassed():
    by_variable = plan({"CUDA_CACHE_PATH": "/data/nv"}, [UserMount("/data", "/host")])
    at_default = plan(mounts=[UserMount("/root/.nv/ComputeCache", "/host")])
    for made in (by_variable, at_default):
        assert (slot(made, "cuda"), made.warnings) == (None, ())
        assert "CUDA_CACHE_PATH" not in made.environment


@pytest.mark.parametrize(
    ("env", "mounts", "said"),
    [
        ({"CUDA_CACHE_DISABLE": "1"}, [], "turns the driver's cache off"),
        ({"CUDA_CACHE_MAXSIZE": "4G"}, [], "not a plain number of bytes"),
        ({"CUDA_CACHE_MAXSIZE": "8000000"}, [], "evict"),
        ({"CUDA_CACHE_MAX_SIZE": "4294967296"}, [], "the name is CUDA_CACHE_MAXSIZE"),
        ({"CUDA_CACHE_PATH": "/c/nv"}, [UserMount("/c", "/host", True)], "read-only"),
        ({"CUDA_CACHE_PATH": "/c/nv"}, [UserMount("/c")], "ends with the container"),
        ({}, [UserMount("/var", "/host", True)], "read-only"),
        ({"NUMBA_CACHE_DIR": "/tmp"}, [], "holds more than a cache"),
        ({"NUMBA_CACHE_DIR": "/app"}, [], "holds more than a cache"),
    ],
)
def test_a_setting_that_defeats_the_cache_gets_one_warning(env, mounts, said):
    made = plan(env, mounts, enabled=["numba"])
    (warning,) = made.warnings
    assert said in warning
    assert not set(env) & set(made.environment)
    assert not {"/tmp", "/app", "/c/nv"} & set(made.mounts)


def test_a_copy_of_the_images_files_is_kept_for_that_image_alone():
    made = plan(
        {"TRITON_CACHE_DIR": "/opt/t"}, shipped={"/opt/t": Shipped.FILES}, enabled=["triton"]
    )
    assert (slot(made, "triton").part.field("image"), slot(made, "triton").seed) == (
        "abc",
        "/opt/t",
    )


def test_native_cpu_code_stays_with_its_cpu_model():
    here, there = plan(), plan(machine=H100._replace(cpu_model="EPYC"))
    assert slot(here, "inductor").part != slot(there, "inductor").part
    assert slot(here, "triton").part == slot(there, "triton").part


@pytest.mark.parametrize(
    ("frameworks", "expected"),
    [
        ({}, set()),
        ({"tensorflow": ""}, set()),
        ({"tensorflow": "2.8.4"}, set()),
        ({"tensorflow": "2.17.1"}, {"TF_XLA_FLAGS"}),
        ({"tensorflow": "2.18.1"}, {"TF_XLA_FLAGS", "XLA_FLAGS"}),
        ({"tensorflow": "2.18.1", "jax": "0.4.20"}, {"TF_XLA_FLAGS"}),
    ],
)
def test_fatal_flags_are_set_only_for_versions_that_know_them(frameworks, expected):
    assert {name for name in plan(frameworks=frameworks).environment if "XLA" in name} == expected


def test_xla_flags_are_left_alone_for_a_flags_file_or_mounted_packages():
    known = {"tensorflow": "2.10.0"}
    assert "TF_XLA_FLAGS" not in plan({"TF_XLA_FLAGS": "flags.txt"}, frameworks=known).environment
    mounted = plan({"PYTHONPATH": "/env/lib"}, [UserMount("/env", "/host")], frameworks=known)
    assert "TF_XLA_FLAGS" not in mounted.environment


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("docker.io/library/ubuntu", ("ubuntu", "latest")),
        ("docker.io/team/app:2", ("team/app", "2")),
        ("host:5000/app", ("host:5000/app", "latest")),
        ("app@sha256:12", ("app", "sha256:12")),
        ("abc1", ("tagged", "3")),
    ],
)
def test_one_spelling_for_each_repository(reference, expected):
    assert split_reference(reference, Image("sha256:abc123", ("tagged:3",))) == expected
