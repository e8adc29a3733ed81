"""Seeded Compose projects and commands, which must end alike with and without warmcontainer."""

import json
import os
import random
import subprocess

from tests.support import images
from tests.support.images import docker
from warmcontainer.planner import kinds

OURS = {name for kind in kinds.KINDS for name in (kind.variable, *kind.settings, *kind.subfolders)}
NOT_COMPARED = ("USER", "HOSTNAME")  # Podman lists the second.
SERVICES = ("a", "b", "c")
EDITS = ("variable", "env_file", "source", "service", "typo", "mend", "enable", "lose_store")
CONTEXTS = ("none", "none", "variable", "flag", "host flag", "config")


class Case:
    def __init__(self, seed, folder, program, base, has_contexts=True):
        self._draw, self._folder, self._base = random.Random(seed), folder, base
        self._programs = {"plain": ["docker"], "ours": program}
        self._names = {side: f"wc{os.urandom(4).hex()}{side}" for side in self._programs}
        self._ids = {side: [] for side in self._programs}
        self._edits, self._store, self.history = 0, 0, []
        self._layout = self._draw.choice(("default", "override", "flags", "env", "include"))
        self._services = {name: self._service(name) for name in SERVICES}
        self._is_broken = False
        self._is_linked = self._happens(0.4)
        self._context = self._draw.choice(CONTEXTS if has_contexts else CONTEXTS[:1])
        for edit in ("variable", "env_file", "source"):
            self._edit(edit)
        self._write_project()

    def __str__(self):
        drawn = (self._layout, self._is_linked, self._context)
        return f"{drawn} {self.history}\n{json.dumps(self._services)}"

    def play(self):
        try:
            self._prepare()
            self._compare(["up", "-d"])
            for _ in range(4):
                if self._happens(0.7):
                    self._edit(self._draw.choice(EDITS))
                self._compare(self._command())
        finally:
            for name in self._names.values():
                label = f"--filter=label=com.docker.compose.project={name}"
                docker("rm", "-fv", *docker("ps", "-aq", label).split(), check=False)
                volumes = docker("volume", "ls", "-q", label).split()
                docker("volume", "rm", *volumes, check=False)
                docker("rmi", f"{name}-shared", f"{name}-a", check=False)

    def _prepare(self):
        """Make the link and the context through which each side reaches the project."""
        self._env, self._options = dict(os.environ), []
        for name in self._names.values():
            (self._folder.parent / name).symlink_to(self._folder)
        if self._context == "none":
            return
        url = self._env.pop("DOCKER_HOST")
        docker("context", "create", "drawn", f"--docker=host={url}")
        if self._context == "variable":
            self._env["DOCKER_CONTEXT"] = "drawn"
        elif self._context == "config":
            docker("context", "use", "drawn")
        else:
            self._options = ["--context", "drawn"] if self._context == "flag" else ["-H", url]

    def _start(self, side, program, words):
        name = self._names[side]
        folder = self._folder.parent / name if self._is_linked else self._folder
        env = self._env | {"DOCKER_BUILDKIT": "0", "PWD": str(folder)}
        env["WARMCONTAINER_HOME"] = f"{self._folder}/store-{self._store}"
        if self._layout == "env" or not self._is_linked:  # Otherwise the link names the project.
            env["COMPOSE_PROJECT_NAME"] = name
        files = ["-f", "compose.yaml", "-fcompose.override.yaml"] if self._layout == "flags" else []
        return subprocess.Popen(
            [*program, *self._options, "compose", *files, *words],
            env=env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _happens(self, chance):
        return self._draw.random() < chance

    def _some(self, chance, **values):
        return values if self._happens(chance) else {}

    def _service(self, name):
        some, choice = self._some, self._draw.choice
        service = {
            "image": self._base,
            "command": ["sleep", "300"],
            "network_mode": "none",
            "stop_grace_period": "0s",
            **some(0.75, devices=["/dev/null:/dev/nvidia0"]),
            **some(0.5, environment={"VALUE": "${VALUE:-unset}", "PRICE": "$$5"}),
            **some(0.2, labels={"engine": "${DOCKER_HOST:-none} ${DOCKER_CONTEXT:-none}"}),
            **some(0.3, env_file="${ROOT}/app.env"),
            **some(0.3, volumes=[choice(("data:/data", "${ROOT}/src:/src:ro"))]),
            **some(0.2, user="1000"),
            **some(0.2, secrets=["token"]),
            **some(0.2, configs=[{"source": "code", "target": "/code.py"}]),
            **some(0.2, extends={"file": "${ROOT}/common.yaml", "service": "common"}),
            **some(0.15, deploy={"replicas": 2}),
        }
        if name == "a" and self._happens(0.5):
            del service["image"]
            # The two sides must not share a build cache, in which either could find the other's.
            build = {"context": "${ROOT}/src", "dockerfile": "${COMPOSE_PROJECT_NAME}"}
            service |= {"build": build, **some(0.6, image="${COMPOSE_PROJECT_NAME}-shared")}
            self._shared = service.get("image")
        elif name == "a":
            self._shared = None
        elif name == "b" and self._shared:
            service |= {"image": self._shared, "pull_policy": "never", "depends_on": ["a"]}
        elif name == "c":
            service |= some(0.4, profiles=["extra"]) | some(0.4, depends_on=["b"])
        return service

    def _write_project(self):
        top = {
            "volumes": {"data": {"name": "${COMPOSE_PROJECT_NAME}-${DATA:-dev}"}},
            "secrets": {"token": {"file": "${ROOT}/token"}},
            "configs": {"code": {"file": "${ROOT}/src/version"}},
        }
        whole = top | {"services": self._services}
        first, *others = self._services.items()
        files = {
            "default": {"compose.yaml": whole},
            "env": {"deploy/compose.yaml": whole},
            "include": {"compose.yaml": {"include": ["part.yaml"]}, "part.yaml": whole},
        }.get(self._layout) or {
            "compose.yaml": top | {"services": dict([first])},
            "compose.override.yaml": {"services": dict(others)},
        }
        files["common.yaml"] = {"services": {"common": {"tmpfs": ["/scratch"], "labels": ["x=y"]}}}
        images.write_files(self._folder, {name: json.dumps(doc) for name, doc in files.items()})
        images.write_files(self._folder, {"token": "hunter2-Zx81"})

    def _edit(self, edit):
        self.history.append(edit)
        self._edits += 1
        number, files = self._edits, {}
        if edit == "variable":
            named = "COMPOSE_FILE=deploy/compose.yaml\n" if self._layout == "env" else ""
            root = ".." if self._layout == "env" else "."
            files[".env"] = f"{named}ROOT={root}\nDATA=prod\nVALUE={number}\n"
        elif edit == "env_file":
            files["app.env"] = f"FROM_FILE={number}\n"
        elif edit == "source":
            files["src/version"] = str(number)
            for name in self._names.values():
                files[f"src/{name}"] = (
                    f"FROM {self._base}\nLABEL for={name}\nENV VERSION={number}\n"
                )
        elif edit == "service":
            key = self._draw.choice(("hostname", "no_such_key"))
            for service in self._services.values():
                service.pop("no_such_key", None)
            self._services[self._draw.choice(SERVICES)][key] = f"v{number}"
            self._write_project()
        elif edit == "lose_store":
            self._store += 1
        else:
            text = {"typo": "jbos: 2", "mend": "", "enable": "disable: [jax]"}[edit]
            files["warmcontainer.yaml"] = text
            self._is_broken |= edit == "typo"
        images.write_files(self._folder, files)

    def _command(self):
        one = self._draw.choice(SERVICES)
        return self._draw.choice(
            (
                *(["up", "-d"], ["up", "-d"], ["up", "-d", "--build"], ["up", one, "-d"]),
                *(["--profile", "extra", "up", "-d", "--build"], ["up", "-d", "--no-deps", one]),
                *(["up", "-d", "--force-recreate", one], ["up", "-d", "--scale", f"{one}=2"]),
                *(["run", "--rm", one, "sh", "-c", "exit 7"], ["create"], ["scale", f"{one}=2"]),
                *(["restart"], ["stop", one], ["start"], ["down"]),
            )
        )

    def _compare(self, words):
        """Our side is given some of its commands by plain Compose."""
        by_plain = self._happens(0.3)
        self.history.append(" ".join(["plain" if by_plain else "ours", *words]))
        running = {
            side: self._start(side, ["docker"] if by_plain else program, words)
            for side, program in self._programs.items()
        }
        said = {side: process.communicate()[0] for side, process in running.items()}
        context = f"{self}\n{said['plain']}\n{said['ours']}"
        assert "Traceback" not in said["ours"], context
        assert running["ours"].returncode == running["plain"].returncode, context
        assert len(self.history) > 4 or running["plain"].returncode == 0, context
        adds_caches = not by_plain and not self._is_broken
        assert self._state("ours", adds_caches) == self._state("plain", False), context

    def _state(self, side, adds_caches):
        """Each container without what we add, and whether it is the one of the last step."""
        project = self._names[side]
        ids = docker("ps", "-aq", f"--filter=label=com.docker.compose.project={project}").split()
        before, self._ids[side], state = self._ids[side], ids, []
        for details in json.loads(docker("inspect", *ids)) if ids else ():
            env = dict(line.partition("=")[::2] for line in details["Config"]["Env"])
            labels, is_new = details["Config"]["Labels"], details["Id"][:12] not in before
            service = labels["com.docker.compose.service"]
            if adds_caches and is_new:
                assert ("TRITON_CACHE_DIR" in env) == ("devices" in self._services[service]), self
            # When it scales down, Compose may drop any replica, so their numbers are left out.
            row = {
                "service": service,
                "is new": is_new,
                "engine": labels.get("engine"),
                "running": details["State"]["Running"],
                "env": {
                    key: value for key, value in env.items() if key not in {*OURS, *NOT_COMPARED}
                },
                "mounts": sorted(
                    (m["Destination"], m["Source"].replace(project, ""), m["RW"])
                    for m in details["Mounts"]
                    if not m["Destination"].startswith(kinds.ROOT)
                ),
                "tmpfs": [
                    p for p in details["HostConfig"].get("Tmpfs") or () if kinds.ROOT not in p
                ],
            }
            state.append(json.dumps(row, sort_keys=True))
        return sorted(state)
