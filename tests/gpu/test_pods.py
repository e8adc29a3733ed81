"""A pod with memory on a real GPU resumes. It gets the GPU by hand, with no device plug-in."""

import json

import pytest
import yaml

from tests.gpu.test_snapshots import HELPER, ON_THE_GPU
from tests.support import cluster as clusters
from tests.support import images, snapshots

pytestmark = pytest.mark.timeout(900)
DRIVER = "/usr/local/nvidia"


def with_driver(pod, folder):
    pod.setdefault("volumes", []).append({"name": "driver", "hostPath": {"path": folder}})
    mount = {"name": "driver", "mountPath": DRIVER, "readOnly": True}
    pod["containers"][0].setdefault("volumeMounts", []).append(mount)


def test_two_pods_resume_with_their_gpu_memory(wc, make_image, new_tag, tmp_path):
    pause, agent = make_image('CMD ["sleep", "9999"]'), new_tag()
    wc("agent", "image", agent, env=HELPER)
    files = {"server.py": f"DELAY_S = 0{snapshots.SERVER}"}
    server = images.derived(agent, new_tag(), tmp_path / "image", files)
    with clusters.cluster(pause, server, agent) as cluster:
        cluster.add_claim()
        variables = ON_THE_GPU | {"LD_LIBRARY_PATH": f"{DRIVER}/lib64"}
        container = {"name": "app", "image": cluster.pinned(server)}
        container["command"] = ["/usr/bin/python3", "/server.py"]
        container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
        container["securityContext"] = {"privileged": True}
        container["readinessProbe"] = {"httpGet": {"port": 8080}, "periodSeconds": 1}
        with_driver(pod := {"containers": [container]}, DRIVER)
        words = ["--from=-", "--container=app", "--framework=pytorch", f"--tools-image={pause}"]
        words += ["--snapshot", f"--agent-image={agent}", "--request=http://localhost:8080/"]
        text = wc("generate", "k8s", *words, input=json.dumps(clusters.deployment(pod))).stdout
        *documents, agents = yaml.safe_load_all(text)
        with_driver(agents["spec"]["template"]["spec"], DRIVER)
        cluster.apply(yaml.dump_all([*documents, agents]))
        has_succeeded, said = cluster.await_job()
        assert has_succeeded, said
        (contents,) = cluster.folder.glob("claim/default/*/contents.json")
        assert json.loads(contents.read_text())["gpu_pids"]

        cluster.kubectl("scale", "deployment/app", "--replicas=2")
        for pod in cluster.ready_pods("app", 2):
            assert "warmcontainer: resumed" in cluster.log(pod)
            assert cluster.ask(pod)["extra"] == 0
