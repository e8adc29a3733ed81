"""A real kube-apiserver on loopback, and a real kubelet in namespaces of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import requests
import yaml

from tests.support import images, tools
from tests.support.stand_in import wait_for


def _wait(condition, read_log):
    try:
        wait_for(condition, timeout_s=400)  # A node first imports and unpacks its images.
    except AssertionError:
        raise AssertionError(read_log()) from None


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _running(command, log):
    with open(log, "w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


class ApiServer:
    def __init__(self, url, token, certificate):
        self._url, self._token, self._certificate = url, token, certificate

    def request(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/yaml"}
            options |= {"headers": headers, "verify": self._certificate, "timeout": 30}
            return session.request(method, self._url + path, **options)

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.request("GET", "/readyz").ok
        return False

    def create(self, text, namespace="default", dry_run=True):
        """Send one object's own text, so that the server's parser is the one that reads it."""
        found = yaml.safe_load(text)
        api = f"/api{'s' if '/' in found['apiVersion'] else ''}/{found['apiVersion']}"
        scope = (
            ""
            if found["kind"] in ("Namespace", "CustomResourceDefinition")
            else f"/namespaces/{namespace}"
        )
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        path = f"{api}{scope}/{found['kind'].lower()}s"
        return self.request("POST", path, params=query, data=text.encode())


@contextlib.contextmanager
def api_server(folder):
    port, etcd, peer = _free_port(), *(f"http://127.0.0.1:{_free_port()}" for _ in "ab")
    token, key, log = os.urandom(16).hex(), folder / "key", folder / "api.log"
    (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    storage = [tools.conda_program("etcd"), f"--data-dir={folder}/etcd"]
    storage += [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    server = [
        tools.conda_program("kube-apiserver", "kubernetes-server"),
        *(f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=test", "--disable-admission-plugins=ServiceAccount"),
    ]
    with (
        _running([*storage, f"--listen-peer-urls={peer}"], folder / "etcd.log"),
        _running(server, log),
    ):
        api = ApiServer(f"https://127.0.0.1:{port}", token, str(folder / "apiserver.crt"))
        _wait(api.is_ready, log.read_text)
        yield api


# The kubelet would change the kernel's settings and write below /var, so it gets copies of its own.
_START_NODE = """
cd "$1"; PATH=$1/bin:$PATH
mount --bind /proc/sys/net net; mount -o bind,ro /proc/sys /proc/sys
mount --bind net /proc/sys/net
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \\
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  cat /proc/sys/$name >${name##*/} && mount --bind ${name##*/} /proc/sys/$name
done
for folder in /run /var/lib /var/log; do mount -t tmpfs node $folder; done
mkdir /var/lib/warmcontainer && mount --bind node-caches /var/lib/warmcontainer
busybox ip link set lo up && busybox ip address add 192.0.2.1/32 dev lo
containerd --config containerd.toml &
until ctr -a $1/containerd.sock -n k8s.io images import images.tar; do sleep 1; done
"""
_START_KUBELET = """
kubelet --config kubelet.json --root-dir "$1/kubelet" --cert-dir "$1" --hostname-override node \\
  --node-ip 192.0.2.1 $more
"""
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
grpc.address = "{folder}/containerd.sock"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni.conf_dir = "{folder}/cni"
"""


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.caches = folder / "node-caches"

    def logs(self, name="*", container="*"):
        files = sorted(self.folder.glob(f"logs/default_{name}-node_*/{container}/0.log"))
        lines = (line for file in files for line in file.read_text().split("\n") if line)
        return "".join(line.split(" ", 3)[3] + "\n" for line in lines)

    def run(self, name, spec, last_line):
        """Start a pod with no GPU and no network, and return its container's output."""
        spec = json.loads(json.dumps(spec)) | {"hostNetwork": True, "restartPolicy": "Never"}
        spec.pop("nodeSelector", None)
        for container in (*spec["containers"], *spec["initContainers"]):
            container["resources"]["limits"].pop("nvidia.com/gpu", None)
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        (self.folder / "pod").write_text(json.dumps(pod))
        (self.folder / "pod").rename(self.folder / "pods" / name)
        main = spec["containers"][0]["name"]
        _wait(
            lambda: (
                list(self.folder.glob(f"logs/default_{name}-node_*/{main}/0.log"))
                and self.logs(name, main).endswith(last_line)
            ),
            lambda: self.logs(name) + (self.folder / "log").read_text()[-4000:],
        )
        return self.logs(name, main)


@contextlib.contextmanager
def node_folder(pause_image, *other_images):
    assert os.geteuid() == 0 and shutil.which("ctr"), "a kubelet needs root, and containerd"
    # Not under pytest's folder, because a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="wc-node-") as name:
        folder = Path(name)
        for child in ("pods", "logs", "node-caches", "bin", "net"):
            (folder / child).mkdir()
        (folder / "bin/kubelet").symlink_to(tools.conda_program("kubelet", "kubernetes-server"))
        images.docker("save", "-o", folder / "images.tar", pause_image, *other_images)
        (folder / "containerd.toml").write_text(
            _CONTAINERD.format(folder=folder, pause=pause_image)
        )
        yield folder
        wait_for(lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists())


def kubelet(folder, settings, script=""):
    """Run containerd, the script and a kubelet, in namespaces of their own."""
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
        "staticPodPath": f"{folder}/pods",
        "podLogsDir": f"{folder}/logs",
        "enableServer": False,
        "authentication": {"webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "failCgroupV1": False,
        "makeIPTablesUtilChains": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "oomScoreAdj": 0,
        "volumePluginDir": f"{folder}/plugins",
    }
    (folder / "kubelet.json").write_text(json.dumps(config | settings))
    apart = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    script = _START_NODE + script + _START_KUBELET
    return _running([*apart, "sh", "-ec", script, "sh", folder], folder / "log")


@contextlib.contextmanager
def node(pause_image, *other_images):
    """A kubelet with no API server, which runs the pods in a folder on a containerd of its own."""
    with node_folder(pause_image, *other_images) as folder:
        with open(folder / "containerd.toml", "a") as file:
            print("disable_cgroup = true", file=file)
        with kubelet(folder, {}):
            yield Node(folder)
