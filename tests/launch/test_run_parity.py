"""`warmcontainer run` against `docker run`, on the same lines."""

import os
import pty
import select
import shlex
import signal
import subprocess

import pytest

from tests.support import images
from tests.support.caches import RUN
from tests.support.stand_in import wait_for
from warmcontainer.arguments.docker_flags import ALIASES, TAKES_VALUE, flags_in_help

# `!` marks a line that Docker fails on, and `?` one that only some engines or CLIs take.
# A line with -i must read its input. Otherwise Podman itself now and then loses the output.
LINES = r"""
IMAGE echo hello
! IMAGE sh -c 'exit 42'
IMAGE sh -c 'echo out; echo err >&2'
! IMAGE no-such-program
! IMAGE /etc/passwd
IMAGE
-- IMAGE echo after dashes
IMAGE echo -- --help -v --warm-cold --warm-up x
IMAGE printf '[%s]' '' 'a b' '$HOME' 'ü' '*'
-e A=1 IMAGE printenv A
-eA=1 IMAGE printenv A
-e=A=1 IMAGE printenv A
-ieA=1 IMAGE sh -c 'cat; printenv A'
-ie A=1 IMAGE sh -c 'cat; printenv A'
--env=A=1 --env A=2 IMAGE printenv A
-e A=--warm-cold IMAGE printenv A
-e FROM_HOST IMAGE printenv FROM_HOST
-e FROM_IMAGE IMAGE printenv FROM_IMAGE
--env-file vars.env IMAGE printenv A FROM_HOST CUDA_CACHE_MAXSIZE
-e A=flag --env-file vars.env IMAGE printenv A
! --env-file missing.env IMAGE true
-e CUDA_CACHE_PATH=/mine IMAGE printenv CUDA_CACHE_PATH
-i IMAGE cat
IMAGE cat
--interactive=false IMAGE cat
-it=false IMAGE cat
-t IMAGE sh -c 'test -t 1 && echo terminal'
? -a stderr IMAGE echo hidden
-a stdout -a stderr IMAGE echo shown
--rm=true IMAGE true
-u 1234:99 IMAGE id
-uapp IMAGE sh -c 'id -un; echo $HOME ${USER-unset}'
! --user nobody-here IMAGE id
-h box IMAGE hostname
--hostname --warm-quiet IMAGE hostname
-l -- IMAGE echo label
-w /etc IMAGE pwd
--entrypoint echo IMAGE from entrypoint
--entrypoint '' IMAGE echo none
! --read-only IMAGE touch /x
--read-only --tmpfs /scratch IMAGE touch /scratch/x
-v FOLDER:/data:ro IMAGE cat /data/vars.env
-v FOLDER:/var:ro IMAGE cat /var/vars.env
--mount type=bind,src=FOLDER,dst=/data,ro IMAGE cat /data/vars.env
? --mount type=bind,src=FOLDER/missing,dst=/data IMAGE true
! -v FOLDER:/data --mount type=tmpfs,dst=/data IMAGE true
? --dns-opt ndots:3 --dns 192.0.2.1 IMAGE true
--ulimit nofile=77:77 IMAGE sh -c 'ulimit -n'
--cap-drop ALL --security-opt no-new-privileges IMAGE grep CapEff /proc/self/status
-m 64m --pids-limit 50 --no-healthcheck IMAGE true
? -q IMAGE true
! --pull never no-such-image:1 true
! NOT_A_REFERENCE true
! --no-such-flag IMAGE true
! --no-such-flag=1 IMAGE true
! -Z IMAGE true
! --name
! -u 0
"""


@pytest.fixture(scope="module")
def shared_image():
    tag = f"wc-test-parity-{os.getpid()}:1"
    yield images.busybox_image(tag, "ENV FROM_IMAGE=yes", 'CMD ["echo", "default"]')
    images.docker("rmi", "-f", tag)


@pytest.mark.parametrize("line", LINES.strip().splitlines())
@pytest.mark.engine
def test_stdout_and_status_are_dockers(wc, shared_image, tmp_path, monkeypatch, line):
    (tmp_path / "vars.env").write_text("# note\nA=file\nFROM_HOST\nCUDA_CACHE_MAXSIZE=5000000000\n")
    monkeypatch.setenv("WARMCONTAINER_HOME", str(tmp_path.parent / "parity-store"))
    monkeypatch.setenv("FROM_HOST", "host value")
    mark, line = line[0], line.lstrip("!?").replace("FOLDER", str(tmp_path))
    words = [
        *RUN,
        "--pull=never",
        *(shared_image if w == "IMAGE" else w for w in shlex.split(line)),
    ]
    theirs = subprocess.run(["docker", *words], input=b"typed\n", capture_output=True)
    ours = wc(*words, input=b"typed\n", text=False, status=None)
    assert (ours.stdout, ours.returncode) == (theirs.stdout, theirs.returncode), ours.stderr
    assert mark == "?" or (mark == "!") == (theirs.returncode != 0), theirs.stderr
    assert theirs.returncode or b"without a cache" not in ours.stderr


def test_the_flag_table_agrees_with_the_installed_cli():
    shown = images.docker("run", "--help", env={**os.environ, "DOCKER_HOST": "unix:///nowhere"})
    installed = {ALIASES.get(name, name): takes for name, takes in flags_in_help(shown).items()}
    assert len(installed) > 80
    if "podman" in shown:  # Its further flags are looked up when they are used.
        installed = {name: takes for name, takes in installed.items() if name in TAKES_VALUE}
    assert installed == {name: TAKES_VALUE.get(name) for name in installed}


def test_detached_prints_only_the_id(wc, image):
    container = wc("run", "-d", "--network=none", image, "sh", "-c", "exit 5").stdout
    assert images.docker("wait", container.removesuffix("\n")) == "5"


def test_an_env_file_that_is_a_pipe_reaches_the_warm_up_and_the_container(wc, image):
    words = ["--env-file=/dev/stdin", "--warm-up=printenv A", image, "printenv", "A"]
    done = wc(*RUN, *words, input="A=piped\n")
    assert (done.stdout, done.stderr.splitlines()[-1]) == ("piped\n", "piped")


class Terminal:
    def __init__(self, command):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits it ignored.
            os.execvp(command[0], command)
        self.screen = b""

    def expect(self, text):
        while text not in self.screen:
            assert select.select([self.fd], [], [], 60)[0], self.screen
            self.screen += os.read(self.fd, 1000)

    def status(self):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        os.close(self.fd)
        return status


TRAPS = "trap 'exit 11' INT; trap 'exit 12' TERM; echo ready; while :; do sleep 0.1; done"


@pytest.mark.filterwarnings("ignore:.*fork")
class TestUnderATerminal:
    @pytest.mark.parametrize("flags", [[], ["-it"]])
    def test_ctrl_c_reaches_the_container(self, program, image, flags):
        terminal = Terminal([*program, *RUN, *flags, image, "sh", "-c", TRAPS])
        terminal.expect(b"ready")
        os.write(terminal.fd, b"\x03")
        assert terminal.status() == 11

    def test_sigterm_reaches_the_container(self, program, image):
        terminal = Terminal([*program, *RUN, image, "sh", "-c", TRAPS])
        terminal.expect(b"ready")
        os.kill(terminal.pid, signal.SIGTERM)
        assert terminal.status() == 12

    def test_an_interactive_shell(self, program, image):
        terminal = Terminal([*program, *RUN, "-it", image, "sh", "-c", "echo ready; sh"])
        terminal.expect(b"ready")
        os.write(terminal.fd, b"test -t 0 && echo $((6 * 7))x; exit 3\r")
        terminal.expect(b"42x")
        assert terminal.status() == 3

    def test_ctrl_c_in_the_warm_up_ends_it_and_starts_nothing(self, program, image):
        warm_up = "--warm-up=echo ready; sleep 200"
        terminal = Terminal([*program, "run", "--network=none", warm_up, image, "true"])
        terminal.expect(b"ready")
        os.write(terminal.fd, b"\x03")
        assert terminal.status() == 130
        assert wait_for(lambda: not images.docker("ps", "-aq", "--filter", f"ancestor={image}"))
