"""Pods inside other resources, GPUs by claim, and projects of several files."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.images import docker

GPU = {"limits": {"nvidia.com/gpu": 1}}


def template(name, **more):
    return {"spec": {"containers": [{"name": name, "image": "app:1", **more}]}}


def resource(kind, name="job", **spec):
    return {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def covered(value):
    if isinstance(value, dict) and "CUDA_CACHE_PATH" in str(value.get("env", "")):
        return [value["name"]]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [name for item in items for name in covered(item)]


def generate(wc, *documents, **options):
    Path("in.yaml").write_text(yaml.safe_dump_all(documents))
    return wc("generate", "k8s", "--from", "in.yaml", **options)


def test_pods_are_found_by_their_shape_and_what_is_no_pod_is_named(wc):
    done = generate(
        wc,
        resource(
            "Cluster", head=template("head"), groups=[{"template": template("a", resources=GPU)}]
        ),
        resource("Set", roles={name: template(name, resources=GPU) for name in "bc"}),
        resource("Inference", predictor={"model": {"resources": GPU}}),
    )
    assert covered(list(yaml.safe_load_all(done.stdout))) == ["a", "b", "c"]
    assert "Inference job: spec.predictor.model asks for a GPU" in done.stderr


@pytest.mark.parametrize(("device", "status"), [("gpu.nvidia.com", 0), ("net.example.com", 1)])
def test_a_claim_is_judged_by_its_device_class(wc, device, status):
    pod = template("model", resources={"claims": [{"name": "card"}]})["spec"]
    pod["resourceClaims"] = [{"name": "card", "resourceClaimTemplateName": "one"}]
    claim = resource(
        "ResourceClaimTemplate", "one", spec={"requests": [{"deviceClassName": device}]}
    )
    done = generate(wc, claim, resource("Pod", **pod), status=status)
    assert ("CUDA_CACHE_PATH" in done.stdout) == (status == 0)


@pytest.mark.parametrize("order", [("base", "gpu"), ("gpu", "base")])
def test_compose_files_are_merged(wc, order):
    base = {
        "llm": {"image": "llm"},
        "embed": {"image": "embed", "runtime": "nvidia"},
        "web": {"image": "web"},
    }
    Path("base").write_text(json.dumps({"services": base}))
    Path("gpu").write_text(json.dumps({"services": {"llm": {"gpus": "all"}}}))
    done = wc("generate", "compose", *(f"--from={name}" for name in order))
    assert set(yaml.safe_load(done.stdout)["services"]) & set(base) == {"llm", "embed"}


@pytest.mark.parametrize(
    ("runtime", "in_image", "in_pod", "status"),
    [
        ("nvidia", "all", None, 0),
        ("nvidia", "", None, 1),
        ("nvidia", "all", "void", 1),
        ("", "", "0", 0),
    ],
)
def test_a_pod_may_ask_by_variable(wc, make_image, runtime, in_image, in_pod, status):
    name = "NVIDIA_VISIBLE_DEVICES"
    env = [{"name": name, "value": in_pod}] if in_pod else []
    pod = template("app", image=make_image(*[f"ENV {name}={in_image}"] * bool(in_image)), env=env)
    done = generate(wc, resource("Pod", runtimeClassName=runtime, **pod["spec"]), status=status)
    assert ("CUDA_CACHE_PATH" in done.stdout) == (status == 0)


def test_a_name_is_not_taken_for_the_start_of_another_images_id(wc, make_image, new_tag):
    image = make_image()
    name = docker("inspect", "-f", "{{.Id}}", image).removeprefix("sha256:")[:8]
    job = resource("Job", template=template("app", resources=GPU, image=name))
    assert f"{name} was not looked into" in generate(wc, job).stderr
    docker("tag", image, new_tag("latest", name))
    assert "was not looked into" not in generate(wc, job).stderr
