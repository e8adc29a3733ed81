"""AMD's GPUs, serving platforms, and seeds that fit only some nodes."""

import json
import subprocess

import pytest
import yaml

from tests.support.images import REPO, docker, write_files
from warmcontainer.gpu import amd, detect
from warmcontainer.prepare.setup import Setup


def resource(api, kind, spec, **metadata):
    document = {
        "apiVersion": api,
        "kind": kind,
        "metadata": {"name": "chat", **metadata},
        "spec": spec,
    }
    return yaml.dump(document, sort_keys=False)


def limits(name="nvidia.com/gpu"):
    return {"resources": {"limits": {name: "1"}}}


def containers(name="nvidia.com/gpu"):
    return {"containers": [{"name": "chat", "image": "example.invalid/chat:1", **limits(name)}]}


@pytest.fixture
def changed(wc):
    def run(text):
        done = wc("generate", "k8s", "--from", "-", input=text)
        assert wc("generate", "k8s", "--from", "-", input=done.stdout).stdout == done.stdout
        return yaml.safe_load(done.stdout)["spec"], done.stderr

    return run


def variables(container):
    return {entry["name"]: entry.get("value") for entry in container["env"]}


@pytest.mark.parametrize(
    "name", ["amd.com/gpu", "deviceclass.resource.kubernetes.io/gpu.nvidia.com"]
)
def test_other_resource_names_are_gpus(changed, name):
    spec, _ = changed(resource("v1", "Pod", containers(name)))
    assert "TORCHINDUCTOR_CACHE_DIR" in variables(spec["containers"][0])


@pytest.mark.parametrize("device", ["/dev/kfd", "/dev/kfd:/dev/kfd:rw", "amd.com/gpu=all"])
def test_a_rocm_service_gets_caches(wc, tmp_path, device):
    services = {"speech": {"image": "example.invalid/a:1", "devices": [device, "/dev/dri"]}}
    services["video"] = {"image": "example.invalid/b:1", "devices": ["/dev/dri"]}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": services}))
    written = yaml.safe_load(wc("generate", "compose", "--from=compose.yaml").stdout)["services"]
    assert "TRITON_CACHE_DIR" in written["speech"]["environment"] and "video" not in written


def test_amd_caches_are_keyed_by_target_and_take_in_the_earlier_ones(
    wc, image, tmp_path, monkeypatch
):
    import warmcontainer

    def entries():
        folder = warmcontainer.plan(image, devices=["/dev/kfd"]).volumes
        (source,) = [s for s, mount in folder.items() if mount["bind"].endswith("/image")]
        return source, subprocess.check_output(["find", source, "-type", "f"], text=True)

    wc("run", "--rm", "--network=none", image, "sh", "-c", "echo 1 >$MIOPEN_USER_DB_PATH/found")
    nodes = {"0/properties": "gfx_target_version 0\n", "1/properties": "gfx_target_version 90010\n"}
    write_files(tmp_path / "nodes", nodes)
    monkeypatch.setattr(amd, "NODES", str(tmp_path / "nodes"))
    assert Setup.load().machine().arch_names == "gfx90a"
    first, files = entries()
    assert "miopen-db/found" in files
    write_files(tmp_path / "nodes", {"1/properties": "gfx_target_version 110501\n"})
    assert detect.machine().amd_targets == ("gfx1151",)
    second, files = entries()
    assert second != first and "found" not in files


@pytest.mark.parametrize(("mode", "volume"), [("RawDeployment", "hostPath"), ("", "emptyDir")])
def test_kserves_model_gets_caches(changed, mode, volume):
    model = {"modelFormat": {"name": "huggingface"}, "storageUri": "pvc://weights/chat", **limits()}
    annotations = {"serving.kserve.io/deploymentMode": mode} if mode else {}
    spec = {"predictor": {"model": model}}
    spec, said = changed(
        resource("serving.kserve.io/v1beta1", "InferenceService", spec, annotations=annotations)
    )
    predictor = spec["predictor"]
    assert set(predictor["model"]) == {*model, "env", "volumeMounts"}
    assert volume in predictor["volumes"][0]
    assert {step["image"] for step in predictor["initContainers"]} == {"busybox:1.37-musl"}
    assert ("kubernetes.podspec-init-containers" in said) == (not mode)


def test_knative_gets_no_host_path_and_is_told_of_its_flag(changed):
    spec, said = changed(
        resource("serving.knative.dev/v1", "Service", {"template": {"spec": containers()}})
    )
    assert "hostPath" not in str(spec) and "kubernetes.podspec-init-containers" in said


def test_a_nim_keeps_each_nodes_caches_in_its_model_store(changed):
    given = {
        "image": {"repository": "nvcr.io/nim/chat", "tag": "1"},
        "storage": {"pvc": {}},
        **limits(),
    }
    spec, _ = changed(resource("apps.nvidia.com/v1alpha1", "NIMService", given))
    assert set(spec) == {*given, "env"} and spec["env"][0]["valueFrom"]
    assert variables(spec)["TRITON_CACHE_DIR"].startswith(
        "/model-store/.warmcontainer/$(WARMCONTAINER_NODE)/"
    )
    assert "TORCHINDUCTOR_CACHE_DIR" not in variables(spec)  # Nothing could hide AOTAutograd's.
    spec, said = changed(
        resource("apps.nvidia.com/v1alpha1", "NIMService", given | {"storage": {"readOnly": True}})
    )
    assert "env" not in spec and "gets no cache" in said


def test_a_node_takes_only_what_fits_it(image):
    cpu = detect.machine().cpu_model
    keys = {
        f"cpu={cpu}\narch=sm_90\nuser=\n": True,
        f"cpu={cpu}\ngpu=\nimage=ours\n": True,
        f"cpu={cpu} v2\n": False,
        "gpu=NVIDIA B1\n": False,
        "image=theirs\n": False,
        "sources=none\n": False,
        None: False,
    }
    script = "".join(
        (REPO / "templates" / name).read_text() for name in ("fits_node.sh", "prepare.sh")
    )
    for key, fits in keys.items():
        setup = "mkdir /seed; touch /seed/entry; " + (f"printf '{key}' >/k.key; " if key else "")
        words = (
            "sh",
            "-c",
            f"{setup}{script}ls /warmcontainer/v",
            "-",
            "inductor:/k.key:ours",
            "/seed",
            "v",
        )
        assert docker("run", "--rm", "--network=none", image, *words).endswith("entry") == fits, key
