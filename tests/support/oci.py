"""Images as OCI archives, in shapes that only the containerd store keeps."""

import gzip
import hashlib
import json
import subprocess
import tempfile

from tests.support import images

KIND = "application/vnd.oci.image."


def layer_with(files):
    with tempfile.TemporaryDirectory() as root:
        images.add_busybox(root)
        images.write_files(root, files)
        return subprocess.check_output(["tar", "-C", root, "-c", "."])


def load(tag, layers, absent=(), note=""):
    """`layers` holds a tar for each architecture. `note` changes the ID, and nothing else."""
    files = {"oci-layout": '{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind, content, is_kept=True):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        name = hashlib.sha256(data).hexdigest()
        files.update({f"blobs/sha256/{name}": data} if is_kept else {})
        return {"mediaType": KIND + kind, "digest": f"sha256:{name}", "size": len(data)}

    def listing(kind, is_kept=True, **fields):
        return blob(kind, {"schemaVersion": 2, "mediaType": KIND + kind, **fields}, is_kept)

    manifests = []
    for architecture, layer in layers.items():
        platform, is_kept = (
            {"os": "linux", "architecture": architecture},
            architecture not in absent,
        )
        rootfs = {"type": "layers", "diff_ids": [blob("", layer, False)["digest"]]}
        config = platform | {"config": {"Env": ["PATH=/bin"]}, "rootfs": rootfs}
        fields = {
            "config": blob("config.v1+json", config, is_kept),
            "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, 1, mtime=0), is_kept)],
        }
        manifests.append(listing("manifest.v1+json", is_kept, **fields) | {"platform": platform})
    index = listing("index.v1+json", manifests=manifests, annotations={"note": note})
    index["annotations"] = {"io.containerd.image.name": f"docker.io/library/{tag}"}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [index]})
    with tempfile.TemporaryDirectory() as root:
        images.write_files(root, files)
        archive = subprocess.check_output(["tar", "-C", root, "-c", *files])
    subprocess.run(["docker", "load"], input=archive, check=True, capture_output=True)
    return tag
