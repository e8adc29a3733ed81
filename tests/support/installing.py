"""Install the project outside the checkout, as users do."""

import subprocess
import sys

from tests.support.images import REPO


def install(source, folder):
    """From a built "wheel" or a "git" URL. Returns the folder that it went into."""
    pip = [sys.executable, "-m", "pip", "-qq"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", folder, REPO], check=True)
    package = next(folder.glob("*.whl")) if source == "wheel" else f"git+file://{REPO}"
    site = folder / "site"
    subprocess.run(
        [*pip, "install", *offline, "--no-compile", "--target", site, package], check=True
    )
    return site
