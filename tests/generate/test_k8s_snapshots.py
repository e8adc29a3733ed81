"""What `generate k8s --snapshot` writes, and what the agent makes of it. No cluster is needed."""

import json

import pytest
import yaml

from tests.support.cluster import deployment
from tests.support.images import docker
from warmcontainer.helper import pods

IMAGE = f"absent.invalid/app@sha256:{'0' * 64}"
WORDS = ["generate", "k8s", "--from=-", "--snapshot", "--agent-image=absent.invalid/agent:1"]


def manifest(pod=(), **container):
    limits = {"limits": {"nvidia.com/gpu": 1}}
    own = {"name": "app", "image": IMAGE, "command": ["vllm", "serve", "m"], "resources": limits}
    return deployment({"containers": [own | container], **dict(pod)})


WITH_CLAIMS = manifest() | {"kind": "StatefulSet"}
WITH_CLAIMS["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}}]


def generated(wc, document, *words):
    text = wc(*WORDS, *words, input=yaml.dump(document)).stdout
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def test_the_job_has_the_same_container_but_no_clients_or_probes(wc):
    probe, secret = {"httpGet": {"port": "web", "path": "ready"}}, ["--api-key", "hunter2", "no"]
    document = manifest(
        readinessProbe=probe, ports=[{"name": "web", "containerPort": 81}], args=secret
    )
    document["spec"]["template"]["spec"]["containers"].insert(0, {"name": "proxy", "image": "p"})
    found = generated(wc, document)
    serving, taking = (found[kind]["spec"]["template"] for kind in ("Deployment", "Job"))
    own, (copy,) = serving["spec"]["containers"][1], taking["spec"]["containers"]
    assert own["command"][2:] == ["vllm", "serve", "m"] and own["args"] == secret
    assert (own["env"].pop()["value"], copy["env"].pop()["value"]) == ("restore pod", "take pod")
    assert own == copy | {"readinessProbe": probe, "ports": own["ports"]} and "ports" not in copy
    assert taking["spec"]["initContainers"][-1] == {
        "name": "proxy",
        "image": "p",
        "restartPolicy": "Always",
    }
    assert not serving["metadata"]["labels"].items() & taking["metadata"]["labels"].items()
    annotation = serving["metadata"]["annotations"][pods.ANNOTATION]
    recipe = json.loads(annotation)
    assert (recipe["ready"]["port"], recipe["ready"]["path"]) == (81, "/ready")
    assert recipe["has_plugin"] and "hunter2" not in annotation
    assert generated(wc, manifest())["Job"]["metadata"]["name"] != found["Job"]["metadata"]["name"]


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (manifest(image="absent.invalid/app:1"), "not named by a digest"),
        (manifest(command=None, readinessProbe={"tcpSocket": {"port": 1}}), "the entrypoint of"),
        (manifest(command=["other"]), "cannot tell when app is ready"),
        (manifest({"hostIPC": True}), "hostIPC shares a namespace"),
        (manifest(securityContext={"capabilities": {"add": ["SYS_PTRACE"]}}), "take over"),
        ({"kind": "Pod", "spec": manifest()["spec"]["template"]["spec"]}, "give a Deployment"),
        (WITH_CLAIMS, "cannot have its volumeClaimTemplates"),
    ],
)
def test_a_pod_that_could_not_resume_is_refused(wc, document, said):
    done = wc(*WORDS, input=yaml.dump(document), status=None)
    assert done.returncode and said in done.stderr and not done.stdout


@pytest.mark.may_skip
def test_an_image_gets_a_deployment_with_its_own_entrypoint(wc, make_image):
    tag = make_image('ENTRYPOINT ["serve", "$(HOME)"]', 'CMD ["on"]')
    name = docker("inspect", "-f", "{{range .RepoDigests}}{{.}}{{end}}", tag)
    if not name:
        pytest.skip("this image store gives a local image no digest")
    text = wc("generate", "k8s", name, *WORDS[3:], "--ready=tcp:80", "--restricted").stdout
    pod = next(yaml.safe_load_all(text))["spec"]["template"]["spec"]
    (own,) = pod["containers"]
    assert (own["command"][2:], own["args"]) == (["serve", "$$(HOME)"], ["on"])
    assert pod["enableServiceLinks"] is False


def test_only_an_empty_dir_of_its_own_belongs_to_the_snapshot():
    def mounts(*names):
        return {"volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in names]}

    volumes = [{"name": name, "emptyDir": {}} for name in ("tmp", "fetched", "warmcontainer-app")]
    own = mounts("tmp", "fetched", "warmcontainer-app", "weights")
    spec = {"containers": [own], "initContainers": [mounts("fetched", "warmcontainer-app")]}
    spec["volumes"] = [*volumes, {"name": "weights", "persistentVolumeClaim": {}}]
    assert pods.sorted_mounts(spec, own) == (["/fetched", "/weights"], ["/dev/shm", "/tmp"])
