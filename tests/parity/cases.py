"""Seeded run lines and histories, on which warmcontainer must do what plain Docker does.

Shell lines stand in for the libraries, and check as much of their source as the real ones do.
"""

import itertools
import random
import subprocess

from tests.support import images
from tests.support.app_images import app_image
from tests.support.images import docker
from tests.support.stand_in import wait_for

# `compile NAME FOLDER KEY RESULT` prints the cached result if there is one. A folder that it
# cannot write is no failure, since a cache may well work where Docker's default place does not.
PROGRAM = r"""
source=$(cat /src/code)
compile() {
  { cat "$2/$1-$3" || { echo "$1 $4"; mkdir -p "$2"; echo "$1 $4" > "$2/$1-$3"; }; } 2>/dev/null
}
try() { if "$@" 2>/dev/null; then echo "can $*"; else echo "cannot $*"; fi; }
try mkdir -p "$HOME/.cache/huggingface"
try rm -rf "$HOME/.cache"
for folder in /scratch /data /own cache; do ls $folder 2>/dev/null | grep unrelated; done
try mkdir cache
try chmod 755 /own
try touch /scratch/unrelated /own/unrelated
cat /data/tc/mine /workspace/tc/mine 2>/dev/null
inductor=${TORCHINDUCTOR_CACHE_DIR:-/tmp/torchinductor}
compile triton "${TRITON_CACHE_DIR:-$HOME/.triton/cache}" "$source" "$source"
compile inductor "$inductor/fxgraph" "$source" "$source"
compile autograd "$inductor/aotautograd" graph "$source $FACTOR $1"
compile numba "${NUMBA_CACHE_DIR:-/tmp/numba}" caller "$source $FACTOR"
compile extension "${TORCH_EXTENSIONS_DIR:-/tmp/extensions}" build "$source"
compile cupy "${CUPY_CACHE_DIR:-/tmp/cupy}" kernel "$source"
[ "$1" != hang ] || { echo hanging; sleep 100; }
exit ${#source}
"""
_PATHS = ("/home/app/.cache/x", "/root/.cache/x", "/workspace/tc", "/own", "/scratch", "/file/x")
_VARIABLES = ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR")
_MOUNTS = ("/data", "/workspace", "/data:ro", "/root/.cache", "/home/app/.cache", "/var/cache")
STEPS = ("repeat", "rebuild", "retag", "edit", "bake", "prune", "kill", "reline")


class Case:
    def __init__(self, seed, folder, wc, new_tag):
        self._draw, self._folder = random.Random(seed), folder
        self._wc, self._new_tag, self._builds = wc, new_tag, []
        self._numbers = itertools.count(1)
        self._changes = [*self._some(0.4, "USER app"), *self._some(0.3, "WORKDIR /own")]
        self._changes += [f"ENV {setting}" for setting in self._settings(0.3)]
        self._reline()
        self._edit()
        self._image = self._plain = self._build(new_tag())
        self.history = self._draw.choices(STEPS, k=self._draw.choice((1, 1, 2)))

    def __str__(self):
        return f"{self._changes} {self._flags} {self.history}"

    def play(self):
        try:
            self._compare()
            for step in self.history:
                getattr(self, f"_{step}")()
                self._compare()
        finally:
            docker("rmi", "-f", *reversed(self._builds), check=False)

    def _some(self, chance, *words):
        return list(words) if self._draw.random() < chance else []

    def _settings(self, chance):
        chosen = [name for name in _VARIABLES if self._draw.random() < chance]
        return [f"{name}={self._draw.choice((*_PATHS, 'cache'))}" for name in chosen]

    def _source(self):
        return "v" * next(self._numbers)

    def _build(self, tag):
        files = {"program": PROGRAM, "src/code": self._source()}
        self._builds.append(app_image(self._folder, tag, *self._changes, files=files))
        return tag

    def _child(self, parent, source):
        container = docker("create", parent, "true")
        images.write_files(self._folder, {"new": source})
        docker("cp", self._folder / "new", f"{container}:/src/code")
        docker("commit", container, tag := self._new_tag())
        docker("rm", container)
        return tag

    def _words(self, image, argument):
        """Each start gets the same files of the user's, so that starts do not affect each other."""
        host = self._folder / f"host-{next(self._numbers)}"
        images.write_files(host, {"tc/mine": "mine\n"})
        for path in (host, host / "tc"):
            path.chmod(0o777)
        code = str(self._folder / "code")
        flags = [flag.replace("HOST", str(host)).replace("CODE", code) for flag in self._flags]
        return ["run", "--rm", "--network=none", *flags, image, "sh", "/program", argument]

    def _compare(self):
        line = ["docker", *self._words(self._plain, self._argument)]
        plain = subprocess.run(line, capture_output=True, text=True)
        ours = self._wc(*self._words(self._image, self._argument), status=None)
        assert "triton" in plain.stdout, plain.stderr
        only_ours = set(ours.stdout.splitlines()) - set(plain.stdout.splitlines())
        assert ours.stdout == plain.stdout, f"{only_ours}\n{self}\n{ours.stderr}"
        assert ours.returncode == plain.returncode

    def _repeat(self):
        pass

    def _reline(self):
        some, choice = self._some, self._draw.choice
        self._argument, self._flags = (
            choice("ab"),
            [
                *some(0.4, "--user", choice(("0", "1000", "77", "app"))),
                *some(0.2, "--env", f"HOME={choice(('/own', '/tmp', '/data'))}"),
                *some(0.15, "--read-only", *some(0.5, "--tmpfs=/tmp")),
                *some(0.2, "--workdir", choice(("/own", "/tmp", "/data"))),
                *some(0.3, "--env", f"FACTOR={choice('23')}"),
                *some(0.3, "--volume", "CODE:/src"),
                *some(0.3, "--volume", f"HOST:{choice(_MOUNTS)}"),
                *some(0.2, "--entrypoint=env"),
                *(f"--env={setting}" for setting in self._settings(0.12)),
            ],
        )

    def _rebuild(self):
        self._plain = self._build(self._image)

    def _retag(self):
        repository = self._image.rpartition(":")[0]
        self._image = self._plain = self._build(self._new_tag(next(self._numbers), repository))

    def _edit(self):
        images.write_files(self._folder, {"code/code": self._source()})

    def _bake(self):
        """Then change the source in a child. Docker's answer is that of the unbaked child."""
        words = ("--from-store", "--same-hardware", self._image, "--tag", baked := self._new_tag())
        if self._wc("bake", *words, status=None).returncode == 0:
            source = self._source()
            self._image, self._plain = self._child(baked, source), self._child(self._plain, source)

    def _prune(self):
        self._wc("cache", "prune", "--max-size=0")

    def _kill(self):
        run, *words = self._words(self._image, "hang")
        container = self._wc(run, "--detach", *words).stdout.strip()
        wait_for(lambda: "hanging" in docker("logs", container))
        docker("kill", container)
