"""A pod that is not root's resumes, in a namespace that enforces the `restricted` level."""

import json

import pytest

from tests.support import cluster as clusters
from tests.support import images, snapshots

pytestmark = pytest.mark.timeout(3600)
CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
SHOWS = "open('/proc/self/attr/current').read().strip(), os.getuid()"


def test_a_restricted_pod_resumes_under_apparmor(wc, make_image, new_tag, tmp_path):
    pause, agent = make_image('CMD ["sleep", "9999"]'), new_tag()
    wc("agent", "image", agent, env={"WARMCONTAINER_SNAPSHOT_IMAGE": snapshots.HELPER_IMAGE})
    files = {"server.py": f"DELAY_S = 0{snapshots.SERVER}"}
    server = images.derived(agent, new_tag(), tmp_path / "image", files)
    with clusters.cluster(pause, server, agent) as cluster:
        cluster.add_claim()
        level = "pod-security.kubernetes.io/enforce=restricted"
        cluster.kubectl("label", "namespace/default", level)
        container = {"name": "app", "image": cluster.pinned(server), "securityContext": CONFINED}
        container["command"] = ["/usr/bin/python3", "/server.py"]
        container["env"] = [{"name": "ANSWER", "value": SHOWS}]
        container["readinessProbe"] = {"httpGet": {"port": 8080}, "timeoutSeconds": 60}
        context = {"runAsUser": 1000, "runAsNonRoot": True}
        context["seccompProfile"] = {"type": "RuntimeDefault"}
        text = json.dumps(
            clusters.deployment({"containers": [container], "securityContext": context})
        )
        words = ["--from=-", "--container=app", "--framework=pytorch", f"--tools-image={pause}"]
        words += ["--restricted", "--snapshot", f"--agent-image={agent}"]
        cluster.apply(wc("generate", "k8s", *words, input=text).stdout)
        has_succeeded, said = cluster.await_job(timeout_s=2000)
        assert has_succeeded, said

        cluster.kubectl("scale", "deployment/app", "--replicas=1")
        (pod,) = cluster.ready_pods("app", 1)
        assert "warmcontainer: resumed" in cluster.log(pod)  # A probe may be logged before it.
        assert cluster.ask(pod)["extra"] == ["cri-containerd.apparmor.d (enforce)", 1000]
