"""A whole Kubernetes cluster of one node, in namespaces of its own."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

from tests.support import images, kubernetes, tools
from tests.support.stand_in import wait_for

# The API server has the address that pods are told, so nothing needs kube-proxy.
_ADDRESS = "10.96.0.1"
_PAUSE_S = float(os.environ.get("CLUSTER_PAUSE", "0"))
_START = f"""
busybox ip address add {_ADDRESS}/32 dev lo
etcd --data-dir etcd --unsafe-no-fsync >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --cert-dir . \\
  --advertise-address {_ADDRESS} --service-cluster-ip-range 10.96.0.0/24 --allow-privileged \\
  --endpoint-reconciler-type none --token-auth-file tokens --authorization-mode RBAC \\
  --service-account-key-file key --service-account-signing-key-file key \\
  --service-account-issuer test --kubelet-preferred-address-types InternalIP >api.log 2>&1 &
until kubectl --kubeconfig config get --raw /readyz; do sleep 1; done
alone="--kubeconfig config --leader-elect=false --secure-port 0"
kube-controller-manager $alone --node-monitor-grace-period 1h \\
  --root-ca-file apiserver.crt >controllers.log 2>&1 &
kube-scheduler $alone >scheduler.log 2>&1 &
images="ctr -a $1/containerd.sock -n k8s.io images"
for name in $($images ls | awk '$1 ~ /\\// {{print $1 "=" $3}}'); do
  $images tag "${{name%=*}}" "${{name%%:*}}@${{name#*=}}"
done
more="--kubeconfig config --node-labels nvidia.com/gpu.present=true"
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}],
}
_NETWORK["plugins"][0]["ipam"]["routes"] = [{"dst": "0.0.0.0/0"}]
PROGRAMS = {
    "etcd": ("etcd",),
    "kubernetes-client": ("kubectl",),
    "kubernetes-server": ("kube-apiserver", "kube-controller-manager", "kube-scheduler"),
}


class Cluster:
    def __init__(self, folder, pid):
        self.folder, self._pid = folder, pid

    def inside(self, *words, check=True, **options):
        """Run a command in the node's network, from where its pods can be reached."""
        command = ["nsenter", f"--net=/proc/{self._pid}/ns/net", *map(str, words)]
        env = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "HOME": str(self.folder)}
        done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def kubectl(self, *words, **options):
        return self.inside("kubectl", f"--kubeconfig={self.folder}/config", *words, **options)

    def apply(self, text, *words):
        self.kubectl("apply", "-f", "-", *words, input=text)

    def get(self, *words):
        return json.loads(self.kubectl("get", "-o=json", *words))

    def log(self, pod, *words):
        place = f"--namespace={pod['metadata']['namespace']}"
        return self.kubectl("logs", place, pod["metadata"]["name"], *words, check=False)

    def ask(self, pod):
        url = f"http://{pod['status']['podIP']}:8080/"
        return json.loads(self.inside("busybox", "wget", "-qO-", url))

    def pinned(self, tag):
        """An image's name by its digest. With the containerd store, the engine knows that too."""
        listing = [
            "ctr",
            "-a",
            self.folder / "containerd.sock",
            "-n",
            "k8s.io",
            "images",
            "ls",
            "-q",
        ]
        return re.search(rf"{tag.partition(':')[0]}@\S+", self.inside(*listing))[0]

    def await_(self, condition, timeout_s=900):
        try:
            # Each look starts kubectl, which would keep an emulated machine busy.
            return wait_for(lambda: condition() or time.sleep(_PAUSE_S), timeout_s)
        except AssertionError:
            said = [self.kubectl("get", what, "-A", check=False) for what in ("pods", "events")]
            said += [(self.folder / "log").read_text()[-3000:]]
            said += [f"{p}: {p.read_text()[-1500:]}" for p in self.folder.glob("logs/*/*/*.log")]
            raise AssertionError("\n".join(said)) from None

    def ready_pods(self, app, count, namespace="default"):
        def found():
            pods = self.get("pods", f"--namespace={namespace}", f"--selector=app={app}")["items"]
            pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            states = [pod["status"].get("containerStatuses", [{}])[0] for pod in pods]
            return [state.get("ready") for state in states] == [True] * count and pods

        return self.await_(found)

    def await_job(self, namespace="default", timeout_s=300):
        """Whether the namespace's Job has succeeded, and the logs of its pods. It is removed."""

        def ended():
            (job,) = self.get("jobs", f"--namespace={namespace}")["items"]
            kinds = {condition["type"] for condition in job["status"].get("conditions", ())}
            return kinds & {"Complete", "Failed"}

        has_succeeded = self.await_(ended, timeout_s) == {"Complete"}
        pods = self.get("pods", f"--namespace={namespace}", "--selector=job-name")["items"]
        said = "".join(map(self.log, pods))
        if not has_succeeded:
            said += json.dumps([pod["status"].get("containerStatuses") for pod in pods])
            said += self.kubectl(
                "logs", "--namespace=warmcontainer", "daemonset/agent", check=False
            )
        self.kubectl("delete", "jobs", "--all", f"--namespace={namespace}")
        return has_succeeded, said

    def started_at(self, pod):
        """When its container was started, more exactly than the API says."""
        name = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        (path,) = self.folder.glob(f"containerd/*.cri/containers/{name}/status")
        return json.loads(path.read_text())["StartedAt"] / 1e9

    def add_claim(self):
        """Give the agent's claim a volume. Returns its folder."""
        (folder := self.folder / "claim").mkdir()
        folder.chmod(0o777)  # As most provisioners leave it.
        spec = {"capacity": {"storage": "200Gi"}, "accessModes": ["ReadWriteMany"]}
        spec["hostPath"] = {"path": str(folder)}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "spec": spec}
        self.apply(json.dumps(volume | {"metadata": {"name": "snapshots"}}))
        return folder


def deployment(pod, namespace="default"):
    """One of no replicas, named `app`."""
    labels = {"app": "app"}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}}
    spec["template"] = {"metadata": {"labels": labels}, "spec": pod}
    metadata = {"name": "app", "namespace": namespace}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _write_access(folder):
    token = os.urandom(16).hex()
    (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    server = {"server": f"https://{_ADDRESS}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))


@contextlib.contextmanager
def _own_cgroup():
    name, top = f"wc-node-{os.urandom(4).hex()}", Path("/sys/fs/cgroup")
    tops = [top] if (top / "cgroup.procs").exists() else {p.resolve() for p in top.iterdir()}
    if tops == [top]:
        controllers = (top / "cgroup.controllers").read_text().split()
        (top / "cgroup.subtree_control").write_text(" ".join(f"+{each}" for each in controllers))
    for each in tops:
        (each / name).mkdir()
    try:
        yield f"/{name}"
    finally:
        find = ["find", *(each / name for each in tops), "-depth", "-type", "d", "-delete"]
        wait_for(
            lambda: (
                subprocess.run(find, capture_output=True)
                and not any((t / name).exists() for t in tops)
            )
        )


@contextlib.contextmanager
def cluster(pause_image, *other_images):
    with _own_cgroup() as cgroup, kubernetes.node_folder(pause_image, *other_images) as folder:
        for package, names in PROGRAMS.items():
            for name in names:
                (folder / "bin" / name).symlink_to(tools.conda_program(name, package))
        plugins = tools.conda_program("ptp", "cni-plugins").parent
        with open(folder / "containerd.toml", "a") as file:
            print(f'cni.bin_dir = "{plugins}"', file=file)
        images.write_files(folder, {"cni/pods.conflist": json.dumps(_NETWORK)})
        _write_access(folder)
        settings = {"cgroupsPerQOS": True, "cgroupRoot": cgroup, "enableServer": True}
        settings["authentication"] = {"webhook": {"enabled": False}, "anonymous": {"enabled": True}}
        settings["crashLoopBackOff"] = {"maxContainerRestartPeriod": "1s"}
        settings["featureGates"] = {"KubeletCrashLoopBackOffMax": True}
        with kubernetes.kubelet(folder, settings, _START) as process:
            found = Cluster(folder, process.pid)
            own = os.readlink("/proc/self/ns/net")
            wait_for(lambda: os.readlink(f"/proc/{process.pid}/ns/net") != own)
            found.await_(lambda: " Ready" in found.kubectl("get", "nodes", check=False))
            yield found
