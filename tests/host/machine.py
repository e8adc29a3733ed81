"""Run tests/host in a virtual machine that is like users' hosts.

It has Debian's kernel, systemd, cgroup v2, AppArmor, every capability and Docker's usual bridge,
and no network. It is emulated, so it runs anywhere, slowly. Any arguments go to pytest. The test of
pods runs only if its file is named.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from tests.support import cluster, releases, snapshots, tools
from tests.support.images import BUILD, REPO, one_at_a_time

SUITE, PYTHON = "trixie", "3.13"
PACKAGES = "linux-image-amd64 systemd-sysv dbus udev apparmor docker.io docker-cli iptables"
PACKAGES += " python3 curl"
PODS = "tests/host/test_pods.py"
FOLDER = BUILD / f"host-{SUITE}-{hashlib.sha256(PACKAGES.encode()).hexdigest()[:6]}"
REBOOT_MARK = "/var/lib/awaits-a-reboot"
_UNIT = """
[Unit]
Wants=docker.service
After=docker.service
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
Environment=HOME=/root
ExecStart=/bin/sh -c 'tar -C / -xf /dev/vdb && sh /job >/dev/ttyS1 2>&1'
"""
_PASSED = "the tests in the machine have passed"


def run(*words, **options):
    return subprocess.run([*map(str, words)], check=True, **options)


def build_disk():
    """Make the machine's disk, kernel and helper image, once."""
    if (FOLDER / "disk").exists():
        return
    FOLDER.mkdir(exist_ok=True)
    run("apt-get", "update", "-qq")
    asked = ("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    mirror = run(*asked, capture_output=True, text=True).stdout.split()[0]
    with tempfile.TemporaryDirectory(dir=FOLDER) as work:
        root, helper = Path(work, "root"), Path(work, "helper")
        run("mmdebstrap", "-q", "--variant=apt", f"--include={PACKAGES}", SUITE, root, mirror)
        (root / "etc/systemd/system/job.service").write_text(_UNIT)
        wanted = root / "etc/systemd/system/multi-user.target.wants/job.service"
        wanted.symlink_to("../job.service")
        snapshots.unpack_helper(helper)
        run("tar", "-C", helper, "-cf", root / "helper.tar", ".")
        needs = [need for need in metadata.requires("warmcontainer") if "extra" not in need]
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-compile", "--only-binary=:all:"]
        target = root / "usr/lib/python3/dist-packages"
        run(*pip, f"--python-version={PYTHON}", f"--target={target}", *needs, "pytest-timeout")
        run("chroot", root, "python3", "-m", "compileall", "-qq", "/usr/lib/python3")
        run("cp", "-L", root / "vmlinuz", root / "initrd.img", FOLDER)
        run("mke2fs", "-q", "-t", "ext4", "-d", root, f"{work}/disk", "12G")
        os.rename(f"{work}/disk", FOLDER / "disk")


def node_programs():
    """What a Kubernetes node needs beside containerd."""
    packages = cluster.PROGRAMS | {"cni-plugins": ("ptp", "loopback", "host-local")}
    found = [tools.conda_program(name, key) for key, names in packages.items() for name in names]
    found.append(tools.conda_program("kubelet", "kubernetes-server"))
    return [*found, *map(shutil.which, ("busybox", "openssl"))]


def pack_job(work, arguments):
    """Pack the project, at the same path as here, and the script that runs the tests."""
    passed_on = [f"{name}={os.environ[name]}" for name in ("TEST_RELEASE",) if name in os.environ]
    tests = ["env", *passed_on, f"PYTHONPATH={REPO}", "python3", "-m", "pytest", "-v", "--tb=short"]
    tests += ["--color=no", *([] if PODS in arguments else ["tests/host", f"--ignore={PODS}"])]
    (work / "node").mkdir()
    for program in node_programs() if PODS in arguments else ():
        shutil.copy(program, work / "node")
    (work / "job").write_text(
        f"cd {shlex.quote(str(REPO))}; export PATH=$PATH:/node CLUSTER_PAUSE=10\n"
        f"if [ -e {REBOOT_MARK} ]; then {shlex.join([*tests, '-k', 'a_reboot'])} || exit; else\n"
        f"docker import -c 'ENV PATH=/usr/bin' /helper.tar {snapshots.HELPER_IMAGE}\n"
        f"{shlex.join([*tests, *arguments])} || exit\n"
        f"if [ -e {REBOOT_MARK} ]; then sync; systemctl reboot --force --force; fi\n"
        f"fi; echo {_PASSED}\n"
    )
    paths = [
        REPO / name for name in ("warmcontainer", "templates", "tests", "docs", "pyproject.toml")
    ]
    paths = [str(path).lstrip("/") for path in (*paths, releases.code_of("c591ac1"))]
    run(
        "tar",
        "-cf",
        work / "job.tar",
        "--exclude=__pycache__",
        "-C",
        work,
        "job",
        "node",
        "-C",
        "/",
        *paths,
    )


def boot(work):
    """Run the machine until it turns itself off. Return whether the tests have passed."""
    # With a thread for each core, the guest's kernel can crash as it patches its own code.
    command = ["qemu-system-x86_64", "-accel", "tcg,thread=single", "-cpu", "max", "-m", "4G"]
    command += [
        "-smp",
        "2",
        "-nic",
        "none",
        "-display",
        "none",
        "-snapshot",
    ]
    command += ["-serial", f"file:{FOLDER}/console", "-serial", "stdio"]
    command += ["-kernel", FOLDER / "vmlinuz", "-initrd", FOLDER / "initrd.img"]
    command += ["-append", "root=/dev/vda rw console=ttyS0 quiet panic=1"]
    for disk in (FOLDER / "disk", work / "job.tar"):
        command += ["-drive", f"file={disk},format=raw,if=virtio"]
    has_passed = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as machine:
        for line in machine.stdout:
            print(text := line.decode(errors="replace").rstrip(), flush=True)
            has_passed |= text == _PASSED
    return has_passed


def main():
    os.environ["PATH"] += ":/usr/sbin"
    with one_at_a_time(FOLDER.name):
        build_disk()
    with tempfile.TemporaryDirectory() as work:
        pack_job(Path(work), sys.argv[1:])
        sys.exit(0 if boot(Path(work)) else f"The machine's own log is {FOLDER}/console.")


if __name__ == "__main__":
    main()
