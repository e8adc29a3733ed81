"""The code of an earlier release, from the project's history."""

import compileall
import hashlib
import subprocess
import sys

from tests.support.images import BUILD, REPO, one_at_a_time

_SCRIPT = """#!{python}
import sys
sys.path.insert(0, {folder!r})
from warmcontainer.__main__ import main
main()
"""


def code_of(commit):
    """The folder of that commit's checkout."""
    folder = BUILD / f"release-{commit}"
    with one_at_a_time(folder.name):
        if not (folder / "complete").exists():
            done = subprocess.run(["git", "-C", REPO, "archive", commit], capture_output=True)
            assert done.returncode == 0, f"fetch the project's whole history, which has {commit}"
            folder.mkdir(exist_ok=True)
            subprocess.run(["tar", "-xC", folder], input=done.stdout, check=True)
            compileall.compile_dir(folder / "warmcontainer", quiet=1)
            (folder / "complete").touch()
    return folder


def program_of(commit):
    """The words that start that release on this Python. The checkout outlasts some Pythons."""
    folder = code_of(commit)
    text = _SCRIPT.format(python=sys.executable, folder=str(folder))
    script = folder / f"bin-{hashlib.sha256(text.encode()).hexdigest()[:8]}/warmcontainer"
    with one_at_a_time(folder.name):
        if not script.exists():
            script.parent.mkdir(exist_ok=True)
            script.write_text(text)
            script.chmod(0o755)
    return [str(script)]
