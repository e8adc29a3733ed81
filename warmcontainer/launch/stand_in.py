"""Be `docker`: hand all but the commands that start containers to the real CLI, at once."""

import os

from warmcontainer.system import processes

_TLS_FILES = ("--tlscacert", "--tlscert", "--tlskey")
# Docker's own options that take a value.
_VALUED = ("-H", "--host", "-c", "--context", "--config", "-l", "--log-level", *_TLS_FILES)


def hand_over_unless_ours(words: list[str]) -> None:
    rest = words
    while rest and rest[0].startswith("-") and rest[0] not in ("-v", "--version", "-h", "--help"):
        rest = rest[2 if rest[0] in _VALUED else 1 :]
    command = rest[1:] if rest[:1] == ["container"] else rest
    if command[:1] not in (["run"], ["create"]) and rest[:1] != ["compose"]:
        become_docker(words)


def become_docker(words: list[str]) -> None:
    if cli := processes.find_program("docker") or processes.find_program("podman"):
        processes.become([cli, *words])
    os.write(2, b"warmcontainer: error: there is no real docker on the PATH. Fix: install it\n")
    raise SystemExit(127)
