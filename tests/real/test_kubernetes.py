"""Generated manifests against a real kube-apiserver, and their pods under a real kubelet."""

import json
import re
import shlex

import pytest
import yaml

from tests.support import deploying, kubernetes, stand_in, week
from tests.support.deploying import CHECK_DRIVER_CACHE, ODD_TEXT
from tests.support.images import docker
from tests.support.manifests import MIXED
from tests.support.registry import Registry
from warmcontainer.planner.kinds import ROOT
from warmcontainer.workload.profiles import NAMES

pytestmark = pytest.mark.timeout(900)
IMAGE, SEED = "absent.invalid/team/my_app:1", ("--cache-image", "absent.invalid/caches:1")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with kubernetes.api_server(tmp_path_factory.mktemp("api")) as server:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": "strict", "labels": labels}
        namespace = yaml.dump({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        assert server.create(namespace, dry_run=False).ok
        yield server


def pod_spec(text):
    return yaml.safe_load(text)["spec"]["template"]["spec"]


def as_pod(text):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pod_spec(text)}
    return yaml.dump(pod)


@pytest.mark.parametrize("framework", NAMES)
@pytest.mark.parametrize("variant", [(), SEED, ("--restricted", *SEED), ("--daemonset", *SEED)])
def test_the_server_accepts_every_variant(wc, api, framework, variant):
    text = wc("generate", "k8s", IMAGE, "--framework", framework, *variant).stdout
    reply = api.create(text)
    assert reply.ok and "Warning" not in reply.headers, (reply.text, reply.headers)
    assert not api.create(text.replace("mountPath:", "mountPoint:")).ok


@pytest.mark.parametrize("variant", [(), SEED, ("--restricted", *SEED)])
def test_the_server_accepts_changed_manifests(wc, api, variant):
    text = wc("generate", "k8s", "--from", "-", *variant, input=MIXED).stdout
    replies = [api.create(document) for document in re.split(r"(?m)^---\n", text)]
    assert [reply.text for reply in replies if not reply.ok] == []
    assert ["-prepare" in reply.text for reply in replies] == [False, *[True] * 4]


@pytest.mark.parametrize("flags", [(), SEED, ("--user", "1000680000", *SEED)])
def test_only_the_restricted_variant_passes_that_level(wc, api, flags):
    words = ["generate", "k8s", IMAGE, "--framework=pytorch", *flags]
    reply = api.create(as_pod(wc(*words, "--restricted").stdout), "strict")
    assert reply.ok, reply.text
    assert "violates PodSecurity" in api.create(as_pod(wc(*words).stdout), "strict").text


def test_a_kubelet_runs_every_variant(wc, make_image, new_tag):
    tools = make_image('CMD ["sleep", "9999"]')
    baked = make_image("USER 1000", files=deploying.cache_files({"1/2/a": "baked\n"}))
    pushed = deploying.cache_files({"3/4/b": "pushed\n"}) | {f"{ROOT}/tag/jax/k": "jax\n"}
    seed = deploying.bare_image(new_tag(), pushed)
    script = (
        f'{CHECK_DRIVER_CACHE} && cat ?/?/* && echo own >f/f/c && cd "$JAX_COMPILATION_CACHE_DIR" '
        '&& echo own >>k && cat k && id -u && printf "%s\\n" "$0"; echo end'
    )
    words = ["generate", "k8s", baked, "--framework=jax"]
    command = ["--command", shlex.join(["sh", "-c", script, ODD_TEXT])]
    seeding = ["--cache-image", seed, "--tools-image", tools]

    with kubernetes.node(tools, baked, seed) as node:

        def run(name, *flags):
            output = node.run(name, pod_spec(wc(*words, *command, *flags).stdout), "end\n")
            assert output.endswith(f"\n{ODD_TEXT}\nend\n"), output
            return output.split("\n")[:-3]

        node.run("seeder", pod_spec(wc(*words, "--daemonset", *seeding).stdout), "")
        assert run("first") == ["baked", "pushed", "jax", "own", "1000"]
        assert run("second") == ["baked", "pushed", "own", "jax", "own", "own", "1000"]
        assert [folder.stat().st_mode & 0o777 for folder in node.caches.iterdir()] == [0o700]
        restricted = run("restricted", "--restricted", "--user=54321", *seeding)
        assert restricted == ["baked", "pushed", "jax", "own", "54321"]
        assert node.logs(container="warmcontainer-*") == ""


def test_a_kubelet_precompiles_before_the_workload_starts(wc, gpu, make_image, new_tag, tmp_path):
    pause = make_image('CMD ["sleep", "9999"]')
    strict = ["ENV CUDA_DISABLE_PTX_JIT=1"]
    image = stand_in.image_with_driver(new_tag(), tmp_path / "files", ["a", "b"], changes=strict)
    with kubernetes.node(pause, image) as node:
        for name, flags in {"first": [], "second": [], "restricted": ["--restricted"]}.items():
            spec = pod_spec(wc("generate", "k8s", image, *flags).stdout)
            assert node.run(name, spec, "d\n") == "loaded\n"
            said = node.logs(name, "*-precompile")
            if name == "second":
                assert json.loads(said) == {"compiled": 0, "cached": 0}
            else:
                assert "compiled 2 modules" in said and '{"compiled": 2, "cached": 0}' in said


def test_a_new_node_hits_inductors_cache_as_a_user_with_mounted_weights(
    wc, make_image, new_tag, tmp_path
):
    tools = make_image('CMD ["sleep", "9999"]')
    image = week.commit(new_tag(), tmp_path, 1)
    with Registry(tmp_path / "registry") as registry:
        flags = ["--network=none", week.weights(tmp_path)]
        wc("warm", "--include-private", *flags, image, *week.COMMAND)
        pushed = wc("cache", "push", "--include-private", image, registry.repository).stdout.split()
        words = ["--cache-image", pushed[-1], "--tools-image", tools, "--restricted", "--user=1234"]
        spec = pod_spec(wc("generate", "k8s", image, *words).stdout)
        seeds = [step for step in spec["initContainers"] if "-seed" in step["name"]]
        assert [step["image"] for step in seeds] == [pushed[-1], pushed[0]]
        for step in seeds:  # The node cannot reach the registry.
            docker("pull", step["image"])
            docker("tag", step["image"], local := new_tag())
            docker("rmi", step["image"], check=False)
            step["image"] = local
    # A node without an API server has no claims, so a folder stands in for one.
    spec["volumes"].append({"name": "weights", "hostPath": {"path": f"{tmp_path}/weights"}})
    spec["containers"][0]["volumeMounts"].append({"name": "weights", "mountPath": "/weights"})
    with kubernetes.node(tools, image, *(step["image"] for step in seeds)) as node:
        assert node.run("seeded", spec, " misses\n").endswith("2 hits, 0 misses\n")
