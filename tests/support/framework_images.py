"""Images with the real CPU builds of each framework. Together they take about 5 GB."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import images, tools


def _old_python_image(name, version, *requirements):
    """Its only interpreter is called `python`, as in the images of that time."""
    recipe = hashlib.sha256(repr((version, requirements)).encode()).hexdigest()[:8]
    tag = f"warmcontainer-test/{name}:{recipe}"
    with images.one_at_a_time(tag):
        if images.docker("images", "-q", tag):
            return tag
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            images.add_busybox(root)
            environment = tools.conda_environment(f"python={version}", "pip")
            shutil.copytree(environment, root / "opt/python", symlinks=True)
            pip = [environment / "bin/python", "-m", "pip", "install", "-qq", "--prefer-binary"]
            subprocess.run([*pip, "--target", root / "site-packages", *requirements], check=True)
            (root / "bin/python").symlink_to("/opt/python/bin/python")
            images.add_shared_libraries(root, root / "opt/python/bin/python", *root.rglob("*.so"))
            return images.import_folder(root, tag, "ENV PATH=/bin", "ENV PYTHONPATH=/site-packages")


BUILDERS = {
    "tensorflow-1": lambda: _old_python_image(
        "tensorflow-1", "3.7", "tensorflow-cpu==1.15.0", "protobuf<3.21", "numpy<1.19"
    ),
    "tensorflow-2": lambda: images.python_image("tensorflow-2", "tensorflow-cpu"),
    "mxnet": lambda: _old_python_image("mxnet", "2.7", "mxnet==1.6.0"),
    "pytorch": lambda: images.python_image("pytorch", "torch==2.13.0", "numpy"),
    "jax": images.jax_image,
}
