"""/etc/hosts and its like, which the engine writes for each container, and a program may edit."""

import contextlib
import os
import re
from collections.abc import Mapping

from warmcontainer.helper.container import Container

HOSTS = "/etc/hosts"
_PATHS = (HOSTS, "/etc/hostname", "/etc/resolv.conf")
_MAX_BYTES = 16 << 20


class NetworkFiles:
    """The files of one container, which has not started its program yet."""

    def __init__(self, container: Container) -> None:
        self._container = container
        with container.joined("uts"):
            self.hostname = os.uname().nodename
        self.as_made = self._read()
        rows = map(str.split, self.as_made.get(HOSTS, "").splitlines())
        self._addresses = sorted(row[0] for row in rows if self.hostname in row[1:])
        self._own_words = [self.hostname, *self._addresses]

    def settings(self) -> dict[str, str]:
        """Return what the files say, apart from the container's own name and addresses."""
        found = {}
        for path, text in self.as_made.items():
            text = re.sub(r"::0\b", "::", self.neutral(text))  # Engines spell that in both ways.
            rows = (" ".join(line.split()) for line in text.splitlines())
            found[path] = " / ".join(sorted(row for row in rows if row and row[0] != "#"))
        return found

    def edits(self) -> dict[str, str]:
        """Return the files that the program has changed."""
        now = self._read()
        return {path: self.neutral(now[path]) for path in now if now[path] != self.as_made[path]}

    def neutral(self, text: str) -> str:
        """Return a text with <own-0> for the container's name, and <own-N> for its addresses."""
        for number, word in enumerate(self._own_words):
            text = re.sub(rf"(?<!\S){re.escape(word)}(?![\w:-])", f"<own-{number}>", text)
        return text

    def apply(self, edits: Mapping[str, str], old_hostname: str) -> None:
        """Make the program's edits here. The name that it remembers leads here too."""
        texts = dict(edits)
        for number, word in enumerate(self._own_words):
            texts = {path: text.replace(f"<own-{number}>", word) for path, text in texts.items()}
        write(self._container, texts)
        if self._addresses and old_hostname not in ("", self.hostname):
            aliases = "".join(f"{address}\t{old_hostname}\n" for address in self._addresses)
            hosts = texts.get(HOSTS, self.as_made[HOSTS]).removesuffix("\n")
            with contextlib.suppress(OSError):  # It is read-only with the root.
                write(self._container, {HOSTS: f"{hosts}\n{aliases}"})

    def _read(self) -> dict[str, str]:
        found = {}
        for path in _PATHS:
            if path in self._container.mounts and path not in self._container.inputs:
                with open(self._container.open(path), "rb") as file:
                    found[path] = os.fsdecode(file.read(_MAX_BYTES))
        return found


def write(container: Container, texts: Mapping[str, str]) -> None:
    """Give each of these files its text, unless it has that."""
    for path in texts.keys() & _PATHS:
        text = texts[path]
        with open(container.open(path), "rb") as file:
            if file.read(_MAX_BYTES) == os.fsencode(text):
                continue
        with open(container.open(path, os.O_WRONLY | os.O_TRUNC), "wb") as edited:
            edited.write(os.fsencode(text))
