"""`generate k8s --snapshot` on a real cluster: its Job takes a snapshot, and its pods resume."""

import json
import os

import pytest
import yaml

from tests.support import cluster as clusters
from tests.support import images, snapshots
from tests.support.commands import runner
from tests.support.images import docker
from warmcontainer.helper import proc

pytestmark = pytest.mark.timeout(1800)
# CRIU can restore another user's process only with a capability that some hosts lack.
USER = 1000 if proc.may_set_limits("self") else 0
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"


@pytest.fixture(scope="module")
def world(own_program, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("pods"), f"wc-test-{os.urandom(4).hex()}"
    pause, server, agent = (f"{name}-{part}:1" for part in ("pause", "server", "agent"))
    images.busybox_image(pause, 'CMD ["sleep", "9999"]')
    snapshots.server_image(server, folder / "image")
    env = {"WARMCONTAINER_HOME": str(folder / "store")}
    env["WARMCONTAINER_SNAPSHOT_IMAGE"] = snapshots.helper_image()
    runner(own_program)("agent", "image", agent, env=env)
    try:
        with clusters.cluster(pause, server, agent) as cluster:
            yield cluster, cluster.pinned(server), agent, cluster.add_claim()
    finally:
        docker("rmi", "-f", pause, server, agent, check=False)


def workload(image, namespace, setup="", words="one"):
    container = {
        "name": "app",
        "image": image,
        "env": [{"name": "SETUP", "value": setup}],
        "envFrom": [{"secretRef": {"name": "word"}}],
        "ports": [{"name": "web", "containerPort": 8080}],
        "readinessProbe": {"httpGet": {"port": "web"}, "periodSeconds": 1, "timeoutSeconds": 9},
        "livenessProbe": {"exec": {"command": ["true"]}, "periodSeconds": 2, "timeoutSeconds": 60},
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("model", "tmp")],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    container["securityContext"]["readOnlyRootFilesystem"] = True
    pod = {"containers": [container], "enableServiceLinks": False}
    pod["securityContext"] = {"runAsUser": USER, "seccompProfile": {"type": "RuntimeDefault"}}
    pod["volumes"] = [{"name": "model", "configMap": {"name": "model"}}]
    pod["volumes"].append({"name": "tmp", "emptyDir": {}})

    def named(kind, name, **fields):
        metadata = {"name": name, "namespace": namespace}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}

    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
        named("ConfigMap", "model", data={"weights": words}),
        named("Secret", "word", stringData={"WORD": "one"}),
        clusters.deployment(pod, namespace),
    ]


class App:
    def __init__(self, wc, world, namespace, *flags, **options):
        self.cluster, image, agent, self.claim = world
        self.namespace = namespace
        words = ["generate", "k8s", "--from=-", "--container=app", "--snapshot", *flags]
        words += [f"--agent-image={agent}", "--request=http://localhost:8080/"]
        text = wc(*words, input=yaml.dump_all(workload(image, namespace, **options))).stdout
        self.documents = list(yaml.safe_load_all(text))

    def apply(self, but=()):
        self.cluster.apply(yaml.dump_all(d for d in self.documents if d["kind"] not in but))

    def kubectl(self, *words, **options):
        return self.cluster.kubectl(f"--namespace={self.namespace}", *words, **options)

    def new_pods(self, count=1):
        for replicas in (0, count):
            self.kubectl("scale", "deployment/app", f"--replicas={replicas}")
            self.cluster.await_(lambda n=replicas: n or not self.kubectl("get", "pods", "-lapp"))
        return self.cluster.ready_pods("app", count, self.namespace)

    def first_line(self):
        return self.cluster.log(self.new_pods()[0]).partition("\n")[0]


def test_with_no_agent_a_pod_starts_from_the_caches(wc, world):
    app = App(wc, world, "alone")
    app.apply(but=("Job", "DaemonSet"))
    app.cluster.kubectl("delete", "daemonsets", "--all", "-nwarmcontainer", "--cascade=foreground")
    assert "since no agent has answered" in app.first_line()
    app.kubectl("scale", "deployment/app", "--replicas=0")


@pytest.mark.parametrize("flags", [(), ("--restricted",)])
def test_three_pods_resume_and_so_does_a_killed_one(wc, world, flags):
    app = App(wc, world, f"team-{len(flags)}", *flags)
    app.apply()
    has_succeeded, said = app.cluster.await_job(app.namespace)
    assert has_succeeded and "kept the snapshot" in said, said
    pods = app.new_pods(3)
    logs = [app.cluster.log(pod) for pod in pods]
    assert all("resumed from a snapshot" in log and "starting" not in log for log in logs), logs
    (boot,) = {app.cluster.ask(pod)["boot"] for pod in pods}
    assert len({pod["status"]["podIP"] for pod in pods}) == 3

    name = pods[0]["metadata"]["name"]
    shown = app.kubectl("exec", name, "--", "sh", "-c", "hostname; id -u; echo own >/tmp/own")
    assert shown.split() == [name, str(USER)]
    for restarts, (command, status) in enumerate((("kill 1", 42), ("killall -9 python3", 137)), 1):
        app.kubectl("exec", name, "--", "sh", "-c", command, check=False)

        def restarted(restarts=restarts):
            pod = json.loads(app.kubectl("get", "pod", name, "-o=json"))
            state = pod["status"]["containerStatuses"][0]
            return state["restartCount"] == restarts and state["ready"] and state

        assert app.cluster.await_(restarted)["lastState"]["terminated"]["exitCode"] == status
        assert app.cluster.ask(pods[0])["boot"] == boot, app.cluster.log(pods[0])
    assert app.kubectl("exec", name, "--", "cat", "/tmp/own") == "own\n"

    app.kubectl("patch", "configmap/model", "--patch", '{"data": {"weights": "two"}}')
    assert "the mounted file /model/..data/weights has changed" in app.first_line()
    app.kubectl("patch", "secret/word", "--patch", '{"stringData": {"WORD": "two"}}')
    assert "differs in the variable WORD" in app.first_line()
    app.kubectl("scale", "deployment/app", "--replicas=0")


def test_a_pod_gets_no_snapshot_of_another_namespace_or_with_anothers_token(wc, world):
    setup = f"open({TOKEN!r}).read()"
    app = App(wc, world, "reads-its-token", setup=setup)
    app.apply()
    has_succeeded, said = app.cluster.await_job(app.namespace)
    assert not has_succeeded and "serviceaccount/..data/token has changed" in said, said
    assert not list((app.claim / app.namespace).iterdir())

    owner, other = (App(wc, world, namespace) for namespace in ("owner", "other"))
    owner.apply()
    assert owner.cluster.await_job("owner")[0]
    other.apply(but=("Job", "RoleBinding"))
    assert "the agent has no RoleBinding in its namespace" in other.first_line()
    other.apply(but=("Job",))
    assert "its namespace has no snapshot of its image" in other.first_line()

    # It says that it is the owner's pod, in all that it can.
    (pod,) = owner.new_pods()
    claims = ["WARMCONTAINER_NAMESPACE=owner", f"WARMCONTAINER_POD={pod['metadata']['name']}"]
    other.kubectl("set", "env", "deployment/app", "--containers=app", *claims)
    assert "it is not the pod that its variables name" in other.first_line()
    owner.kubectl("set", "resources", "deployment/app", "--containers=app", "--limits=memory=2Gi")
    assert "differs in the container's resources" in owner.first_line()
    for each in (owner, other):
        each.kubectl("scale", "deployment/app", "--replicas=0")
