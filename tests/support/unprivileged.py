"""Run warmcontainer as a user who may use the engine and has no other power."""

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.images import REPO
from tests.support.proxy import engine_proxy

UID = 4321


@contextmanager
def unprivileged_user(program):
    """Yields the words that start warmcontainer as that user, and the user's store."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        store = Path(home, "cache", "store")
        env = [
            "env",
            f"HOME={home}",
            f"WARMCONTAINER_HOME={store}",
            f"XDG_CONFIG_HOME={home}/config",
        ]
        if os.geteuid() != 0:
            yield [*env, *program], store
            subprocess.run([*env, *program, "cache", "prune", "--max-size=0"], check=True)
            return
        os.chown(home, UID, UID)
        with engine_proxy(f"{home}/engine") as url:
            os.chown(f"{home}/engine", UID, UID)
            env += [f"DOCKER_HOST={url}", f"CONTAINER_HOST={url}", f"DOCKER_CONFIG={home}/docker"]
            become = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
            script = f'set -e; {_lend_the_code(home)}; cd {home}; exec "$@"'
            yield ["unshare", "--mount", "sh", "-c", script, "sh", *become, *env, *program], store


def _lend_the_code(home):
    """Python or the checkout may lie in root's private home. Show them, in one namespace only."""
    steps, covered = [":"], set()
    for number, path in enumerate({Path(sys.base_prefix), Path(sys.prefix), REPO}):
        shut = next(
            (p for p in reversed([path, *path.parents]) if not p.stat().st_mode & 0o001), None
        )
        if shut:
            kept, target = f"{home}/lent-{number}", shlex.quote(str(path))
            steps.insert(0, f"mkdir -p {kept}; mount --bind {target} {kept}")
            if shut not in covered:
                steps.append(f"mount -t tmpfs -o mode=755 none {shlex.quote(str(shut))}")
            steps.append(f"mkdir -p {target}; mount --bind {kept} {target}")
            covered.add(shut)
    return "; ".join(steps)


class AsAnUnprivilegedUser:
    """In a test class derived from this, `wc` runs as that user. `user[1]` is their store."""

    @pytest.fixture
    def user(self, own_program):
        with unprivileged_user(own_program) as found:
            yield found

    @pytest.fixture
    def program(self, user):
        return user[0]
