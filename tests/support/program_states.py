"""Kinds of state that a program can hold at its snapshot, and flags that its container can have.

A job sets some kinds up, passes its point, and prints what it then sees of each. The right result
is what it prints under plain Docker.
"""

import json
import subprocess
from typing import NamedTuple

from tests.support.snapshots import DELAY_S


class Kind(NamedTuple):
    setup: str
    sees: str
    """An expression. Its value, or its error, is printed."""
    refusal: str = ""
    """What a refusal must say. Without it, the kind must be restored."""
    flags: tuple = ()


_IMPORTS = """
import ctypes, fcntl, hashlib, json, mmap, os, resource, select, signal, socket, stat, struct
import subprocess, sys, threading, time
from pathlib import Path
libc = ctypes.CDLL(None, use_errno=True)
def status(*names, of="self"):
    rows = Path(f"/proc/{of}/status").read_text().splitlines()
    return [row for row in rows if row.startswith(names)]
def label():
    try:
        return Path("/proc/self/attr/current").read_text()
    except OSError:
        return None
def attributes(path):
    found = os.lstat(path)
    return [found.st_mode, found.st_uid, found.st_gid, found.st_nlink, found.st_size]
def in_thread(work):
    thread = threading.Thread(target=lambda: (work(), done.set(), time.sleep(1e6)), daemon=True)
    done = threading.Event()
    thread.start()
    assert done.wait(30)
    return thread.native_id
def echo(near, far):
    near.send(b"ping")
    return far.recv(99)
"""
_RUN = """
spaces, seen = {name: dict(globals()) for name in KINDS}, {}
for name, (setup, _) in KINDS.items():
    try:
        exec(setup, spaces[name])
    except (OSError, ValueError) as error:
        seen[name] = f"no set-up: {type(error).__name__}"
print("afresh", file=sys.stderr, flush=True)
time.sleep(DELAY_S)
subprocess.call(os.environ.get("WARMCONTAINER_POINT", "true"))
for name, (_, sees) in KINDS.items():
    try:
        seen.setdefault(name, repr(eval(sees, spaces[name])))
    except OSError as error:
        seen.setdefault(name, repr(error))
print(json.dumps(seen), flush=True)
os._exit(7)
"""
_TCP_PAIR = """
server = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(server.getsockname())
far = server.accept()[0]
"""
SANDBOX = Kind(
    "",
    """[status("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp", "Umask", "SigIgn",
    "Cpus_allowed_list"), Path("/proc/self/limits").read_text(), os.getcwd(), os.nice(0),
    Path("/proc/self/oom_score_adj").read_text(), os.environ.get("GIVEN"),
    "WARMCONTAINER_INIT" in os.environ, label(),
    os.statvfs("/dev/shm").f_blocks]""",
)
RESTORED = {
    "new file": Kind(
        "Path('/tmp/new').write_text('a'); os.utime('/tmp/new', ns=(1, 123456789))",
        "Path('/tmp/new').read_text(), os.stat('/tmp/new').st_mtime_ns",
    ),
    "file of the image, edited in secret": Kind(
        "was = os.stat('/data/edited'); Path('/data/edited').write_text('new')\n"
        "os.utime('/data/edited', ns=(was.st_atime_ns, was.st_mtime_ns))",
        "Path('/data/edited').read_text()",
    ),
    "removed tree": Kind(
        "import shutil; shutil.rmtree('/data/tree')", "os.path.exists('/data/tree')"
    ),
    "folder in place of a file": Kind(
        "os.unlink('/data/swapped'); os.makedirs('/data/swapped/in')", "os.listdir('/data/swapped')"
    ),
    "name that is not UTF-8": Kind(r"open(b'/tmp/\xff\n', 'w')", r"attributes(b'/tmp/\xff\n')"),
    "links": Kind(
        "Path('/tmp/one').touch(); os.link('/tmp/one', '/tmp/two'); os.symlink('one', '/tmp/sym')",
        "os.path.samefile('/tmp/one', '/tmp/two'), os.readlink('/tmp/sym')",
    ),
    "owner and mode": Kind(
        "Path('/tmp/own').touch(); os.chown('/tmp/own', 7, 8); os.chmod('/tmp/own', 0o6751)",
        "attributes('/tmp/own')",
    ),
    "extended attribute": Kind(
        "os.setxattr('/data/marked', 'user.a', b'1')", "os.getxattr('/data/marked', 'user.a')"
    ),
    "sparse file": Kind(
        "file = open('/dev/shm/sparse', 'w+b'); file.truncate(4 << 30)\n"
        "arena = mmap.mmap(file.fileno(), 0); arena[1 << 30] = 7",
        "arena[1 << 30], os.stat('/dev/shm/sparse').st_blocks < 9999",
    ),
    "link in /dev": Kind("os.symlink('/tmp', '/dev/link')", "os.readlink('/dev/link')"),
    "named pipe": Kind(
        "os.mkfifo('/dev/shm/fifo'); fd = os.open('/dev/shm/fifo', os.O_RDWR); os.write(fd, b'a')",
        "os.read(fd, 9)",
    ),
    "dead socket file": Kind(
        "with socket.socket(socket.AF_UNIX) as s: s.bind('/tmp/dead')", "attributes('/tmp/dead')"
    ),
    "hosts file": Kind(
        "print('127.0.0.9 db.local', file=open('/etc/hosts', 'a'), flush=True)",
        "'db.local' in Path('/etc/hosts').read_text()",
    ),
    "resolver file": Kind(
        "Path('/etc/resolv.conf').write_text('nameserver 127.0.0.53')",
        "Path('/etc/resolv.conf').read_text()",
    ),
    "open file": Kind(
        "file = open('/dev/shm/open', 'w+b', 0); file.write(b'abcdef'); file.seek(2)", "file.read()"
    ),
    "deleted open file": Kind(
        "file = open('/dev/shm/gone', 'w+b', 0); file.write(b'abc'); os.unlink(file.name)",
        "os.pread(file.fileno(), 9, 0), os.path.exists(file.name)",
    ),
    "memfd": Kind("fd = libc.memfd_create(b'm', 0); os.write(fd, b'abc')", "os.pread(fd, 9, 0)"),
    "file locks": Kind(
        "a, b = open('/dev/shm/flock', 'w'), open('/dev/shm/lockf', 'w')\n"
        "fcntl.flock(a, fcntl.LOCK_EX); fcntl.lockf(b, fcntl.LOCK_EX, 5, 2)",
        "fcntl.flock(open('/dev/shm/flock'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
    ),
    "working folder and umask": Kind(
        "os.mkdir('/dev/shm/cwd'); os.chdir('/dev/shm/cwd'); os.umask(0o27)", "os.getcwd()"
    ),
    "many descriptors": Kind(
        "hard = resource.getrlimit(7)[1]; resource.setrlimit(7, (hard, hard))\n"
        "fd = os.dup2(os.open('/dev/null', 0), 1500)",
        "os.read(fd, 1)",
    ),
    "pipe": Kind(
        "r, w = os.pipe(); fcntl.fcntl(w, 1031, 1 << 18); os.write(w, b'abc')",
        "os.read(r, 9), fcntl.fcntl(w, 1032)",
    ),
    "stdout that does not block": Kind("os.set_blocking(1, False)", "os.get_blocking(1)"),
    "eventfd and epoll": Kind(
        "fd = libc.eventfd(5, 0); poll = select.epoll(); poll.register(fd, select.EPOLLIN)",
        "len(poll.poll(0)), os.read(fd, 8)",
    ),
    "timers": Kind(
        "signal.setitimer(signal.ITIMER_VIRTUAL, 9999, 777); fd = libc.timerfd_create(1, 0)\n"
        "libc.timerfd_settime(fd, 0, struct.pack('4q', 55, 0, 9999, 0), None)\n"
        "timer = ctypes.c_void_p(); libc.timer_create(1, None, ctypes.byref(timer))",
        "signal.getitimer(signal.ITIMER_VIRTUAL)[1], libc.timer_getoverrun(timer)",
    ),
    "signal handling": Kind(
        "got = []; signal.signal(signal.SIGUSR1, lambda n, _: got.append(n))\n"
        "signal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])\n"
        "signal.pthread_kill(threading.get_ident(), signal.SIGUSR2)",
        "signal.raise_signal(signal.SIGUSR1), got, signal.SIGUSR2 in signal.sigpending()",
    ),
    "CPU affinity": Kind(
        "thread = in_thread(lambda: os.sched_setaffinity(0, [max(os.sched_getaffinity(0))]))",
        "os.sched_getaffinity(thread)",
    ),
    "scheduling": Kind(
        "batch = lambda: os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))\n"
        "thread = in_thread(lambda: (os.nice(3), batch()))",
        "os.getpriority(os.PRIO_PROCESS, thread), os.sched_getscheduler(thread)",
    ),
    "timer slack and name": Kind(
        "libc.prctl(29, 123456); libc.prctl(15, b'renamed')", "libc.prctl(30), status('Name')"
    ),
    "lowered limit": Kind("resource.setrlimit(resource.RLIMIT_CORE, (0, 0))", "0"),
    "OOM score and core filter": Kind(
        "Path('/proc/self/oom_score_adj').write_text('900')\n"
        "Path('/proc/self/coredump_filter').write_text('0x1')",
        "Path('/proc/self/coredump_filter').read_text()",
    ),
    "no new privileges": Kind("libc.prctl(38, 1, 0, 0, 0)", "libc.prctl(39, 0, 0, 0, 0)"),
    "locked memory": Kind(
        "page = mmap.mmap(-1, 8192, mmap.MAP_PRIVATE)\n"
        "libc.mlock(ctypes.byref(ctypes.c_char.from_buffer(page)), 8192)",
        "status('VmLck')",
    ),
    "large memory": Kind("data = bytes(range(251)) * 40_000", "hashlib.md5(data).hexdigest()"),
    "child with shared memory": Kind(
        "shared = mmap.mmap(-1, 4096); r, w = os.pipe()\n"
        "if not (child := os.fork()): shared[:1] = os.read(r, 1); os._exit(3)",
        "os.write(w, b'x'), os.waitpid(child, 0)[1], shared[:1]",
    ),
    "zombie": Kind(
        "if not (child := os.fork()): os._exit(5)\n"
        "os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)",
        "os.waitpid(child, 0)[1]",
    ),
    "stopped child": Kind(
        "child = subprocess.Popen(['sleep', '999']); child.send_signal(signal.SIGSTOP)\n"
        "os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)",
        "status('State', of=child.pid)",
    ),
    "child in its own session": Kind(
        "child = subprocess.Popen(['sleep', '999'], start_new_session=True)",
        "os.getsid(child.pid) == child.pid",
    ),
    "System V semaphores": Kind(
        "libc.semget(0, 1, 0o1600); number = libc.semget(4242, 2, 0o1640)\n"
        "libc.semctl(number, 1, 16, 3)",
        "libc.semctl(number, 1, 12), libc.semget(4242, 2, 0) == number",
    ),
    "connection to itself": Kind(_TCP_PAIR + "near.send(b'early')", "far.recv(5), echo(near, far)"),
    "socket options": Kind(
        _TCP_PAIR + "options = [(6, 9, 7), (6, 18, 5000), (6, 25, 4096), (0, 1, 16), (1, 9, 1)]\n"
        "for each in options: server.setsockopt(*each); near.setsockopt(*each)",
        "[s.getsockopt(*each[:2]) for s in (server, near) for each in options]",
    ),
    "UDP socket": Kind(
        "udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(('0.0.0.0', 5353))",
        "udp.sendto(b'a', ('127.0.0.1', 5353)), udp.recv(9)",
    ),
    "Unix sockets": Kind(
        "server = socket.socket(socket.AF_UNIX); server.bind('/dev/shm/s'); server.listen()\n"
        "os.chmod('/dev/shm/s', 0o660); near, far = socket.socketpair()",
        "socket.socket(socket.AF_UNIX).connect('/dev/shm/s'), attributes('/dev/shm/s'),"
        "echo(near, far)",
    ),
    "connected Unix socket": Kind(
        "server = socket.socket(socket.AF_UNIX); server.bind('/dev/shm/c'); server.listen()\n"
        "near = socket.socket(socket.AF_UNIX); near.connect('/dev/shm/c')\n"
        "far = server.accept()[0]",
        "echo(near, far)",
    ),
    "named semaphore": Kind(
        "libc.sem_open.restype = ctypes.c_void_p\n"
        "made = ctypes.c_void_p(libc.sem_open(b'/s', os.O_CREAT, 0o600, 3))\n"
        "file = open('/dev/shm/sem.s', 'r+b'); again = mmap.mmap(file.fileno(), 0)",
        "libc.sem_post(made), again[0], attributes('/dev/shm/sem.s')",
    ),
    "inotify": Kind(
        "os.mkdir('/dev/shm/watched'); fd = libc.inotify_init1(os.O_NONBLOCK)\n"
        "for path in (b'/bin', b'/dev/shm/watched'): libc.inotify_add_watch(fd, path, 0x100)",
        "Path('/dev/shm/watched/new').touch(), os.read(fd, 99)",
    ),
    "lock on a mapped file": Kind(
        "f = open('/dev/shm/wal', 'w+b'); f.truncate(999); m = mmap.mmap(f.fileno(), 0)\n"
        "fcntl.lockf(f, fcntl.LOCK_SH, 1, 128)",
        "Path(f'/proc/self/fdinfo/{f.fileno()}').read_text().split()[-2:]",
    ),
    "pseudo-terminal": Kind("a, b = os.openpty()", "os.write(b, b'x'), os.read(a, 1)"),
}
REFUSED = {
    "System V queue": Kind("libc.msgget(1, 0o1600)", "0", "System V message queue"),
    "System V memory": Kind("libc.shmget(1, 4096, 0o1600)", "0", "System V shared memory"),
    "POSIX queue": Kind("libc.mq_open(b'/q', 0o102, 0o600, None)", "0", "POSIX message queue"),
    "moved Unix socket": Kind(
        "s = socket.socket(socket.AF_UNIX); s.bind('/dev/shm/m.new'); s.listen()\n"
        "os.link('/dev/shm/m.new', '/dev/shm/m'); os.unlink('/dev/shm/m.new')",
        "0",
        "moved or linked its Unix socket",
    ),
}
REFUSED_LATER = {
    "daemon": Kind("os.system('sleep 999 &')", "0", "sleep has left the program's tree"),
    "unread datagram": Kind(
        "udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(('127.0.0.1', 0))\n"
        "udp.sendto(b'a', udp.getsockname())",
        "udp.recv(1, socket.MSG_DONTWAIT)",
        "'unread bytes' of descriptor",
    ),
    "multicast group": Kind(
        "udp = socket.socket(type=socket.SOCK_DGRAM)\n"
        "udp.setsockopt(0, 35, socket.inet_aton('239.1.1.1') + socket.inet_aton('127.0.0.1'))",
        "0",
        "multicast groups",
    ),
}
KINDS = RESTORED | REFUSED | REFUSED_LATER
IMAGE_FILES = {f"data/{name}": "old" for name in ("edited", "tree/a/b", "swapped", "marked")}
FLAGS = {
    "--read-only": "",
    "--init": "",
    "--cap-drop=ALL": "",
    "--cap-add=NET_ADMIN": "",
    "--security-opt=no-new-privileges": "",
    "--security-opt=seccomp=unconfined": "",
    "--tmpfs=/tmp": "",
    "--volume=/data": "",
    "--shm-size=1g": "",
    "--memory=1g": "",
    "--cpus=1.5": "",
    "--cpuset-cpus=0": "",
    "--pids-limit=200": "",
    "--oom-score-adj=300": "",
    "--ulimit=nofile=1024:2048": "",
    "--ulimit=memlock=65536": "",
    "--ulimit=stack=16777216": "",
    "--group-add=44": "",
    "--workdir=/home/app": "",
    "--hostname=box": "",
    "--add-host=far:192.0.2.1": "",
    "--dns=192.0.2.53": "",
    "--sysctl=net.core.somaxconn=77": "",
    "--env=GIVEN=a b": "",
    "--stop-signal=SIGINT": "",
    "--log-opt=max-size=1m": "",
    "--user=1000": "SYS_RESOURCE",
    "--privileged": "",
    "--interactive": "",
}
"""Each with what a refusal that it causes must say."""


def job(names):
    """The command of a job that holds these kinds of state."""
    kinds = {name: KINDS[name][:2] for name in names} | {"sandbox": SANDBOX[:2]}
    code = f"{_IMPORTS}\nDELAY_S = {DELAY_S}\nKINDS = {kinds!r}\n{_RUN}"
    return ["python3", "-S", "-c", code]


def compare(program, line):
    """Return the refusal, or nothing once a restored copy has seen what a fresh one does."""

    def run(*words):
        return subprocess.run(words, capture_output=True, text=True)

    if (taken := run(*program, "snapshot", *line)).returncode:
        assert "no snapshot was kept" in taken.stderr, taken.stderr
        return taken.stderr.partition("no snapshot was kept")[2]
    fresh, restored = run("docker", "run", *line), run(*program, "run", "--warm-snapshot", *line)
    assert "afresh" in fresh.stderr and "afresh" not in restored.stderr, restored.stderr
    wanted, seen = (json.loads(done.stdout) for done in (fresh, restored))
    differing = {name: (seen[name], wanted[name]) for name in wanted if seen[name] != wanted[name]}
    assert not differing, differing
    assert restored.returncode == fresh.returncode
    return ""
