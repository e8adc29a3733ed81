"""`generate k8s --from`. tests/real/test_kubernetes.py gives the results to real Kubernetes."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support import generating
from tests.support.manifests import MIXED
from warmcontainer.planner.kinds import ROOT

GPU = "resources: {limits: {nvidia.com/gpu: 1}}"


@pytest.fixture
def change(tmp_path, monkeypatch, capfd):
    generate = generating.generator(tmp_path, monkeypatch, capfd)

    def run(text, *words, status=0):
        Path("in.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return generate("k8s", "--from=in.yaml", "--framework=jax", *words, status=status)

    return run


def pod(container="", spec=""):
    containers = f"containers: [{{name: app, image: app, {GPU}, {container}}}]"
    return f"{{apiVersion: v1, kind: Pod, metadata: {{name: p}}, spec: {{{containers}, {spec}}}}}"


def without_ours(value):
    """The manifest less what was added, and less the lists that this leaves empty."""
    if isinstance(value, dict):
        pairs = ((key, without_ours(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item != []}
    if not isinstance(value, list):
        return value
    ours = ("warmcontainer-", "CUDA_", "JAX_", "TRITON_CACHE_AUTOTUNING", "USER")
    names = (item.get("name", "") if isinstance(item, dict) else "" for item in value)
    return [
        without_ours(v) for v, name in zip(value, names, strict=True) if not name.startswith(ours)
    ]


def covered(value):
    if isinstance(value, dict) and "image" in value:
        paths = [mount["mountPath"] for mount in value.get("volumeMounts", ())]
        return [value["name"]] if f"{ROOT}/cuda" in paths else []
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [name for item in items for name in covered(item)]


def test_gpu_containers_get_caches_and_the_rest_stays(change):
    result = change(MIXED, "--cache-image=caches:1")
    before, after = (list(yaml.safe_load_all(text)) for text in (MIXED, result.stdout))
    assert covered(after) == ["model", "left", "right", "one", "train"]
    assert without_ours(after) == without_ours(before)
    # The Job shares a container by an alias, so it alone cannot be changed by adding lines.
    assert result.stderr.count("written out anew") == 1
    for old, new in zip(MIXED.split("---\n"), result.stdout.split("---\n"), strict=True):
        remaining = iter(new.splitlines())
        assert all(line in remaining for line in old.splitlines()) != ("name: once" in old)


def test_a_second_pass_changes_nothing(change):
    once = change(MIXED).stdout
    assert change(once).stdout == once


def test_named_containers_replace_the_gpu_ones(change):
    assert covered(list(yaml.safe_load_all(change(MIXED, "--container=proxy").stdout))) == ["proxy"]
    assert "did you mean 'proxy'" in change(MIXED, "--container=prox", status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_read_like_clean_ones(change, encoding):
    assert change(MIXED.rstrip().replace("\n", "\r\n").encode(encoding)) == change(MIXED)


def test_json_and_lists_are_read_with_their_custom_resources(change):
    own = yaml.safe_load(pod())
    foreign = own | {"apiVersion": "example.com/v1"}
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": [own, foreign]}, indent=1)
    items = yaml.safe_load(change(text).stdout)["items"]
    assert covered(items[0]) == covered(items[1]) == ["app"]


SECRET = "\n---\n{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {PATH: /hunter2}}"


@pytest.mark.parametrize(
    "lines",
    [
        "env: [{name: CUDA_CACHE_PATH, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]",
        "env: [{name: CUDA_CACHE_PATH, value: /$(POD)}]",
        "envFrom: [{prefix: CUDA_CACHE_, secretRef: {name: s}}]",
    ],
)
def test_a_value_from_elsewhere_wins(change, lines):
    result = change(pod(lines) + SECRET)
    changed = result.stdout.split("---")[0]
    assert f"{ROOT}/cuda" not in changed and f"{ROOT}/tag/jax" in changed
    assert "from elsewhere" in result.stderr and "hunter2" not in changed + result.stderr


def test_what_cannot_be_seen_or_is_shared_is_said(change):
    lines = "env: [{name: CUDA_CACHE_PATH, value: /d/c}], volumeMounts: [{name: d, mountPath: /d}]"
    shared = change(pod(lines, "volumes: [{name: d, nfs: {server: s, path: /}}]"))
    local = change(pod(lines, "volumes: [{name: d, hostPath: {path: /d}}]"))
    assert "can corrupt" in shared.stderr and "can corrupt" not in local.stderr
    unseen = change(pod("envFrom: [{configMapRef: {name: c}}]"))
    assert "ConfigMap c is not in this file" in unseen.stderr


def test_the_restricted_steps_run_as_the_container_does(change):
    text = pod("securityContext: {runAsUser: 77}", "securityContext: {runAsUser: 5}")
    spec = yaml.safe_load(change(text, "--restricted", "--cache-image=c:1").stdout)["spec"]
    assert [step["securityContext"]["runAsUser"] for step in spec["initContainers"]] == [77] * 3
    assert all("emptyDir" in volume for volume in spec["volumes"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no pod"),
        ("just text", "holds no pod"),
        (pod().replace(GPU + ",", ""), "asks for a GPU"),
        (pod().replace("image: app,", ""), "has no image"),
        (pod("env: {A: b}"), "Pod p: env must be a list"),
        (pod(spec="volumes: [a]"), "an item of volumes must be a mapping"),
        ("kind: Pod\nspec: {{ .Values.spec }}", "render it first"),
        ("a: &a [*a]", "nested deeper"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_cause(change, text, message):
    assert message in change(text, status=1).stderr
