"""Run CRIU in a container's namespaces, with nothing loaded from that container's image."""

import contextlib
import glob
import os
import re
import resource
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from warmcontainer.helper import linux, proc
from warmcontainer.helper.container import Container, in_a_child
from warmcontainer.helper.protocol import SNAPSHOT, Failure, Obstacle

_PROGRAM = "/usr/sbin/criu"
_WORK = "/run"
_FLAGS = (
    *("--no-default-config", "--leave-stopped", "--file-locks", "--ext-unix-sk", "--link-remap"),
    *("--tcp-established", "--network-lock=skip", "--manage-cgroups=ignore", "--log-file=log"),
)
# It reports these in any container, and goes on.
_HARMLESS = re.compile("tun: |rlimit: Can't setup RLIMIT_NOFILE for self")
# By the file of its source in which CRIU gives up.
_SUBJECTS = {
    r"sk-unix": "a Unix socket",
    r"sk-|sockets|soccr": "a network socket",
    r"fsnotify|irmap": "a watch on a file",
    r"files-reg|file-lock": "an open or mapped file",
    r"files|pipes|fifo|event|timerfd|tty": "a descriptor",
    r"mem\.c|shmem|page|proc_parse": "a memory mapping",
    r"namespaces|mount": "a namespace",
    r"pstree|seize": "the tree of processes",
    r"seccomp|lsm|apparmor": "a security filter",
}


class Criu:
    """CRIU, which learns the kernel's features while the container starts.

    In the container it would need a writable /tmp for that, and would find no AppArmor.
    """

    def __init__(self) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        # A privileged pod keeps runc's profile, which has a name but confines nothing.
        if proc.security_label(os.getpid()).endswith(" (unconfined)"):
            Path("/proc/self/attr/current").write_text("changeprofile unconfined")
        if has_apparmor():
            linux.mount_memory("/sys/kernel/security")
            os.mkdir("/sys/kernel/security/apparmor")
        # Any command leaves the features in /run/criu.kdat.
        command = [_PROGRAM, "cpuinfo", "dump", "--no-default-config", "-D", _WORK, "-o", "log"]
        self._probe = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, env={})

    def await_probe(self) -> None:
        self._probe.wait()

    def make_own_folder(self) -> None:
        """Give this process's runs a working folder apart from those of other processes."""
        kept = {path: path.read_bytes() for path in Path(_WORK).iterdir() if path.is_file()}
        linux.mount_memory(_WORK)
        for path, data in kept.items():
            path.write_bytes(data)

    def dump(self, container: Container, pid: int, streams: Sequence[str]) -> None:
        """Save the tree below the process that has this PID in the container."""
        terminals = {f"--external={name}" for name in streams if name.startswith("tty[")}
        self._run(container, ["dump", f"--tree={pid}", "--ghost-limit=2000M", *terminals], "saved")

    def restore(self, container: Container, given: Mapping[str, int]) -> None:
        """Bring the processes back, with these descriptors for the files of those names."""
        words = [f"--inherit-fd=fd[{fd}]:{name}" for name, fd in given.items()]
        self._run(container, ["restore", "--restore-detached", *words], "restored", given.values())

    def _run(
        self, container: Container, words: Sequence[str], verb: str, fds: Collection[int] = ()
    ) -> None:
        """Run `criu WORDS`, which inherits `fds`. It leaves the program's processes stopped."""
        if self._probe.wait() or not os.path.exists(f"{_WORK}/criu.kdat"):
            said = " / ".join(text for _, text in _errors())
            cure = "use a host whose kernel and engine allow checkpoints"
            raise Failure([Obstacle(f"CRIU does not work on this host (it says: {said})", cure)])
        if in_a_child(lambda: _run_in(container, words, fds)):
            raise Failure([_explained(verb)])


def has_apparmor() -> bool:
    return proc.security_label(os.getpid()) == "unconfined"


def version() -> str:
    """Return CRIU's version. Fail on one that cannot dump a TCP socket on today's kernels."""
    said = subprocess.run([_PROGRAM, "--version"], capture_output=True, text=True).stdout
    found = "".join(re.findall(r"\d[\d.]*", said)[:1])
    if tuple(map(int, re.findall(r"\d+", found))) < (4, 2):
        problem = f"the helper image has CRIU {found}, and 4.2 or later is needed"
        raise Failure([Obstacle(problem, "name another in the `snapshot_image` setting")])
    return found


def _run_in(container: Container, words: Sequence[str], fds: Collection[int]) -> int:
    """Enter the container for good, run CRIU there, and return how it ended."""
    # It reaches our files through descriptors, since its root is the container's.
    root, folder, work = (os.open(path, os.O_PATH) for path in ("/", SNAPSHOT, _WORK))
    loader, libraries = _loader()
    # It is to read the features from its working folder, and not from the container's /run.
    changed = patched(Path(_PROGRAM).read_bytes(), rb"/run/criu\.kdat\0", b"././/criu.kdat\0")
    program = linux.in_memory("criu", changed)
    os.makedirs(f"{_WORK}/nothing", exist_ok=True)
    nowhere = f"{_path(work)}/nothing"
    command = ["criu", "--inhibit-cache", "--library-path", _path(root) + libraries, _path(program)]
    command += [*words, *_FLAGS, "-D", _path(folder), "-W", _path(work), "--libdir", nowhere]
    _join_cgroups(container)
    linux.enter(container.pidfd, *linux.NAMESPACES)
    # Only a new child is in the PID namespace.
    if (child := os.fork()) == 0:
        try:
            linux.end_with_parent()
            os.dup2(2, 1)
            for fd in (root, folder, work, program, *fds):
                os.set_inheritable(fd, True)
            os.execve(loader, command, {"PATH": nowhere, "GNUTLS_NO_IMPLICIT_INIT": "1"})
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def _join_cgroups(container: Container) -> None:
    """Join the container's cgroups, so that its limits hold."""
    for line in container.cgroups.splitlines():
        _, controllers, path = line.split(":", 2)
        for name in [controllers.removeprefix("name=")] if controllers else ["", "unified"]:
            members = Path(f"/sys/fs/cgroup/{name}{path}/cgroup.procs")
            if members.exists():
                members.write_text("0")


def _loader() -> tuple[int, str]:
    """Return a copy of our dynamic loader that reads no file of the container's, and its folder.

    No option turns off /etc/ld.so.preload or the default folders, so their names are changed.
    """
    (path,) = glob.glob(f"/usr/lib/{os.uname().machine}-linux-gnu/ld-linux-*.so.*")
    data = patched(Path(path).read_bytes(), rb"/etc/ld\.so\.preload\0", bytes(19))
    data = patched(data, rb"/(lib|usr)(?=/(lib/)?(\w+-linux-gnu/)?\0)", b"/sys")
    return linux.in_memory("criu", data), os.path.dirname(path)


def patched(program: bytes, pattern: bytes, text: bytes) -> bytes:
    """Return a program with a text in it replaced. Fail unless that has worked."""
    changed, count = re.subn(pattern, lambda _: text, program)
    if not count or len(changed) != len(program):
        problem = f"the helper image's CRIU or C library lacks the text {pattern!r}"
        raise Failure([Obstacle(problem, "leave the `snapshot_image` setting out")])
    return changed


def _path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def _explained(verb: str) -> Obstacle:
    """Say what CRIU has failed on, with its own words as the detail."""
    if not (errors := _errors()):
        return Obstacle("CRIU was killed", "give the container more memory, and try again")
    said = " / ".join(text for _, text in errors[:3])
    if "No space left" in said:
        return Obstacle("the store's disk is full", "free some space")
    subjects = (name for files, name in _SUBJECTS.items() if re.search(files, errors[0][0]))
    problem = f"{next(subjects, 'a part')} of the program could not be {verb} (CRIU says: {said})"
    return Obstacle(problem, "have the program do without that, or start it from the caches")


def _errors() -> list[tuple[str, str]]:
    """Return the place in CRIU's source and the text of each error in its log."""
    with contextlib.suppress(OSError):
        log = Path(f"{_WORK}/log").read_text(errors="replace")
        errors = re.findall(r"Error \((.*?)\): (.*)", log)
        return [(place, text) for place, text in errors if not _HARMLESS.match(text)]
    return []
