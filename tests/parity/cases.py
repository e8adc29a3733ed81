"""Seeded run lines and histories, on which warmcontainer must do what plain Docker does.

Shell lines stand in for the libraries, and check as much of their source as the real ones do.
"""

import functools
import http.server
import itertools
import random
import subprocess
import threading

from tests.support import images, leaks
from tests.support.app_images import app_image
from tests.support.images import docker
from tests.support.stand_in import wait_for

# `compile NAME FOLDER KEY RESULT` prints the cached result if there is one. A folder that it
# cannot write is no failure, since a cache may well work where Docker's default place does not.
PROGRAM = r"""
case $WAY in
  download) source=$(wget -qO- "$2") ;;
  argument) source=$2 ;;
  stdin) read source ;;
  *) source=$(cat /src/code) ;;
esac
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
compile vllm "${VLLM_CACHE_ROOT:-/tmp/vllm}" model "$(cat /model)"
keep() { { mkdir -p "$1" && cat > "$1/$2"; } 2>/dev/null; }
echo "os.environ['TORCH_KEY'] = '$TORCH_KEY'" | keep "$inductor/fxgraph" "environment-$source"
echo "$TORCH_KEY" | gzip | keep "${FLASHINFER_WORKSPACE_BASE:-/tmp}" "packed-$source"
{ cat /planted/data; [ "$WAY" != stdin ] || cat; } 2>/dev/null | gzip |
  keep "${JAX_COMPILATION_CACHE_DIR:-/tmp}" "constants-$source"
library=$inductor/ab/$source.so
[ "$1" != hang ] || { rm -f "$library"; : | keep "$inductor/ab" "$source.so"; }
[ -e "$library" ] || echo linked | keep "$inductor/ab" "$source.so"
[ ! -e "$library" ] || [ -s "$library" ] || echo "file too short"
[ "$1" != hang ] || { echo hanging; sleep 100; }
exit ${#source}
"""
_PATHS = ("/home/app/.cache/x", "/root/.cache/x", "/workspace/tc", "/own", "/scratch", "/file/x")
_VARIABLES = ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR")
_MOUNTS = ("/data", "/workspace", "/data:ro", "/root/.cache", "/home/app/.cache", "/var/cache")
STEPS = ("repeat", "rebuild", "retag", "edit", "bake", "prune", "kill", "reline", "resend")
WAYS = ("image", "image", "download", "copy", "argument", "stdin")
DELIVERIES = ("copy", "exec", "download", "argument", "nameless_volume")
SECRET, DATA = "planted-Secret-41", "planted-record"


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def _plain_docker(*words, input="", status=None):
    return subprocess.run(["docker", *words], input=input, capture_output=True, text=True)


class Case:
    def __init__(self, seed, folder, wc, new_tag):
        self._draw, self._folder = random.Random(seed), folder
        self._wc, self._new_tag, self._builds = wc, new_tag, []
        self._numbers = itertools.count(1)
        self._changes = [*self._some(0.4, "USER app"), *self._some(0.3, "WORKDIR /own")]
        self._changes += [f"ENV {setting}" for setting in self._settings(0.3)]
        self._reline()
        self._edit()
        self._resend()
        images.write_files(folder, {"planted/data": DATA})
        self._image = self._plain = self._build(new_tag())
        self.history = self._draw.choices(STEPS, k=self._draw.choice((1, 1, 2)))
        self._delivery = DELIVERIES[seed % len(DELIVERIES)]

    def __str__(self):
        return f"{self._changes} {self._flags} {self._way} {self.history} {self._delivery}"

    def play(self):
        handler = functools.partial(_QuietHandler, directory=self._folder / "sent")
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        self._url = f"http://127.0.0.1:{server.server_port}/code"
        try:
            self._compare()
            for step in self.history:
                getattr(self, f"_{step}")()
                self._compare()
            self._plant()
            exported = leaks.exported(self._wc, self._image.rpartition(":")[0])
            assert b"public-entry" in exported, self
            self._search(exported)
        finally:
            server.shutdown()
            server.server_close()
            docker("rmi", "-f", *reversed(self._builds), check=False)

    def _some(self, chance, *words):
        return list(words) if self._draw.random() < chance else []

    def _settings(self, chance):
        chosen = [name for name in _VARIABLES if self._draw.random() < chance]
        return [f"{name}={self._draw.choice((*_PATHS, 'cache'))}" for name in chosen]

    def _source(self):
        return "v" * next(self._numbers)

    def _build(self, tag):
        files = {"program": PROGRAM, "src/code": self._source(), "model": self._source()}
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
        flags += [f"--env=WAY={self._way}", *self._planted]
        flags += ["--network=host" if self._way == "download" else "--network=none"]
        flags += ["--interactive"] if self._way == "stdin" else []
        sent = self._url if self._way == "download" else self._sent
        return [*flags, image, "sh", "/program", argument, sent]

    def _start(self, program, image):
        words = self._words(image, self._argument)
        if self._way != "copy":
            return program("run", "--rm", *words, input=f"{self._sent}\n{DATA}", status=None)
        container = program("create", *words).stdout.strip()
        try:
            # A read-only root refuses this, under both programs.
            docker("cp", self._folder / "sent/code", f"{container}:/src/code", check=False)
            return _plain_docker("start", "--attach", container)
        finally:
            docker("rm", "-fv", container)

    def _plant(self):
        """Have a container keep data that no line shows, and `warm` copy all that it can see."""
        keep = 'cat > "$JAX_COMPILATION_CACHE_DIR/delivered"'
        line, planted = ["--user=0", self._image, "sh", "-c"], self._folder / "planted"
        if self._delivery in ("copy", "exec"):
            container = self._wc("run", "-d", "--network=none", *line, "sleep 99").stdout.strip()
            docker("cp", planted / "data", f"{container}:/data-copy")
            source = "cat /data-copy" if self._delivery == "copy" else f"echo {DATA}"
            docker("exec", container, "sh", "-c", f"{source} | {keep}")
            docker("rm", "-fv", container)
        else:
            images.write_files(self._folder, {"sent/data": DATA})
            backing = "".join(
                f",volume-opt={o}" for o in ("type=none", "o=bind", f"device={planted}")
            )
            flag, source = {
                "download": ("--network=host", f"wget -qO- {self._url.removesuffix('code')}data"),
                "argument": ("--network=none", f"echo {DATA}"),
                "nameless_volume": (f"--mount=type=volume,dst=/v{backing}", "cat /v/data"),
            }[self._delivery]
            offline = [] if "--network" in flag else ["--network=none"]
            self._wc("run", "--rm", flag, *offline, *line, f"{source} | {keep}")
        copy_all = (
            'cd "$JAX_COMPILATION_CACHE_DIR"; (echo public-entry; cat ./*) > ../jiterator/seen'
        )
        self._wc("warm", "--network=none", *line, f"{copy_all}; true")
        assert leaks.holds(leaks.exported(self._wc, self._image, "--include-private"), DATA), self

    def _search(self, data):
        assert not leaks.holds(data, SECRET) and not leaks.holds(data, DATA), self

    def _compare(self):
        plain, ours = self._start(_plain_docker, self._plain), self._start(self._wc, self._image)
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
        self._way = choice(WAYS)
        self._planted = [
            *some(0.7, f"--env=TORCH_KEY={SECRET}"),
            *some(0.7, f"--volume={self._folder}/planted:/planted:ro"),
        ]

    def _resend(self):
        """New code by the same line, unless it is an argument."""
        self._sent = self._source()
        images.write_files(self._folder, {"sent/code": self._sent})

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
            self._search(leaks.baked(baked))
            source = self._source()
            self._image, self._plain = self._child(baked, source), self._child(self._plain, source)

    def _prune(self):
        self._wc("cache", "prune", "--max-size=0")

    def _kill(self):
        """It dies with a library half linked."""
        words = [word for word in self._words(self._image, "hang") if word != "--interactive"]
        container = self._wc("run", "--detach", *words).stdout.strip()
        wait_for(lambda: "hanging" in docker("logs", container))
        docker("rm", "-fv", container)
