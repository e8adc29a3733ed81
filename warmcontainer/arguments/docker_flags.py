"""Which `docker run` flags take a value. A test holds this table against the installed CLI."""

import re

_SWITCHES = """
    detach disable-content-trust help init interactive no-healthcheck oom-kill-disable privileged
    publish-all quiet read-only rm sig-proxy tty use-api-socket
"""
_VALUED = """
    add-host annotation attach blkio-weight blkio-weight-device cap-add cap-drop cgroup-parent
    cgroupns cidfile cpu-count cpu-percent cpu-period cpu-quota cpu-rt-period cpu-rt-runtime
    cpu-shares cpus cpuset-cpus cpuset-mems detach-keys device device-cgroup-rule device-read-bps
    device-read-iops device-write-bps device-write-iops dns dns-option dns-search domainname
    entrypoint env env-file expose gpus group-add health-cmd health-interval health-retries
    health-start-interval health-start-period health-timeout hostname io-maxbandwidth io-maxiops ip
    ip6 ipc isolation kernel-memory label label-file link link-local-ip log-driver log-opt
    mac-address memory memory-reservation memory-swap memory-swappiness mount name network
    network-alias oom-score-adj pid pids-limit platform publish pull restart runtime security-opt
    shm-size stop-signal stop-timeout storage-opt sysctl tmpfs ulimit user userns uts volume
    volume-driver volumes-from workdir
"""
TAKES_VALUE = {f"--{name}": False for name in _SWITCHES.split()} | {
    f"--{name}": True for name in _VALUED.split()
}
ALIASES = {
    "-a": "--attach",
    "-c": "--cpu-shares",
    "-d": "--detach",
    "-e": "--env",
    "-h": "--hostname",
    "-i": "--interactive",
    "-l": "--label",
    "-m": "--memory",
    "-P": "--publish-all",
    "-p": "--publish",
    "-q": "--quiet",
    "-t": "--tty",
    "-u": "--user",
    "-v": "--volume",
    "-w": "--workdir",
    "--dns-opt": "--dns-option",
    "--net": "--network",
    "--net-alias": "--network-alias",
}


def flags_in_help(text: str) -> dict[str, bool]:
    """Return each flag that a `--help` text lists, and whether it takes a value."""
    found = {}
    for short, long, value in re.findall(r"(?m)^ {2,6}(?:(-\w), )?(--[\w-]+)( \S)?", text):
        for name in filter(None, (short, long)):
            found[name] = bool(value)
    return found
