"""Three pods of a `torch.compile` server on the CPU: resumed, against started from the caches."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.timing import PROGRAM, Targets
from tests.support import cluster as clusters
from tests.support import current_servers, images, snapshots
from tests.support.commands import runner

PODS = 3
_AWAIT_ANSWER = """
import http.client, sys, time
while True:
    try:
        link = http.client.HTTPConnection(sys.argv[1], 8000)
        link.request("POST", "/", b"{}")
        sys.exit(print(link.getresponse().read().decode(), time.time()))
    except OSError:
        time.sleep(0.02)
"""


def first_answers(cluster):
    """Each new pod's seconds from its container's start to its first answer, and that answer."""

    def with_addresses():
        pods = cluster.get("pods", "--selector=app=app")["items"]
        return (
            len(found := [p["status"]["podIP"] for p in pods if "podIP" in p["status"]]) == PODS
            and found
        )

    def ask(address):
        return cluster.inside(sys.executable, "-c", _AWAIT_ANSWER, address, timeout=900).split()

    cluster.kubectl("scale", "deployment/app", f"--replicas={PODS}")
    addresses = cluster.await_(with_addresses)
    with ThreadPoolExecutor(PODS) as pool:
        answers = dict(zip(addresses, pool.map(ask, addresses), strict=True))
    found = []
    for pod in cluster.ready_pods("app", PODS):
        answer, answered_at = answers[pod["status"]["podIP"]]
        found.append((float(answered_at) - cluster.started_at(pod), answer))
    cluster.kubectl("scale", "deployment/app", "--replicas=0")
    cluster.await_(lambda: not cluster.kubectl("get", "pods", "--selector=app=app"))
    return found


def main():
    wc, name = runner(PROGRAM), f"wc-bench-{os.urandom(4).hex()}"
    pause, server, agent = (f"{name}-{part}:1" for part in ("pause", "server", "agent"))
    images.busybox_image(pause, 'CMD ["sleep", "9999"]')
    images.docker("tag", images.compiler_image(), server)
    command = [
        word.replace("127.0.0.1", "0.0.0.0") for word in current_servers.torch_server([]).command
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WARMCONTAINER_HOME"] = f"{folder}/store"
        wc("agent", "image", agent, env={"WARMCONTAINER_SNAPSHOT_IMAGE": snapshots.helper_image()})
        Path(folder, "body").write_text("{}")
        with clusters.cluster(pause, server, agent) as cluster:
            cluster.add_claim()
            container = {
                "name": "app",
                "image": cluster.pinned(server),
                "command": [*command, "8000"],
            }
            pod = {"containers": [container], "terminationGracePeriodSeconds": 1}
            generate = ["generate", "k8s", "--from=-", "--container=app", "--framework=pytorch"]
            text = json.dumps(clusters.deployment(pod))
            words = ["--snapshot", f"--agent-image={agent}", "--ready=tcp:8000"]
            words.append(f"--request=http://localhost:8000/ @{folder}/body")
            cluster.apply(wc(*generate, *words, input=text).stdout)
            has_succeeded, said = cluster.await_job(timeout_s=1800)
            assert has_succeeded, said
            resumed = first_answers(cluster)
            cluster.apply(wc(*generate, input=text).stdout)
            cached = first_answers(cluster)
    subprocess.run(["docker", "rmi", pause, server, agent], capture_output=True)
    print(f"resumed: {resumed}\nfrom the caches: {cached}")
    assert len({answer for _, answer in (*resumed, *cached)}) == 1
    resumed_s, cached_s = (statistics.median(s for s, _ in each) for each in (resumed, cached))
    (targets := Targets()).check("from the caches / resumed", cached_s / resumed_s, at_least=4)
    targets.exit()


if __name__ == "__main__":
    main()
